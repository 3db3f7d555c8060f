"""A trace: the torch calls of one forward, without the Python between them.

It is recorded anew in every step, so it is never stale. While it is recorded, each BatchNorm call
uses the micro-batch's own statistics, so the values are provisional and only the calls count.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._batchnorm.statistics import Statistics
from gradcache._distributed.collectives import Retry
from gradcache._memory.store import Stored
from gradcache._random import RandomState
from gradcache._tensors import is_plain

SCALARS = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


class Untraceable(Retry):
    """The reason completes "The model cannot be traced, because ..."."""


@dataclass(eq=False)
class Memory:
    """A storage: a tensor and its views share one."""

    owner: Tensor | None = None  # The weight, buffer or constant, if it outlives the forward.
    has_data: bool = False  # It depends on the micro-batch.


@dataclass(eq=False)
class Symbol:
    """A tensor at one moment: an in-place call makes a new value."""

    segment: int
    memory: Memory
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    node: int | None  # The sequence number of its `grad_fn`, if that is a custom function's.

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """Its dimensions, from the outermost in memory to the innermost."""
        if 0 in self.strides:  # It repeats its values, and a copy of it would be contiguous.
            return list(range(len(self.shape)))
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])


@dataclass(frozen=True)
class FreshGenerator:
    """A generator that the forward made for itself, as it stood before a call."""

    device: torch.device
    state: Tensor


@dataclass(eq=False)
class Captured:
    """A call that gives a tensor which the forward got out of sight, such as a graph's edges."""

    value: Tensor | Stored
    device: torch.device

    def __call__(self) -> Tensor:
        is_stored = isinstance(self.value, Stored)
        return (self.value.load_to(self.device) if is_stored else self.value).clone()  # type: ignore[union-attr]


@dataclass
class CustomFunction:
    """A custom autograd function as one call. It returns the `outputs` that were used."""

    cls: Any
    extra: tuple[Any, ...] = ()  # Arguments besides the recorded ones.
    outputs: list[int] = field(default_factory=list)

    def __hash__(self) -> int:
        return hash(self.cls)

    def __call__(self, *args: Any) -> list[Tensor]:
        results = self.cls.apply(*args, *self.extra)
        return [results[n] if isinstance(results, tuple) else results for n in self.outputs]


class Identity(torch.autograd.Function):
    """Returns its input, with the backward pass that `cls` has for the `recorded` context."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cls: Any, recorded: Any) -> Tensor:
        ctx.cls, ctx.recorded = cls, recorded
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = _tree.flatten(ctx.cls.backward(ctx.recorded, *grads)).items
        return found[ctx.recorded.needs_input_grad.index(True)], None, None


@dataclass(eq=False)
class Op:
    """One recorded call of torch."""

    func: Any
    args: Any  # With a `Symbol` for each tensor that the forward made or was given.
    kwargs: dict[str, Any]
    grad: bool
    autocast: torch.dtype | None
    reads: list[Symbol]
    results: list[Symbol] = field(default_factory=list)
    rewrites: list[tuple[Symbol, Symbol]] = field(default_factory=list)  # Before and after.
    inside: "Op | None" = None  # The custom function whose forward made this call.

    @cached_property
    def is_nested(self) -> bool:
        """Whether running it takes more than looking up the arguments that are symbols."""
        found: list[Any] = []
        substitute([item for item in self.args if type(item) is not Symbol], found.append)
        return any(type(item) in (Symbol, FreshGenerator) for item in found)


@dataclass(eq=False)
class Trace:
    """One forward in segments: lists of calls, with a new list starting at each BatchNorm call."""

    inputs: list[Symbol | None] = field(default_factory=list)
    segments: list[list[Op]] = field(default_factory=lambda: [[]])
    order: list[Statistics] = field(default_factory=list)  # Call i opens segment i + 1.
    outputs: list[Any] = field(default_factory=list)
    structure: _tree.Node | None = None
    # For each segment that draws random numbers, the generators as they were at its start.
    draws: dict[int, RandomState] = field(default_factory=dict)
    graph_bytes: int = 0  # What the recorded call's graph held.

    def drop_dead_calls(self) -> None:
        """Such as a hook's logging. Where numbers are drawn, any call may be one that draws."""
        live = {value for value in self.outputs if isinstance(value, Symbol)}
        memories = {value.memory for value in live}
        for index, ops in reversed(list(enumerate(self.segments))):
            kept = []
            for op in reversed(ops):
                is_replaced = op.inside is not None and bool(op.inside.results)
                may_draw = index in self.draws and (op.results or op.rewrites) and not is_replaced
                writes = any(old.memory in memories for old, _ in op.rewrites)
                if may_draw or writes or live.intersection(op.results) or (index and op is ops[0]):
                    kept.append(op)
                    live.update(op.reads)
                    memories.update(value.memory for value in op.reads)
            ops[:] = reversed(kept)

    def equals(self, other: "Trace") -> bool:
        """Whether both make the same calls with the same arguments."""
        ours, theirs = self._spelled_out(), other._spelled_out()
        return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))

    def _spelled_out(self) -> list[Any]:
        items: list[Any] = [*self.inputs]
        for op in (op for ops in self.segments for op in ops):
            items += op.func, op.grad, op.autocast, *op.kwargs
            substitute((op.args, *op.kwargs.values(), op.results), items.append)
        items += (value for value in self.outputs if isinstance(value, Symbol))
        numbers: dict[Symbol, int] = {}
        return [(numbers.setdefault(x, len(numbers)),) if type(x) is Symbol else x for x in items]


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Captured):
        return _are_equal(a(), b())
    if isinstance(a, FreshGenerator):
        return _are_equal(a.state, b.state)
    if isinstance(a, Tensor):
        is_comparable = is_plain(a) and a.shape == b.shape and not a.requires_grad
        return is_comparable and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return a.tobytes() == b.tobytes() if hasattr(a, "tobytes") else bool(a == b)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def substitute(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to everything in an argument but its containers."""
    if isinstance(value, (tuple, list)):
        items = [substitute(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is slice:
        return slice(*substitute((value.start, value.stop, value.step), function))
    return function(value)
