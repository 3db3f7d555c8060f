"""The micro-batches that share a tape, on their way through its segments in wide pieces."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache._backward import Backward
from gradcache._batchnorm.recorded.interpreter import Tensors, TooWide, run_segment, run_stacked
from gradcache._batchnorm.recorded.itinerary import Visit
from gradcache._batchnorm.recorded.plan import Plan, Segment
from gradcache._batchnorm.recorded.tape import Symbol
from gradcache._cache.cache import Cache, Share
from gradcache._inputs import subclasses
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.block import Block, numbers
from gradcache._memory.file import Piece
from gradcache._memory.stash import Stash
from gradcache._random import RandomState
from gradcache._tower import Tower
from gradcache._tree import Flat

T = TypeVar("T")


class Convoy:
    """Carries out visits. A piece is one micro-batch by its number here, or a slice of several.

    A piece is as wide as fits in `room` bytes, or in what one micro-batch would take anyway.
    """

    def __init__(
        self, plan: Plan, batches: list[MicroBatch], tower: Tower, stash: Stash, room: int
    ) -> None:
        self.plan, self.batches, self._tower, self._stash = plan, batches, tower, stash
        self._room = max(room, plan.plain_bytes)
        self._values: dict[Symbol, Block] = {}
        self._grads: dict[Symbol, Block] = {}
        self._random: dict[tuple[int, int], RandomState] = {}  # By micro-batch and segment.

    def advance(self, visit: Visit) -> Iterator[tuple[MicroBatch, Flat]]:
        """A forward visit or a refill. After the last segment, it yields the model's outputs."""
        segment = self.plan.segments[visit.chain[-1]]
        is_last = segment is self.plan.segments[-1]

        def run(piece: Piece) -> Tensors:
            tensors = self._run_chain(visit, piece)
            # The outputs' graph tells the cache which of them are trainable.
            grad = is_last and self._tower.is_training
            if grad:
                _make_leaves(tensors, segment.reads)
            return tensors | self._run(visit.chain[-1], piece, tensors, grad, visit.stores)

        for piece, tensors in self._in_pieces(visit, run):
            for site, value in segment.feeds if visit.kind == "forward" else ():
                site.add(_rows(tensors[value], piece))
            for value in visit.stores:
                self._store(self._values, value, piece, tensors[value].detach())
            if is_last:
                yield from self._outputs(piece, tensors)
            tensors.clear()
        self._drop(visit)

    def backpropagate(self, visit: Visit, backward: Backward, cache: Cache) -> None:
        index = visit.chain[-1]
        segment, earlier = self.plan.segments[index], set(self._grads)

        def run(piece: Piece) -> tuple[Tensors, tuple[list[Any], list[Tensor]]]:
            grads = None
            if visit.fetches:  # Before the segment runs, so that what is fetched is gone by then.
                grads = self._gradients(segment, piece, lambda v: self._values[v].read(piece))
            tensors = self._run_chain(visit, piece)
            leaves = _make_leaves(tensors, segment.reads)
            tensors = self._run(index, piece, tensors, True, skips=bool(visit.fetches))
            if segment is self.plan.segments[-1]:
                return leaves, self._shares(visit, piece, tensors, cache)
            if grads is None:
                grads = self._gradients(segment, piece, tensors.__getitem__)
            ends = [value for value in grads if tensors[value].requires_grad]
            return leaves, ([get_gradient_edge(tensors[v]) for v in ends], [grads[v] for v in ends])

        for piece, (leaves, (roots, grads)) in self._in_pieces(visit, run):
            backward.through_model(roots, grads)
            roots.clear()
            grads.clear()
            while leaves:
                value, leaf = leaves.popitem()
                if leaf.grad is not None and value in earlier:  # Another reader has left its part.
                    self._grads[value].add(piece, leaf.grad)
                elif leaf.grad is not None:
                    self._store(self._grads, value, piece, leaf.grad)
                del leaf
        for value in segment.exports:
            self._grads.pop(value, None)
        self._drop(visit)

    def run_alone(self, number: int) -> Flat:
        """One micro-batch's outputs from all segments in a row, with the kernels of a real call."""
        visit = Visit("refill", list(range(len(self.plan.segments))), [])
        tensors = self._run(visit.chain[-1], number, self._run_chain(visit, number), False)
        return next(self._outputs(number, tensors))[1]

    def rewind(self, number: int, index: int) -> None:
        """Set the generators as this micro-batch found them, if the segment draws from them."""
        if (number, index) in self._random:
            self._tower.random.rewind(self._random[number, index])
        elif self.plan.segments[index].draws:
            self._random[number, index] = self._tower.random.checkpoint(quick=True)

    def _in_pieces(self, visit: Visit, run: Callable[[Piece], T]) -> Iterator[tuple[Piece, T]]:
        pending = deque(self._pieces(visit))
        while pending:
            try:
                done = [(pending[0], run(pending[0]))]
            except TooWide:
                pending.extendleft(reversed(numbers(pending.popleft())))
                continue
            pending.popleft()
            yield done.pop()

    def _pieces(self, visit: Visit) -> list[Piece]:
        segments = [self.plan.segments[index] for index in visit.chain]
        count, last = len(self.batches), segments[-1]
        if any(segment.is_narrow for segment in segments):
            return list(range(count))
        # A kernel may copy its argument. Backward, there are also the gradients on both sides.
        need = max(segment.peak + segment.largest for segment in segments)
        if visit.kind == "backward" or last is self.plan.segments[-1]:
            need = max(need, last.made + 2 * last.largest)
        if len(segments) > 1:
            need += sum(value.nbytes for value in (*visit.loads, *visit.stores))
        # The cache reads the graph of the first micro-batch's outputs, so that one runs alone.
        start = int(last is self.plan.segments[-1] and self.batches[0].index == 0)
        parts = -(-(count - start) // max(self._room // max(need, 1), 1))
        ends = [start + (count - start) * part // max(parts, 1) for part in range(parts + 1)]
        return [*range(start), *(a if b == a + 1 else slice(a, b) for a, b in pairwise(ends))]

    def _run_chain(self, visit: Visit, piece: Piece) -> Tensors:
        """What the last segment of a visit reads, and what the others have made for the stash."""
        tensors = {value: self._values[value].read(piece) for value in visit.loads}
        for position, index in enumerate(visit.chain[:-1], 1):
            reads = {value: tensors[value] for value in self.plan.segments[index].reads}
            made = self._run(index, piece, reads, False)
            tensors |= {v: made[v].detach() for v in self.plan.segments[index].exports}
            later = (v for i in visit.chain[position:] for v in self.plan.segments[i].reads)
            tensors = {v: tensors[v] for v in (*later, *visit.stores) if v in tensors}
            del made
        return tensors

    def _run(
        self,
        index: int,
        piece: Piece,
        tensors: Tensors,
        grad: bool,
        spared: Container[Symbol] = (),
        skips: bool = False,
    ) -> Tensors:
        """Run a segment. It takes its reads out of `tensors`, except those that are `spared`."""
        segment, device_type = self.plan.segments[index], self._tower.encoder.device_type
        own = {v: tensors[v] if v in spared else tensors.pop(v) for v in segment.reads}
        if index == 0:
            with torch.set_grad_enabled(grad):
                own = self._inputs(piece)
        skipped = segment.skippable if skips else ()
        if isinstance(piece, slice):
            run_stacked(segment, own, grad, device_type, skipped, piece.stop - piece.start)
        else:
            self.rewind(piece, index)
            run_segment(segment, own, grad, device_type, skipped)
        return {
            value: x for value, x in own.items() if value.segment == index or value not in spared
        }

    def _inputs(self, piece: Piece) -> Tensors:
        loaded = [self.batches[number].load() for number in numbers(piece)]
        device, inputs = self._tower.encoder.device, {}
        for position, value in enumerate(self.plan.tape.inputs):
            if value and value not in inputs:  # Plain tensors, as the tape was recorded with.
                parts = [subclasses.plain(items[position]) for items in loaded]
                parts = [self._stash.uploads.to(device or x.device, x) for x in parts]
                inputs[value] = _stack(parts, value.order) if isinstance(piece, slice) else parts[0]
        return inputs

    def _gradients(
        self, segment: Segment, piece: Piece, value_of: Callable[[Symbol], Tensor]
    ) -> Tensors:
        """Those of the segment's exports, with the part that flows through the statistics."""
        grads = {v: self._grads[v].read(piece) for v in segment.exports if v in self._grads}
        for site, value in segment.feeds:
            if site.has_correction and value.requires_grad:
                x = value_of(value)
                correction = site.correction(_rows(x, piece)).view(x.shape)
                grads[value] = correction.add_(grads[value]) if value in grads else correction
        return grads

    def _shares(self, visit: Visit, piece: Piece, tensors: Tensors, cache: Cache) -> Share:
        roots, grads = [], []
        for batch, outputs in self._outputs(piece, tensors):
            if visit.is_repeat:  # Otherwise, pieces of other widths may have rounded differently.
                cache.compare(batch.index, outputs)
            share = cache.share(batch.index, outputs, fill=True)
            roots += share[0]
            grads += share[1]
        return roots, grads

    def _outputs(self, piece: Piece, tensors: Tensors) -> Iterator[tuple[MicroBatch, Flat]]:
        tape, is_wide = self.plan.tape, isinstance(piece, slice)
        values = (value for value in tape.outputs if isinstance(value, Symbol))
        parts: dict[Any, Any] = {
            v: tensors[v].unbind() if is_wide else [tensors[v]] for v in values
        }
        for offset, number in enumerate(numbers(piece)):
            items = [parts[x][offset] if isinstance(x, Symbol) else x for x in tape.outputs]
            yield self.batches[number], Flat(items, tape.structure)

    def _store(self, blocks: dict[Symbol, Block], value: Symbol, piece: Piece, x: Tensor) -> None:
        if value in blocks:
            blocks[value].write(piece, x)
        else:
            blocks[value] = Block(self._stash, len(self.batches), value.order, piece, x)

    def _drop(self, visit: Visit) -> None:
        for value in visit.drops:
            del self._values[value]


def _stack(parts: list[Tensor], order: list[int]) -> Tensor:
    """Each part keeps the `order` of its dimensions in memory, such as channels last."""
    if order == sorted(order):
        return torch.stack(parts)
    stacked = torch.stack([part.permute(order) for part in parts])
    return stacked.permute(0, *(1 + order.index(dim) for dim in range(len(order))))


def _rows(tensor: Tensor, piece: Piece) -> Tensor:
    """The input of a BatchNorm call, with the rows of all of a piece's micro-batches together."""
    return tensor.flatten(0, 1) if isinstance(piece, slice) else tensor


def _make_leaves(tensors: Tensors, values: list[Symbol]) -> Tensors:
    leaves = {v: tensors[v].detach().requires_grad_() for v in values if v.requires_grad}
    tensors.update(leaves)
    return leaves
