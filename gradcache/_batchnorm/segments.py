"""Exact BatchNorm from a tape: each segment runs on all micro-batches before the next does."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradcache._batchnorm.intercept import Intercept, Sites
from gradcache._batchnorm.interpreter import Tensors, run_segment
from gradcache._batchnorm.plan import Plan, choose_stride
from gradcache._batchnorm.site import Call, Site
from gradcache._batchnorm.tape import Untraceable, Value
from gradcache._batchnorm.tracing import trace
from gradcache._device import transfer
from gradcache._model import graphs
from gradcache._run import Run
from gradcache._stash import Stored
from gradcache._state.autocast import without_cast_cache
from gradcache._state.generators import RandomState
from gradcache._tower import MicroBatch, Tower


@dataclass(eq=False)
class Lane:
    """One micro-batch on its way through the segments."""

    batch: MicroBatch
    plan: Plan
    values: dict[Value, Stored] = field(default_factory=dict)
    grads: dict[Value, Stored] = field(default_factory=dict)
    random: list[RandomState] = field(default_factory=list)  # Before each segment, if it draws.


@dataclass
class Parcel:
    """What one lane needs on the device for one segment."""

    lane: Lane
    has_inputs: bool
    values: dict[Value, Stored]
    grads: dict[Value, Stored]
    protect: bool = False

    def leaves(self) -> list[Any]:
        stored = [item.load() for item in (*self.values.values(), *self.grads.values())]
        return stored + (self.lane.batch.leaves() if self.has_inputs else [])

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
    def __init__(self, run: Run, tower: Tower) -> None:
        self.sites = Sites(tower, run.ranks.group)
        self._run, self._tower = run, tower
        self._device_type = (tower.device or torch.device("cpu")).type
        self._groups = [(Plan(t), batches) for t, batches in trace(run, tower, self.sites).items()]
        lanes = (Lane(batch, plan) for plan, batches in self._groups for batch in batches)
        self._lanes = sorted(lanes, key=lambda lane: lane.batch.index)
        self._order = self._groups[0][0].tape.sites
        self._stride = 1
        self._kept: dict[Plan, dict[Value, int]] = {plan: {} for plan, _ in self._groups}

    def encode(self) -> None:
        run, tower = self._run, self._tower
        if run.training:
            towers_left = len(run.towers) - run.towers.index(tower)
            counts = ((plan, len(batches)) for plan, batches in self._groups)
            self._stride, need = choose_stride(counts, run.stash.room() // towers_left)
            self._kept = {plan: plan.kept(self._stride) for plan in self._kept}
            run.stash.expected += need
        clock = graphs.clock()
        for batch in tower.batches:
            batch.clock = clock
        indices = range(len(self._order) + 1)
        with without_cast_cache():
            for index in run.track(indices, "encode", indices, "segment"):
                parcels = (self._parcel(lane, index, 1, backward=False) for lane in self._lanes)
                for lane, tensors, _ in self._feed(parcels):
                    self._forward(lane, index, tensors)
                if index < len(self._order):
                    self._order[index].pool()
                    if run.training and self._order[index].needs_gradient:
                        self._order[index].start_sums()
        self._call_the_model_itself()

    def _forward(self, lane: Lane, index: int, tensors: Tensors) -> None:
        plan, segment = lane.plan, lane.plan.segments[index]
        if plan.tape.is_random:
            lane.random.append(self._run.state.random.checkpoint())
        budget, is_last = self._run.budget, segment is plan.segments[-1]
        keep = budget.limit is not None and segment.is_trainable
        if keep:
            budget.make_room((plan, index))
        # The outputs' graph tells the cache which of them are trainable.
        grad = keep or (is_last and self._run.training)
        leaves = _make_leaves(tensors, segment.reads) if grad else {}
        run_segment(segment, tensors, grad, self._device_type)
        if is_last:
            self._tower.latents.add(_outputs(plan, tensors), plan.tape.structure)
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
            lane.values[value] = self._run.stash.put(tensors[value].detach())
        tensors.clear()

    def _call_the_model_itself(self) -> None:
        """One real forward with the batch's statistics moves the buffers, and checks the tape."""
        random, tower = self._run.state.random, self._tower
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

        self._run.budget.make_room(self._tower)
        after = random.capture()
        lane.batch.protect = True
        ((batch, inputs),) = tower.feed([lane.batch])
        if lane.random:
            random.rewind(next(states))
        outputs, structure = tower.call(batch, inputs, Intercept(self.sites, batch, handler))
        random.restore(after)
        if next(expected, None) or not self._run.check.agrees(
            tower.latents, batch.index, outputs, structure
        ):
            raise disagrees

    def replay(self) -> None:
        indices = range(len(self._order), -1, -1)
        with without_cast_cache():
            for index in self._run.track(indices, "replay", indices, "segment"):
                lanes = (lane for lane in self._lanes if lane.plan.segments[index].is_trainable)
                parcels = (self._parcel(lane, index, self._stride, backward=True) for lane in lanes)
                for lane, tensors, grads in self._feed(parcels):
                    self._backward(lane, index, *self._graph(lane, index, tensors), grads)
                if index and self._order[index - 1].needs_gradient:
                    self._order[index - 1].finish_sums()

    def _graph(self, lane: Lane, index: int, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """A segment's leaves and its results: kept from the first pass, or made again."""
        if (lane, index) in self._run.budget:
            return self._run.budget.pop((lane, index))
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
        self, lane: Lane, index: int, leaves: Tensors, tensors: Tensors, grads: Tensors
    ) -> None:
        run, latents, plan = self._run, self._tower.latents, lane.plan
        segment = plan.segments[index]
        if segment is plan.segments[-1]:
            outputs = _outputs(plan, tensors)
            run.check.compare(latents, lane.batch.index, outputs, plan.tape.structure)
            roots, root_grads = latents.shares(lane.batch.index, outputs)
        else:
            for site, value in segment.feeds:
                if site.has_correction and value.requires_grad:
                    correction = site.correction(tensors[value])
                    grads[value] = correction.add_(grads[value]) if value in grads else correction
            ends = [v for v in segment.exports if v in grads and tensors[v].requires_grad]
            roots, root_grads = [tensors[v] for v in ends], [grads.pop(v) for v in ends]
        tensors.clear()
        run.state.backward(roots, root_grads)
        for value, leaf in leaves.items():
            if leaf.grad is not None:  # Later segments that read it have left their part.
                grads[value] = leaf.grad + grads[value] if value in grads else leaf.grad
            if value in grads:
                lane.grads[value] = run.stash.put(grads.pop(value))

    def _rewind(self, lane: Lane, index: int) -> None:
        if lane.random:
            self._run.state.random.rewind(lane.random[index])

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
            if (lane, index) in self._run.budget:
                return Parcel(lane, False, {}, grads)
        for stored in (*values.values(), *grads.values()):
            stored.prefetch()
        return Parcel(lane, index < stride, values, grads)

    def _feed(self, parcels: Iterator[Parcel]) -> Iterator[tuple[Lane, Tensors, Tensors]]:
        for parcel, leaves in transfer.feed(_one_ahead(parcels), self._tower.device):
            yield parcel.lane, *parcel.unpack(leaves)


def _one_ahead(parcels: Iterator[Parcel]) -> Iterator[Parcel]:
    """Making a parcel starts reading its files."""
    current = next(parcels, None)
    while current is not None:
        upcoming = next(parcels, None)
        yield current
        current = upcoming


def _make_leaves(tensors: Tensors, values: list[Value]) -> Tensors:
    leaves = {v: tensors[v].detach().requires_grad_() for v in values if v.requires_grad}
    tensors.update(leaves)
    return leaves


def _outputs(plan: Plan, tensors: Tensors) -> list[Any]:
    return [tensors[item] if isinstance(item, Value) else item for item in plan.tape.outputs]
