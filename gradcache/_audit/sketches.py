"""Small summaries of large tensors, so that the audit compares them without holding copies.

A sketch is linear: the sketch of a sum or a mean is the sum or the mean of the sketches.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache import _tree
from gradcache._compat import local_part, outside_modes, run_backward
from gradcache._graphs import Graph
from gradcache._state.gradients import Gradients
from gradcache._tensors import is_dense, is_freed

_SKETCH = 251  # Numbers that stand for one tensor. A prime, to match no tensor's width.
_PART = _SKETCH * 2**8  # Elements that are compared at a time.


class Change(NamedTuple):
    """What a call has done to one tensor of state."""

    sketch: Tensor  # A linear sketch of the difference.
    rounding: float  # How much of that the tensor's own precision explains.
    shape: torch.Size | None  # Its new shape, if it has one.
    is_whole: bool  # Whether it holds whole numbers.

    @staticmethod
    def of(end: Tensor, start: Tensor | None) -> "Change":
        shape = end.shape if start is None or start.shape != end.shape else None
        if start is None or shape is not None:
            start = end.new_zeros(()).expand_as(end)
        is_whole = not (end.is_floating_point() or end.is_complex())
        dtype = torch.int64 if is_whole else torch.promote_types(end.dtype, torch.float32)
        ends, starts = (x.to_dense().reshape(-1).split(_PART) for x in (end, start))
        # An observer starts from infinities. They count as any fixed number would.
        finite = partial(torch.nan_to_num, nan=0.3, posinf=1.7, neginf=-1.9)
        parts = (
            finite(a.to(dtype)) - finite(b.to(dtype)) for a, b in zip(ends, starts, strict=True)
        )
        sketch = torch.stack(list(map(_fold, parts))).cpu().double().sum(0)
        if is_whole:
            return Change(sketch, 0.0, shape, is_whole)
        size = math.hypot(*(float(part.nan_to_num(0, 0, 0).norm()) for part in ends))
        eps = max(
            torch.finfo(x.dtype).eps
            for x in (end, start)
            if x.is_floating_point() or x.is_complex()
        )
        return Change(sketch, 2 * eps * size, shape, is_whole)


def gradient(
    pairs: list[tuple[Tensor, Tensor]],
    graph: Graph,
    weights: list[Tensor],
    mode: AbstractContextManager[Any],
    retains_graph: bool,
) -> Tensor:
    """Backpropagate each pair's gradient from its output, and sketch each weight's gradient."""
    weights = [weight for weight in weights if weight.requires_grad]
    folds: list[tuple[int, Tensor]] = []

    def take(index: int, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        with outside_modes():  # The audit's mode would change the dtype.
            folds.append((index, _fold(local_part(grad).to_dense())))
            return grad if grad.is_sparse else grad.new_zeros(()).expand_as(grad)

    roots = [get_gradient_edge(root) for root, _ in pairs]
    grads = [grad.to(root) for root, grad in pairs]
    leaves = [get_gradient_edge(leaf) for leaf in dict.fromkeys(graph.leaves)]
    with diverted(list(set(graph.leaves) - set(weights))), ExitStack() as stack:
        for index, weight in enumerate(weights):
            stack.enter_context(weight.register_hook(partial(take, index)))
        with mode:  # Activation checkpointing calls the model again.
            if roots and graph.has_reentrant_checkpoint:  # That cannot stop at chosen leaves.
                run_backward(roots, grads, retains_graph, None)
            elif roots and leaves:
                run_backward(roots, grads, retains_graph, leaves, accumulates=False)
    sketches = torch.zeros(len(weights), _SKETCH, dtype=torch.float64, device="cpu")
    for index, fold in folds:
        sketches[index] += fold.cpu()
    return sketches


def fingerprint(value: Any, with_integers: bool) -> list[Any]:
    """Something to compare for each number or tensor in a value."""
    marks = []
    for item in _tree.flatten(value).items:
        if type(item) is float or (with_integers and type(item) is int):
            marks.append(repr(item))
        elif type(item).__module__ == "numpy" or (
            is_dense(item) and not (item.is_meta or is_freed(item))
        ):
            with suppress(TypeError, AttributeError), torch.no_grad():
                marks.append(f"{item.shape} {item.sum().item()}")
    return marks


def _fold(values: Tensor) -> Tensor:
    values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    dtype = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else None
    rest = len(values) % _SKETCH
    folded = values[rest:].view(-1, _SKETCH).sum(0, dtype=dtype)
    folded[:rest] += values[:rest]
    return folded


@contextmanager
def diverted(leaves: list[Tensor]) -> Iterator[None]:
    """In here, these leaves have no gradient and no hooks."""
    gradients = Gradients()
    try:
        gradients.divert(leaves)
        yield
    finally:
        gradients.restore()
