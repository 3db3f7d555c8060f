"""A tape: the torch calls of one forward, without the Python between them.

It is made anew in every step, for each kind of micro-batch, so it is never stale.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._batchnorm.site import Site
from gradcache._ranks.communicator import Retry


class Untraceable(Retry):
    """The reason completes "The model cannot be recorded, because ..."."""


@dataclass(eq=False)
class Memory:
    """A storage: a tensor and its views share one."""

    is_external: bool = False  # It outlives the forward: a weight, a buffer, a constant.
    has_data: bool = False  # It depends on the micro-batch.


@dataclass(eq=False)
class Symbol:
    """A tensor at one moment: an in-place call makes a new value."""

    segment: int
    memory: Memory
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    requires_grad: bool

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

    @cached_property
    def is_nested(self) -> bool:
        """Whether running it takes more than looking up the arguments that are symbols."""
        found: list[Any] = []
        substitute([item for item in self.args if type(item) is not Symbol], found.append)
        return any(type(item) in (Symbol, FreshGenerator) for item in found)


@dataclass(eq=False)
class Tape:
    """One forward as lists of calls, with a new list starting at each BatchNorm call."""

    inputs: list[Symbol | None] = field(default_factory=list)
    segments: list[list[Op]] = field(default_factory=lambda: [[]])
    sites: list[Site] = field(default_factory=list)  # Site i opens segment i + 1.
    outputs: list[Any] = field(default_factory=list)
    structure: _tree.Node | None = None
    random_segments: set[int] = field(default_factory=set)  # Those that draw random numbers.
    graph_bytes: int = 0  # What the recorded call's graph held.
    constants: set[Tensor] = field(default_factory=set)  # What it reads and did not see made.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def substitute(value: Any, function: Any) -> Any:
    """Apply `function` to everything in an argument but its containers."""
    if isinstance(value, (tuple, list)):
        items = [substitute(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is slice:
        return slice(*substitute((value.start, value.stop, value.step), function))
    return function(value)
