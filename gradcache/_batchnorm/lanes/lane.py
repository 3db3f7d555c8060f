"""One micro-batch in its thread, and the crew of all of them."""

import functools
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradcache._batchnorm.lanes.paging import Pager
from gradcache._batchnorm.lanes.threads import Coroutine
from gradcache._batchnorm.site import Site
from gradcache._cleanup import finally_do
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.stash import Stash, Stored
from gradcache._ranks.communicator import Retry
from gradcache._torch.modes import DispatchMode, is_mutable, run_below_autograd
from gradcache._torch.tensors import outside_modes, storage_key
from gradcache._torch.threads import ThreadSettings

T = TypeVar("T")
_LARGE = 2**16  # Elements. On a CPU, less is done sooner than it is handed over.
_PATIENCE = 1.0  # Seconds. A lane that takes longer to stop may be waiting for one after it.


class CannotTakeTurns(Retry):
    """The reason completes "The micro-batches cannot take turns, because ..."."""


class Lane(DispatchMode):
    """Runs `work(lane)` in turns, and sees every tensor that it makes.

    Costly operations run on the caller's thread. Libraries keep a pool of threads, a workspace and
    their tuned kernels for each thread that calls them, and the host's allocator keeps a heap for
    each. All that would be set up again for every lane.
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
        self.batch, self.pager = batch, Pager(stash, away, settings.is_profiled)
        self.waits_at: Site | None = None
        self.written: set[int] = set()  # The keys of the storages that it may have written to.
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
        kwargs = kwargs or {}
        with outside_modes():
            tensors = _tensors((*args, *kwargs.values()))
            self.fetch(tensors)
            for tensor in tensors if is_mutable(op) else ():
                self.pager.note_write(tensor)
                self.written.add(storage_key(tensor))
            if not op.is_view and self._belongs_to_the_caller(op, tensors):
                grad = torch.is_grad_enabled()
                result = self.hand_over(partial(run_below_autograd, op, args, kwargs, grad))
            else:
                result = op(*args, **kwargs)
            for tensor in _tensors(result if isinstance(result, (tuple, list)) else (result,)):
                self.pager.note(tensor, is_new=not (op.is_view or is_mutable(op)))
        return result

    def _belongs_to_the_caller(self, op: Any, tensors: list[Tensor]) -> bool:
        if not tensors or not self._settings.can_hand_over():
            return False
        if self._settings.is_profiled:  # The profiler sees only the thread that started it.
            return True
        if _calls_a_library(op) and (self._settings.has_thread_pool or not tensors[0].is_cpu):
            return True
        return tensors[0].is_cpu and any(tensor.numel() >= _LARGE for tensor in tensors)

    def hand_over(self, request: Callable[[], T]) -> T:
        """Have the caller's thread do this, once it has freed what the lane no longer uses."""

        def serve() -> T:
            self.pager.release_unused()
            return request()

        return self.coroutine.ask(serve)

    def load(self, stored: Stored, device: torch.device, elements: int) -> Tensor:
        """Fetch a tensor from the stash. While it is unchanged, paging it out costs nothing."""
        tensor = self.aside(lambda: stored.load_to(device), elements)
        self.pager.note(tensor, is_new=True, copy=stored)
        return tensor

    def aside(self, work: Callable[[], T], elements: int) -> T:
        """Do work of our own, whose tensors are not the lane's."""
        if self._settings.is_profiled or elements >= _LARGE:
            return self.hand_over(work)
        with self.suspended():
            return work()

    def fetch(self, values: Iterable[Any]) -> None:
        """Bring back any of these tensors that another lane made, and has paged out."""
        for tensor in _tensors(values) if self._away else ():
            if id(tensor) in self._away:
                self.coroutine.ask(self._away[id(tensor)])


@functools.cache
def _calls_a_library(op: Any) -> bool:
    """A wrong answer costs only time or a workspace."""
    return re.search("conv|mm|mv|dot|linear|attention|cudnn|linalg|fft", op.name()) is not None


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
    with finally_do(partial(_disband, lanes)):
        try:
            for lane in lanes:
                lane.coroutine.start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # It upset the wait for the start.
                raise error.__context__ from None
            raise CannotTakeTurns(f"{len(lanes)} threads could not be started ({error})") from None
        yield lanes


def _disband(lanes: list[Lane]) -> None:
    # The last first, so that the contexts which the lanes have entered are left in reverse order.
    slow = [lane for lane in reversed(lanes) if not lane.coroutine.stop(_PATIENCE)]
    for lane in slow:
        lane.coroutine.stop(None)
    with outside_modes():
        for lane in lanes:  # A hook may have kept a tensor.
            lane.pager.page_in()
            lane.pager.close()
