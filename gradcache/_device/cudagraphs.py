"""Support for `torch.compile(mode="reduce-overhead")`, whose results the next call overwrites."""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor


def in_use() -> bool:
    """torch imports this module when it compiles such a graph."""
    return "torch._inductor.cudagraph_trees" in sys.modules and torch.cuda.is_initialized()


def begin_call() -> None:
    """A first pass has no backward, so torch would wait for one and record a graph for each."""
    if in_use():
        torch.compiler.cudagraph_mark_step_begin()


def rescue_gradients(leaves: Iterable[Tensor], rescued: set[Tensor]) -> None:
    """A leaf adopts its first gradient, which may be a graph's output. Later ones are added."""
    for leaf in leaves:
        if leaf.grad is not None and leaf not in rescued:
            leaf.grad = leaf.grad.clone()
            rescued.add(leaf)
