"""One micro-batch in its thread, and the crew of all of them."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradcache._batchnorm.lanes.paging import Pager
from gradcache._batchnorm.lanes.threads import Coroutine
from gradcache._batchnorm.site import Site
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.stash import Stash
from gradcache._ranks.communicator import Retry
from gradcache._torch.modes import DispatchMode, ThreadSettings, is_mutable, run_below_autograd
from gradcache._torch.tensors import outside_modes

T = TypeVar("T")
_LARGE = 2**15  # Elements. From here on, a CPU's kernels share their work among threads.
_PATIENCE = 1.0  # Seconds. A lane that takes longer to stop may be waiting for one after it.


class CannotTakeTurns(Retry):
    """The reason completes "The micro-batches cannot take turns, because ..."."""


class Lane(DispatchMode):
    """Runs `work(lane)` in turns, and sees every tensor that it makes.

    Costly operations run on the caller's thread. Libraries keep a pool of threads, a workspace and
    their tuned kernels for each thread that calls them, and would set those up for every lane.
    """

    def __init__(
        self,
        batch: MicroBatch,
        work: Callable[["Lane"], None],
        settings: ThreadSettings,
        stash: Stash,
        away: dict[int, Callable[[], Any]],
    ) -> None:
        super().__init__()
        self.batch, self.pager = batch, Pager(stash, away)
        self.waits_at: Site | None = None
        self._settings, self._away = settings, away
        self.coroutine = Coroutine(partial(self._run, work))

    def _run(self, work: Callable[["Lane"], None]) -> None:
        with self._settings.applied(), self:
            work(self)

    def take_turn(self, shared: Callable[[], Container[int]]) -> int:
        """Run to the next BatchNorm call or the end. Returns the bytes that are left waiting.

        `shared` gives the ids of tensors that the lane may have made, and that the caller uses.
        """
        with outside_modes():
            self.pager.page_in()
            self.waits_at = None
            self.coroutine.resume()
            if self.coroutine.is_done:
                self.pager.release_unused()
                return 0
            return self.pager.page_out(shared())

    def wait_at(self, site: Site) -> None:
        self.waits_at = site
        self.coroutine.pause()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with outside_modes():
            is_costly, writes = False, is_mutable(op)
            for tensor in _tensors((*args, *kwargs.values()) if kwargs else args):
                if id(tensor) in self._away:
                    self.coroutine.ask(self._away[id(tensor)])
                if writes:
                    self.pager.note_write(tensor)
                is_costly = is_costly or not tensor.is_cpu or tensor.numel() >= _LARGE
            if is_costly and not op.is_view and self._settings.can_hand_over():
                grad = torch.is_grad_enabled()
                result = self.hand_over(partial(run_below_autograd, op, args, kwargs or {}, grad))
            else:
                result = op(*args, **(kwargs or {}))
            for tensor in _tensors(result if isinstance(result, (tuple, list)) else (result,)):
                self.pager.note(tensor)
        return result

    def hand_over(self, request: Callable[[], T]) -> T:
        """Have the caller's thread do this, once it has freed what the lane no longer uses."""
        return self.coroutine.ask(lambda: (self.pager.release_unused(), request())[1])

    def fetch(self, values: Iterable[Any]) -> None:
        """Bring back any of these tensors that another lane made, and has paged out."""
        for tensor in _tensors(values) if self._away else ():
            if id(tensor) in self._away:
                self.coroutine.ask(self._away[id(tensor)])


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += [item for item in value if isinstance(item, Tensor)]
    return found


@contextmanager
def crew(
    batches: list[MicroBatch], work: Callable[[Lane], None], stash: Stash, device_type: str
) -> Iterator[list[Lane]]:
    """A lane for each micro-batch. Afterwards no thread is left, and no tensor is paged out."""
    settings = ThreadSettings(device_type)
    away: dict[int, Callable[[], Any]] = {}
    lanes = [Lane(batch, work, settings, stash, away) for batch in batches]
    try:
        try:
            for lane in lanes:
                lane.coroutine.start()
        except RuntimeError as error:
            raise CannotTakeTurns(f"{len(lanes)} threads could not be started ({error})") from None
        yield lanes
    finally:
        try:
            _disband(lanes)
        except KeyboardInterrupt:
            _disband(lanes)
            raise


def _disband(lanes: list[Lane]) -> None:
    # The last first, so that the contexts which the lanes have entered are left in reverse order.
    slow = [lane for lane in reversed(lanes) if not lane.coroutine.stop(_PATIENCE)]
    for lane in slow:
        lane.coroutine.stop(None)
    with outside_modes():
        for lane in lanes:  # A hook may have kept a tensor.
            lane.pager.page_in()
            lane.pager.close()
