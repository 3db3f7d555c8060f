"""Runs the segments of a trace, on one micro-batch or on a chunk of several that are stacked."""

import warnings
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from gradcache._backward import Backward
from gradcache._batchnorm.plan import PRODUCTS, CheckpointPlan, Pass, Segment
from gradcache._batchnorm.trace import (
    FreshGenerator,
    Op,
    Symbol,
    Untraceable,
    substitute,
    tensors_in,
)
from gradcache._cache.cache import Cache
from gradcache._compat import DispatchMode, reshaped_result
from gradcache._errors import is_too_large
from gradcache._inputs import subclasses
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.block import Block, Chunk, numbers
from gradcache._memory.store import OffloadStore
from gradcache._precision import autocast_dtype
from gradcache._process import handle_interrupt
from gradcache._random import RandomState
from gradcache._tower import Tower
from gradcache._tree import Flat

T = TypeVar("T")
Tensors = dict[Symbol, Tensor]
aten = torch.ops.aten
# Bytes of a chunk's tensors. The C library takes larger ones from the system anew each time.
_LARGEST_ON_A_CPU = 2**25 - 1


class _TooWide(Exception):
    """The segment cannot run on a stack of micro-batches."""


class Bucket:
    """The micro-batches that share a trace. It carries out the passes of their plan in chunks.

    A chunk is as wide as fits in `room` bytes, or in what one micro-batch would take anyway. With
    `repeats_draws`, the one micro-batch draws the random numbers that it was recorded with.
    """

    def __init__(
        self,
        plan: CheckpointPlan,
        batches: list[MicroBatch],
        tower: Tower,
        store: OffloadStore,
        room: int,
        repeats_draws: bool,
    ) -> None:
        self.plan, self.trace, self._segments = plan, plan.segments.trace, plan.segments
        self.batches, self._tower, self._store = batches, tower, store
        self._room = max(room, plan.segments.plain_bytes)
        self._values: dict[Symbol, Block] = {}
        self._grads: dict[Symbol, Block] = {}
        self._random: dict[tuple[int, int], RandomState] = {}  # By micro-batch and segment.
        if repeats_draws:
            self._random = {(0, index): state for index, state in self.trace.draws.items()}

    def advance(self, task: Pass) -> Iterator[tuple[MicroBatch, Flat]]:
        """Run a pass without gradients. After the last segment, it yields the model's outputs."""
        segment = self._segments[task.chain[-1]]
        is_last = segment is self._segments[-1]

        def run(chunk: Chunk) -> Tensors:
            tensors = self._run_chain(task, chunk)
            # The outputs' graph tells the cache which of them are trainable.
            grad = is_last and self._tower.is_training
            if grad:
                _make_leaves(tensors, segment.reads)
            return tensors | self._run(task.chain[-1], chunk, tensors, grad, task.stores)

        for chunk, tensors in self._in_chunks(task, run):
            for stats, value in segment.feeds if task.kind == "forward" else ():
                stats.add(_rows(tensors[value], chunk))
            for value in task.stores:
                self._put(self._values, value, chunk, tensors[value].detach())
            if is_last:
                yield from self._outputs(chunk, tensors)
            tensors.clear()
        self._drop(task)

    def backpropagate(self, task: Pass, backward: Backward, cache: Cache) -> None:
        index = task.chain[-1]
        segment, earlier = self._segments[index], set(self._grads)

        def run(chunk: Chunk) -> tuple[Tensors, tuple[list[Any], list[Tensor]]]:
            grads = None
            if task.fetches:  # Before the segment runs, so that what is fetched is gone by then.
                grads = self._gradients(segment, chunk, lambda v: self._values[v].read(chunk))
            tensors = self._run_chain(task, chunk)
            leaves = _make_leaves(tensors, segment.reads)
            tensors = self._run(index, chunk, tensors, True, skips=bool(task.fetches))
            if segment is self._segments[-1]:
                return leaves, self._shares(task, chunk, tensors, cache)
            if grads is None:
                grads = self._gradients(segment, chunk, tensors.__getitem__)
            ends = [value for value in grads if tensors[value].requires_grad]
            return leaves, ([get_gradient_edge(tensors[v]) for v in ends], [grads[v] for v in ends])

        for chunk, (leaves, (roots, grads)) in self._in_chunks(task, run):
            backward.through_model(roots, grads)
            roots.clear()
            grads.clear()
            while leaves:
                value, leaf = leaves.popitem()
                if leaf.grad is not None and value in earlier:  # Another reader has left its part.
                    self._grads[value].add(chunk, leaf.grad)
                elif leaf.grad is not None:
                    self._put(self._grads, value, chunk, leaf.grad)
                del leaf
        for value in segment.exports:
            self._grads.pop(value, None)
        self._drop(task)

    def run_alone(self, number: int) -> Flat:
        """One micro-batch's outputs from all segments in a row, with the kernels of a real call."""
        task = Pass("recompute", list(range(len(self._segments))), [])
        tensors = self._run(task.chain[-1], number, self._run_chain(task, number), False)
        return next(self._outputs(number, tensors))[1]

    def rewind(self, number: int, index: int) -> None:
        """Set the generators as this micro-batch found them, if the segment draws from them."""
        if (number, index) in self._random:
            self._tower.random.rewind(self._random[number, index])
        elif self._segments[index].draws:
            self._random[number, index] = self._tower.random.checkpoint(quick=True)

    def _in_chunks(self, task: Pass, run: Callable[[Chunk], T]) -> Iterator[tuple[Chunk, T]]:
        pending = deque(self._chunks(task))
        while pending:
            handle_interrupt()
            try:
                done = [(pending[0], run(pending[0]))]
            except _TooWide:
                pending.extendleft(reversed(numbers(pending.popleft())))
                continue
            pending.popleft()
            yield done.pop()

    def _chunks(self, task: Pass) -> list[Chunk]:
        segments = [self._segments[index] for index in task.chain]
        count, last = len(self.batches), segments[-1]
        if any(segment.is_narrow for segment in segments):
            return list(range(count))
        # A kernel may copy its argument. Backward, there are also the gradients on both sides.
        need = max(segment.peak + segment.largest for segment in segments)
        if task.kind == "backward" or last is self._segments[-1]:
            need = max(need, last.made + 2 * last.largest)
        if len(segments) > 1:
            need += sum(value.nbytes for value in (*task.loads, *task.stores))
        # The cache reads the graph of the first micro-batch's outputs, so that one runs alone.
        start = int(last is self._segments[-1] and self.batches[0].index == 0)
        width = self._room // max(need, 1)
        if self._tower.encoder.device_type == "cpu":
            width = min(width, _LARGEST_ON_A_CPU // max(1, *(each.largest for each in segments)))
        parts = -(-(count - start) // max(width, 1))
        ends = [start + (count - start) * part // max(parts, 1) for part in range(parts + 1)]
        return [*range(start), *(a if b == a + 1 else slice(a, b) for a, b in pairwise(ends))]

    def _run_chain(self, task: Pass, chunk: Chunk) -> Tensors:
        """What the last segment of a pass reads, and what the others have made for the store."""
        tensors = {value: self._values[value].read(chunk) for value in task.loads}
        for position, index in enumerate(task.chain[:-1], 1):
            reads = {value: tensors[value] for value in self._segments[index].reads}
            made = self._run(index, chunk, reads, False)
            tensors |= {v: made[v].detach() for v in self._segments[index].exports}
            later = (v for i in task.chain[position:] for v in self._segments[i].reads)
            tensors = {v: tensors[v] for v in (*later, *task.stores) if v in tensors}
            del made
        return tensors

    def _run(
        self,
        index: int,
        chunk: Chunk,
        tensors: Tensors,
        grad: bool,
        spared: Container[Symbol] = (),
        skips: bool = False,
    ) -> Tensors:
        """Run a segment. It takes its reads out of `tensors`, except those that are `spared`."""
        segment, device_type = self._segments[index], self._tower.encoder.device_type
        own = {v: tensors[v] if v in spared else tensors.pop(v) for v in segment.reads}
        if index == 0:
            with torch.set_grad_enabled(grad):
                own = self._inputs(chunk)
        skipped = segment.skippable if skips else ()
        with torch.set_grad_enabled(grad):
            for value in segment.overwrites:
                own[value] = own[value].clone()
            if isinstance(chunk, slice):
                _run_stacked(segment, own, device_type, skipped)
            else:
                self.rewind(chunk, index)
                _run_ops(segment, segment.ops, own, device_type, skipped, _call)
        return {
            value: x for value, x in own.items() if value.segment == index or value not in spared
        }

    def _inputs(self, chunk: Chunk) -> Tensors:
        loaded = [self.batches[number].load() for number in numbers(chunk)]
        device, inputs = self._tower.encoder.device, {}
        for position, value in enumerate(self.trace.inputs):
            if value and value not in inputs:  # Plain tensors, as the trace was recorded with.
                parts = [subclasses.plain(items[position]) for items in loaded]
                parts = [self._store.uploads.to(device or x.device, x) for x in parts]
                inputs[value] = _stack(parts, value.order) if isinstance(chunk, slice) else parts[0]
        return inputs

    def _gradients(
        self, segment: Segment, chunk: Chunk, value_of: Callable[[Symbol], Tensor]
    ) -> Tensors:
        """Those of the segment's exports, with the part that flows through the statistics."""
        grads = {v: self._grads[v].read(chunk) for v in segment.exports if v in self._grads}
        for stats, value in segment.feeds:
            if stats.has_correction and value.requires_grad:
                x = value_of(value)
                correction = stats.correction(_rows(x, chunk)).view(x.shape)
                grads[value] = correction.add_(grads[value]) if value in grads else correction
        return grads

    def _shares(
        self, task: Pass, chunk: Chunk, tensors: Tensors, cache: Cache
    ) -> tuple[list[Tensor], list[Tensor]]:
        roots, grads = [], []
        for batch, outputs in self._outputs(chunk, tensors):
            if task.is_repeat:  # Otherwise, chunks of other widths may have rounded differently.
                cache.compare(batch.index, outputs)
            share = cache.gradient_slice(batch.index, outputs, fill=True)
            roots += share[0]
            grads += share[1]
        return roots, grads

    def _outputs(self, chunk: Chunk, tensors: Tensors) -> Iterator[tuple[MicroBatch, Flat]]:
        trace, is_wide = self.trace, isinstance(chunk, slice)
        values = (value for value in trace.outputs if isinstance(value, Symbol))
        parts: dict[Any, Any] = {
            v: tensors[v].unbind() if is_wide else [tensors[v]] for v in values
        }
        for offset, number in enumerate(numbers(chunk)):
            items = [parts[x][offset] if isinstance(x, Symbol) else x for x in trace.outputs]
            yield self.batches[number], Flat(items, trace.structure)

    def _put(self, blocks: dict[Symbol, Block], value: Symbol, chunk: Chunk, x: Tensor) -> None:
        if value in blocks:
            blocks[value].write(chunk, x)
        else:
            if len(self.batches) == 1:  # A block takes a whole stack without copying it.
                chunk, x = slice(0, 1), x[None]
            blocks[value] = Block(self._store, len(self.batches), value.order, chunk, x)

    def _drop(self, task: Pass) -> None:
        for part, whole, dim, start in task.merges:
            self._values[part] = self._values[whole].narrow(dim, start, part.shape[dim])
        for value in task.drops:
            del self._values[value]


def _stack(parts: list[Tensor], order: list[int]) -> Tensor:
    """Each part keeps the `order` of its dimensions in memory, such as channels last."""
    if order == sorted(order):
        return torch.stack(parts)
    stacked = torch.stack([part.permute(order) for part in parts])
    return stacked.permute(0, *(1 + order.index(dim) for dim in range(len(order))))


def _rows(tensor: Tensor, chunk: Chunk) -> Tensor:
    """The input of a BatchNorm call, with the rows of all of a chunk's micro-batches together."""
    return tensor.flatten(0, 1) if isinstance(chunk, slice) else tensor


def _make_leaves(tensors: Tensors, values: list[Symbol]) -> Tensors:
    leaves = {v: tensors[v].detach().requires_grad_() for v in values if v.requires_grad}
    tensors.update(leaves)
    return leaves


def _run_stacked(
    segment: Segment, tensors: Tensors, device_type: str, skipped: Container[Op]
) -> None:
    """Run a segment on tensors that have the micro-batches along a new first dimension.

    Each is computed as if it were alone, so nothing need be known about which dimension of a
    tensor holds the samples. A convolution still sees them all as one batch.
    """
    if segment.is_narrow:
        raise _TooWide
    first = int(bool(segment.reads))  # All but the first segment begin with BatchNorm.

    def run_one(*given: Tensor) -> tuple[Tensor, ...]:
        tensors.update(zip(list(tensors), given, strict=True))
        _run_ops(segment, segment.ops[first:], tensors, device_type, skipped, _call_in_vmap)
        return tuple(tensors.values())

    try:
        _run_ops(segment, segment.ops[:first], tensors, device_type, (), _call_on_all_rows)
        if segment.ops[first:]:
            with warnings.catch_warnings():  # Where torch would loop over the stack, we do.
                warnings.filterwarnings("error", "There is a performance drop")
                results = torch.func.vmap(run_one)(*tensors.values())
            tensors.update(zip(list(tensors), results, strict=True))
    except Exception as error:  # If the fault is the model's, it shows again on one micro-batch.
        if is_too_large(error):
            raise
        segment.is_narrow = True
        raise _TooWide from None


def _call(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    try:
        results = list(tensors_in(op.func(*args, **kwargs)))
    except (RuntimeError, IndexError) as error:  # Python may have chosen by provisional values.
        if is_too_large(error):
            raise
        raise Untraceable(f"a call failed when it was run again ({error})") from error
    if [(x.shape, x.dtype) for x in results] != [(v.shape, v.dtype) for v in op.results]:
        name = getattr(op.func, "__name__", "a custom function")
        raise Untraceable(f"the shape that {name} returns depends on the data")
    return results


def _call_on_all_rows(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    stacked, *rest = args
    return [reshaped_result(op.func(stacked.flatten(0, 1), *rest), stacked.shape)]


def _call_in_vmap(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    is_layer = op.func in PRODUCTS and len(op.reads) == 1 and op.reads[0] is op.args[0]
    if op.autocast and is_layer and (op.func is F.linear or args[0].dim() == args[1].dim()):
        return [_OutsideVmap.apply(args[0], lambda x: op.func(x, *args[1:], **kwargs))]
    return _call(op, args, kwargs)


class _OutsideVmap(torch.autograd.Function):
    """Applies a layer to the rows of a whole stack. `vmap` would hide the layer from autocast."""

    @staticmethod
    def forward(x: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
        raise _TooWide  # It gets here only for an input that is not stacked.

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Autograd records the layer's own call."""

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, layer: Any) -> tuple[Tensor, int]:  # type: ignore[override]
        stacked = x.movedim(dims[0], 0)
        if stacked.dim() == 2:
            return layer(stacked), 0
        result = layer(stacked.flatten(0, 1))
        return reshaped_result(result, (*stacked.shape[:2], *result.shape[1:])), 0


def _run_ops(
    segment: Segment,
    ops: list[Op],
    tensors: Tensors,
    device_type: str,
    skipped: Container[Op],
    call: Callable[[Op, Any, dict[str, Any]], list[Tensor]],
) -> None:
    """`tensors` holds what the calls read. It is consumed, and ends up with what they leave.

    The `skipped` calls make their nodes of the graph, and leave their results uninitialised.
    """

    def resolve(item: Any) -> Any:
        if type(item) is Symbol:
            return tensors[item]
        if type(item) is FreshGenerator:
            return torch.Generator(item.device).set_state(item.state)
        return item

    ambient, grad = autocast_dtype(device_type), torch.is_grad_enabled()
    for op in ops:
        args = [tensors[x] if type(x) is Symbol else x for x in op.args]
        args = substitute(op.args, resolve) if op.is_nested else args
        kwargs = {key: substitute(value, resolve) for key, value in op.kwargs.items()}
        if op.autocast == ambient and (op.grad or not grad) and op not in skipped:
            results = call(op, args, kwargs)
        else:
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(grad and op.grad))
                if op.autocast != ambient:
                    stack.enter_context(torch.autocast(device_type, op.autocast, bool(op.autocast)))
                if op in skipped:
                    stack.enter_context(_Unevaluated(op.results[0]))
                results = call(op, args, kwargs)
        for old, new in op.rewrites:
            tensors[new] = tensors[old]
        tensors.update(zip(op.results, results, strict=True))
        for value in segment.frees.get(op, ()):
            del tensors[value]
        del args, kwargs, results


class _Unevaluated(DispatchMode):
    """Leaves out the arithmetic of a convolution or linear layer with this result.

    Autograd has made the layer's node by then, so its backward pass is the usual one.
    """

    def __init__(self, result: Symbol) -> None:
        super().__init__()
        self._shape, self._order = result.shape, result.order

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.mm.default or op is aten.addmm.default:
            return args[-1].new_empty(args[-2].shape[0], args[-1].shape[1])
        if op is aten.convolution.default and args[0].dim() == len(self._shape):
            x, weight, is_transposed, groups = args[0], args[1], args[6], args[8]
            channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
            shape = x.shape[0], channels, *self._shape[2:]
            order = [0, *(dim for dim in self._order if dim)]
            return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
        return op(*args, **(kwargs or {}))
