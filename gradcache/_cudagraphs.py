"""Support for `torch.compile(mode="reduce-overhead")`, whose results the next call overwrites."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._compat import cudagraph_marks


def in_use() -> bool:
    return cudagraph_marks() is not None and torch.cuda.is_initialized()


def begin_call() -> None:
    """A first pass has no backward, so torch would wait for one and record a graph for each."""
    if in_use():
        torch.compiler.cudagraph_mark_step_begin()


@contextmanager
def marking_steps() -> Iterator[None]:
    """After one mark, torch stops finding the ends of steps by itself. The user's code needs it."""
    was_marked = getattr(cudagraph_marks(), "mark_step_counter", 0) != 0
    try:
        yield
    finally:
        if cudagraph_marks() and not was_marked:
            cudagraph_marks().mark_step_counter = 0


def rescue_inputs(batches: Iterable[Any]) -> list[Any]:
    """Copy inputs that are on the device: a compiled augmentation or teacher may have made them."""
    copies: dict[Tensor, Tensor] = {}

    def rescue(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = tensor if tensor.is_cpu else tensor.clone()
        return copies[tensor]

    return [_tree.map_tensors(rescue, batch) for batch in batches]


def rescue_gradients(leaves: Iterable[Tensor], rescued: set[Tensor]) -> None:
    """A leaf adopts its first gradient, which may be a graph's output. Later ones are added."""
    for leaf in leaves:
        if leaf.grad is not None and leaf not in rescued:
            leaf.grad = leaf.grad.clone()
            rescued.add(leaf)
