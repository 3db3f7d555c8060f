"""Exact BatchNorm from a tape: each segment runs on all micro-batches before the next does."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradcache._backward import Backward
from gradcache._batchnorm.intercept import Intercept, Sites
from gradcache._batchnorm.interpreter import Tensors, run_segment
from gradcache._batchnorm.plan import Plan, choose_stride
from gradcache._batchnorm.site import Call, Site
from gradcache._batchnorm.tape import Symbol, Untraceable
from gradcache._batchnorm.tracing import trace
from gradcache._cache.cache import Cache
from gradcache._inputs import subclasses, transfer
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._memory.stash import Stash, Stored
from gradcache._precision import without_cast_cache
from gradcache._random import RandomState
from gradcache._state.snapshot import Snapshot
from gradcache._tower import Tower
from gradcache._tree import Flat


@dataclass(eq=False)
class Lane:
    """One micro-batch on its way through the segments."""

    batch: MicroBatch
    plan: Plan
    values: dict[Symbol, Stored] = field(default_factory=dict)
    grads: dict[Symbol, Stored] = field(default_factory=dict)
    random: list[RandomState] = field(default_factory=list)  # Before each segment, if it draws.


@dataclass
class Parcel:
    """What one lane needs on the device for one segment."""

    lane: Lane
    has_inputs: bool
    values: dict[Symbol, Stored]
    grads: dict[Symbol, Stored]

    def load(self) -> list[Any]:
        stored = [item.load() for item in (*self.values.values(), *self.grads.values())]
        inputs = self.lane.batch.load() if self.has_inputs else []
        return stored + list(map(subclasses.plain, inputs))  # As the tape was recorded.

    def unpack(self, leaves: list[Any]) -> tuple[Tensors, Tensors]:
        loaded = iter(leaves)
        values, grads = (
            {value: next(loaded).to(value.device) for value in stored}
            for stored in (self.values, self.grads)
        )
        if self.has_inputs:
            values |= {v: x for v, x in zip(self.lane.plan.tape.inputs, loaded, strict=True) if v}
        leaves.clear()
        self.values = self.grads = {}
        return values, grads


class Segments:
    """The schedule that runs a recording of the model, one segment at a time.

    It takes one part in `towers_left` of the stash's room, and keeps every `stride`-th cut there.
    By default the stride is the smallest that fits.
    """

    def __init__(
        self,
        tower: Tower,
        cache: Cache,
        sites: Sites,
        graphs: KeptGraphs,
        stash: Stash,
        towers_left: int,
        stride: int | None,
    ) -> None:
        self._tower, self._cache, self._sites = tower, cache, sites
        self._graphs, self._stash, self._towers_left = graphs, stash, towers_left
        self._device_type, self._stride = tower.encoder.device_type, stride or 0

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        tower.begin(start)
        self._groups = [(Plan(tape), group) for tape, group in trace(tower, self._sites).items()]
        if not self._sites:
            return
        lanes = (Lane(batch, plan) for plan, batches in self._groups for batch in batches)
        self._lanes = sorted(lanes, key=lambda lane: lane.batch.index)
        self._order = self._groups[0][0].tape.sites
        if tower.is_training and not self._stride:
            counts = ((plan, len(batches)) for plan, batches in self._groups)
            self._stride, need = choose_stride(counts, self._stash.room() // self._towers_left)
            self._stash.expect(need)
        self._kept = {p: p.kept(self._stride) if tower.is_training else {} for p, _ in self._groups}
        indices = range(len(self._order) + 1)
        with without_cast_cache():
            for index in tower.track(indices, "encode", indices, "segment"):
                parcels = (self._parcel(lane, index, 1, backward=False) for lane in self._lanes)
                for lane, tensors, _ in self._feed(parcels):
                    self._advance(lane, index, tensors)
                if index < len(self._order):
                    self._order[index].pool()
                    if tower.is_training and self._order[index].needs_gradient:
                        self._order[index].start_sums()
        self._call_the_model_itself()

    def _advance(self, lane: Lane, index: int, tensors: Tensors) -> None:
        plan, segment = lane.plan, lane.plan.segments[index]
        if plan.tape.is_random:
            lane.random.append(self._tower.random.checkpoint(quick=True))
        budget, is_last = self._graphs, segment is plan.segments[-1]
        keep = budget.has_limit and segment.is_trainable
        if keep:
            budget.make_room((plan, index))
        # The outputs' graph tells the cache which of them are trainable.
        grad = keep or (is_last and self._tower.is_training)
        leaves = _make_leaves(tensors, segment.reads) if grad else {}
        run_segment(segment, tensors, grad, self._device_type)
        if is_last:
            self._cache.add(_outputs(plan, tensors))
        if keep:
            budget.keep(
                (lane, index), (leaves, dict(tensors)), list(tensors.values()), (plan, index)
            )
        for value in segment.reads:
            if plan.readers[value][-1] == index and value not in self._kept[plan]:
                del lane.values[value]
        for site, value in segment.feeds:
            site.add(tensors[value])
        for value in segment.exports:
            lane.values[value] = self._stash.put(tensors[value].detach())
        tensors.clear()

    def _call_the_model_itself(self) -> None:
        """One real forward with the batch's statistics moves the buffers, and checks the tape."""
        random, tower = self._tower.random, self._tower
        # Not the micro-batch that was recorded, if there is another.
        lane = self._lanes[max(self._groups, key=lambda group: len(group[1]))[1][-1].index]
        states, expected = iter(lane.random), iter(self._order)
        disagrees = Untraceable("a recording of its forward did not repeat it")

        def handler(site: Site, call: Call) -> Tensor:
            if site is not next(expected, None):
                raise disagrees
            if lane.random:
                random.rewind(next(states))
            site.update_running_statistics(call)
            return site.normalize(call.input, call.weight, call.bias, call.eps)

        self._graphs.make_room(tower)
        after, batch, inputs = random.capture(), lane.batch, tower.load_copy(lane.batch)
        if lane.random:
            random.rewind(next(states))
        outputs = tower.first_call(batch, inputs, Intercept(self._sites, batch, handler))
        random.restore(after)
        if next(expected, None) or not self._cache.agrees(batch.index, outputs):
            raise disagrees

    def backward_kept(self, backward: Backward) -> None:
        """A kept segment must wait for the sums of the one after it, so `replay` takes it."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        indices = range(len(self._order), -1, -1)
        with without_cast_cache():
            for index in self._tower.track(indices, "replay", indices, "segment"):
                lanes = (lane for lane in self._lanes if lane.plan.segments[index].is_trainable)
                parcels = (self._parcel(lane, index, self._stride, backward=True) for lane in lanes)
                for lane, tensors, grads in self._feed(parcels):
                    self._backward(backward, lane, index, *self._graph(lane, index, tensors), grads)
                if index and self._order[index - 1].needs_gradient:
                    self._order[index - 1].finish_sums()

    def _graph(self, lane: Lane, index: int, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """A segment's leaves and its results: kept from the first pass, or made again."""
        if (lane, index) in self._graphs:
            return self._graphs.pop((lane, index))
        self._recompute(lane, index, tensors)
        segment = lane.plan.segments[index]
        leaves = _make_leaves(tensors, segment.reads)
        self._rewind(lane, index)
        return leaves, run_segment(segment, tensors, True, self._device_type)

    def _recompute(self, lane: Lane, index: int, tensors: Tensors) -> None:
        """From the last kept cut to this segment's."""
        for earlier in range(index - index % self._stride, index):
            segment = lane.plan.segments[earlier]
            self._rewind(lane, earlier)
            own = dict(tensors) if earlier == 0 else {v: tensors[v] for v in segment.reads}
            run_segment(segment, own, False, self._device_type)
            tensors.update((value, own[value].detach()) for value in segment.exports)
            for value in list(tensors):
                if lane.plan.readers.get(value, [0])[-1] <= earlier:
                    del tensors[value]

    def _backward(
        self,
        backward: Backward,
        lane: Lane,
        index: int,
        leaves: Tensors,
        tensors: Tensors,
        grads: Tensors,
    ) -> None:
        plan, segment = lane.plan, lane.plan.segments[index]
        if segment is plan.segments[-1]:
            outputs = _outputs(plan, tensors)
            self._cache.compare(lane.batch.index, outputs)
            roots, root_grads = self._cache.share(lane.batch.index, outputs)
        else:
            for site, value in segment.feeds:
                if site.has_correction and value.requires_grad:
                    correction = site.correction(tensors[value])
                    grads[value] = correction.add_(grads[value]) if value in grads else correction
            ends = [v for v in segment.exports if v in grads and tensors[v].requires_grad]
            roots, root_grads = [tensors[v] for v in ends], [grads.pop(v) for v in ends]
        tensors.clear()
        backward.through_model(roots, root_grads)
        for value, leaf in leaves.items():
            if leaf.grad is not None:  # Later segments that read it have left their part.
                grads[value] = leaf.grad + grads[value] if value in grads else leaf.grad
            if value in grads:
                lane.grads[value] = self._stash.put(grads.pop(value))

    def _rewind(self, lane: Lane, index: int) -> None:
        if lane.random:
            self._tower.random.rewind(lane.random[index])

    def _parcel(self, lane: Lane, index: int, stride: int, backward: bool) -> Parcel:
        """In the backward pass, whatever is read for the last time leaves the lane."""
        segment, kept = lane.plan.segments[index], self._kept[lane.plan]
        values = {value: lane.values[value] for value in lane.plan.loads(index, stride)}
        grads = {}
        if backward:
            wanted = (*segment.exports, *segment.reads)
            grads = {value: lane.grads.pop(value) for value in wanted if value in lane.grads}
            for value in values:
                if kept[value] == index:
                    del lane.values[value]
            if (lane, index) in self._graphs:
                return Parcel(lane, False, {}, grads)
        for stored in (*values.values(), *grads.values()):
            stored.prefetch()
        return Parcel(lane, index < stride, values, grads)

    def _feed(self, parcels: Iterator[Parcel]) -> Iterator[tuple[Lane, Tensors, Tensors]]:
        for parcel, leaves in transfer.feed(_one_ahead(parcels), self._tower.encoder.device):
            yield parcel.lane, *parcel.unpack(leaves)


def _one_ahead(parcels: Iterator[Parcel]) -> Iterator[Parcel]:
    """Make each parcel one step early, since making it starts the reading of its files."""
    current = next(parcels, None)
    while current is not None:
        upcoming = next(parcels, None)
        yield current
        current = upcoming


def _make_leaves(tensors: Tensors, values: list[Symbol]) -> Tensors:
    leaves = {v: tensors[v].detach().requires_grad_() for v in values if v.requires_grad}
    tensors.update(leaves)
    return leaves


def _outputs(plan: Plan, tensors: Tensors) -> Flat:
    items = [tensors[item] if isinstance(item, Symbol) else item for item in plan.tape.outputs]
    return Flat(items, plan.tape.structure)
