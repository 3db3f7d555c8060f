"""The lanes' first pass, which finds the batch's statistics at every BatchNorm call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from gradcache._batchnorm.allowance import Allowance
from gradcache._batchnorm.intercept import Handler, Intercept, Sites
from gradcache._batchnorm.lanes.lane import CannotTakeTurns, Lane, crew
from gradcache._batchnorm.lanes.saved import Dropped, storages_of
from gradcache._batchnorm.lanes.scratch import Scratch, Values
from gradcache._batchnorm.pooling import PooledTooEarly, Pooling
from gradcache._batchnorm.refusals import refusing_derivatives
from gradcache._batchnorm.site import Call, Site
from gradcache._cleanup import finally_do
from gradcache._errors import origin_of
from gradcache._memory.stash import in_units
from gradcache._random import RandomState
from gradcache._state.buffers import TensorCopies
from gradcache._state.gradients import forbidding_writes
from gradcache._torch.modes import saves_through
from gradcache._torch.modules import batch_counters, buffers_of, power_iteration_vectors
from gradcache._torch.tensors import base, is_dense, outside_modes
from gradcache._tower import Tower
from gradcache._tree import Flat

# What a forward raises when another lane has taken or changed something that it left for itself.
_LOST_STATE = (LookupError, AttributeError, AssertionError, TypeError)
_BRANCHES = "they take different branches through its BatchNorm layers"
_draw_throughout: WeakSet[nn.Module] = WeakSet()  # Models that are known to need a rehearsal.


class _DrawsThroughout(BaseException):
    """The lanes have drawn random numbers in two rounds, and so not in the order of one pass."""


class Statistics:
    """Pools every call, and notes what the later passes need to know about the model."""

    def __init__(self, tower: Tower, sites: Sites, pooling: Pooling, allowance: Allowance) -> None:
        self._tower, self._sites, self._pooling, self._allowance = tower, sites, pooling, allowance
        self._weights = tower.encoder.inventory.weights
        self.starts: list[RandomState] = []  # Before each micro-batch, if there was a rehearsal.
        self.graph_bytes = 0  # What the graphs of all micro-batches would hold.
        self.cut_bytes = 0  # The most that the lanes have held while they waited.
        self.changed_buffers: list[Tensor] = []
        self.norms: dict[int, list[Tensor]] = {}  # Of each micro-batch's outputs.
        self.writes_weights = False  # Whether it may.
        self.has_checkpoint = self.has_tensor_hook = False  # The first is only the newer kind.
        self.used: set[Tensor] = set()  # The buffers whose values something but BatchNorm used.
        self._buffers = set(buffers_of(tower.modules))

    def find(self) -> None:
        tower, model, group = self._tower, self._tower.encoder.model, self._sites.group
        rehearses = model in _draw_throughout
        self._allowance.claim(0, 0, is_least=True)
        while True:
            if rehearses and not self.starts:
                self._rehearse()
            try:
                with tower.leaving_no_trace() as before, forbidding_writes(self._weights):
                    self._take_turns()
                    counters = set(batch_counters(tower.modules))
                    changed = (slot.get() for slot in before.snapshot.buffers.changed())
                    self.changed_buffers = [
                        x for x in changed if x not in counters and x is not None
                    ]
                return
            except _DrawsThroughout:
                _draw_throughout.add(model)
                rehearses = True
            except PooledTooEarly:
                if group:  # The other ranks would not know to start over.
                    raise CannotTakeTurns(_BRANCHES) from None
            self._pooling.forget(pooled_too=True)

    def _rehearse(self) -> None:
        """Learn where a pass in order has the generators before each micro-batch."""
        tower, path = self._tower, list[Site]()

        def handler(site: Site, call: Call) -> Tensor:
            self._pooling.note(site, call, path)
            return refusing_derivatives(call.provisional)

        with tower.leaving_no_trace(), forbidding_writes(self._weights):
            for batch in tower.batches:
                self.starts.append(tower.random.checkpoint())
                tower.extra_call(batch.whole(), Intercept(self._sites, batch, handler))
                path.clear()

    def _take_turns(self) -> None:
        tower, stash = self._tower, self._allowance.stash
        self._dropped = Dropped(storages_of((*self._weights, *buffers_of(tower.modules))))
        self._calls: dict[Site, Call] = {}
        scratch = Scratch(tower.encoder.inventory)
        with (
            finally_do(scratch.close),
            crew(tower.batches, self._forward, stash, tower.encoder.device_type) as lanes,
        ):
            for site in tower.track(self._rounds(lanes, scratch), "statistics", (), "layer"):
                site.update_running_statistics(self._calls.pop(site))
        self.graph_bytes, weights = self._dropped.size, storages_of(self._weights)
        self.writes_weights |= any(not weights.isdisjoint(lane.written) for lane in lanes)

    def _rounds(self, lanes: list[Lane], scratch: Scratch) -> Iterator[Site]:
        """In each round, the lanes whose call has been pooled go on to their next."""
        random, vectors = self._tower.random, power_iteration_vectors(self._tower.modules)
        spectral_norms, values = TensorCopies(vectors), dict[Lane, Values]()
        states, before, rounds_that_drew = list(self.starts), random.capture(), 0
        due = lanes
        while True:
            for lane in due:
                scratch.write(values.pop(lane, {}))
                spectral_norms.restore()
                if states:
                    random.rewind(states[lane.batch.index])
                size = self._turn(lane)
                if states:
                    states[lane.batch.index] = random.checkpoint(quick=True)
                if lane is due[0]:  # The others nearly always do the same.
                    scratch.search()
                    self._expect(size * len(lanes))
                values[lane] = scratch.read() if lane.waits_at else {}
            rounds_that_drew += before != (before := random.capture())
            if self._on_any_rank(rounds_that_drew > 1 and not states):
                raise _DrawsThroughout
            try:
                site = self._pooling.pool_next(lane.waits_at for lane in lanes)
            except ValueError:  # It has a single value so far, but others may yet come to it.
                raise CannotTakeTurns(_BRANCHES) from None
            if site is None:
                return
            yield site
            due = [lane for lane in lanes if lane.waits_at is site]

    def _on_any_rank(self, holds: bool) -> bool:
        group = self._sites.group
        return any(row[0] for row in group.meet("the end of a round", holds)) if group else holds

    def _turn(self, lane: Lane) -> int:
        try:
            return lane.take_turn(lambda: set(map(id, self._pooling.running)))
        except Exception as error:
            if isinstance(error, _LOST_STATE) or "saved tensor hooks" in str(error):
                problem = f"{type(error).__name__}: {error}"[:200]
                raise CannotTakeTurns(f"that fails{origin_of(error)} with {problem}") from None
            raise

    def _expect(self, size: int) -> None:
        """The lanes are about to wait with so many bytes."""
        if size > self.cut_bytes:
            self.cut_bytes = size
            if not self._allowance.fits(size, 0):
                raise CannotTakeTurns(f"there is no room for {in_units(size)} of activations")
            self._allowance.claim(size, size // len(self._tower.batches), is_least=True)

    def _forward(self, lane: Lane) -> None:
        path: list[Site] = []

        def normalize(site: Site, call: Call) -> Tensor:
            must_wait = partial(self._pooling.must_wait, lane.batch, site, call, path)
            if lane.aside(must_wait, call.input.numel()):
                self._calls.setdefault(site, call._replace(input=Tensor(), weight=None, bias=None))
                self._dropped.end_turn()
                lane.wait_at(site)
            return site.normalize(*call.arguments)

        def handler(site: Site, call: Call) -> Tensor:
            self._note_checkpoint()
            return refusing_derivatives(partial(normalize, site, call))

        with self._dropped.hooks():
            intercept = _Watching(self._sites, lane.batch, handler, partial(self._watch, lane))
            try:
                outputs = self._tower.extra_call(lane.batch.whole(), intercept)
                self.norms[lane.batch.index] = lane.aside(partial(norms_of, outputs), 0)
            finally:
                self._dropped.end_turn()

    def _note_checkpoint(self) -> None:
        self.has_checkpoint = self.has_checkpoint or not saves_through(self._dropped.pack)

    def _watch(self, lane: Lane, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._note_checkpoint()
        self.has_tensor_hook |= func is Tensor.register_hook
        self.writes_weights |= getattr(func, "__name__", "") == "__set__"  # As of `.data`.
        lane.fetch(args)
        result = func(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            for tensor in argument if type(argument) in (list, tuple) else (argument,):
                if type(tensor) is Tensor and (source := base(tensor)) in self._buffers:
                    is_view = isinstance(result, Tensor) and base(result) is source
                    self.used.update([] if is_view and result is not tensor else [source])
        if isinstance(result, Tensor) and type(result) is not Tensor:  # No operation made this.
            with outside_modes():
                lane.pager.note(result, is_new=False)
        return result


def norms_of(outputs: Flat) -> list[Tensor]:
    with outside_modes():
        tensors = (x.detach() for x in outputs.items if is_dense(x) and x.is_floating_point())
        return [
            torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32))
            for x in tensors
        ]


class _Watching(Intercept):
    """Also hands all other calls of torch to `watch`."""

    def __init__(
        self, sites: Sites, batch: Any, handler: Handler, watch: Callable[..., Any]
    ) -> None:
        super().__init__(sites, batch, handler)
        self._watch = watch

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self._watch(func, args, kwargs)
