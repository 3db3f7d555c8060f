"""Anchors and candidates: one tensor, or a tuple of tensors with the embeddings first."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache._precision import without_autocast

Features = Tensor | tuple[Tensor, ...]

_EPS = 1e-12  # as in torch.nn.functional.normalize


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a value of type {type(value).__name__}"


def parts(features: Features) -> tuple[Tensor, ...]:
    return tuple(features) if isinstance(features, tuple | list) else (features,)


def count_rows(features: Features, name: str) -> int:
    """The number of rows, once `features` is known to be well formed."""
    tensors = parts(features)
    if not tensors or not all(isinstance(part, Tensor) and part.ndim for part in tensors):
        raise UsageError(
            f"The {name} must be a tensor with one row for each sample, or a tuple of such "
            f"tensors, but got {', '.join(map(describe, tensors)) or 'an empty sequence'}. If the "
            "model returns more than embeddings, select them before they reach the loss."
        )
    if tensors[0].ndim < 2:
        raise UsageError(
            f"The {name} must have shape [rows, width], but got {describe(tensors[0])}. Keep the "
            "batch dimension, and pass labels as `labels=`."
        )
    if any(len(part) != len(tensors[0]) for part in tensors):
        raise UsageError(
            f"The tensors of the {name} have {[len(part) for part in tensors]} rows. Give each "
            "one row for each sample."
        )
    return len(tensors[0])


def check_vectors(anchors: Any, candidates: Any) -> None:
    for side in (anchors, candidates):
        if not isinstance(side, Tensor) or side.ndim != 2:
            raise UsageError(
                f"The default similarity takes [rows, width] tensors, but got {describe(side)}."
                " Pool each sample to one vector, or override `similarity`."
            )
    if anchors.shape[1] != candidates.shape[1]:
        raise UsageError(
            f"The embeddings have widths {anchors.shape[1]} and {candidates.shape[1]}. "
            "Project them to the same width, or override `similarity`."
        )


def take(features: Features, rows: slice | Tensor) -> Features:
    if isinstance(rows, slice) and rows == slice(None):
        return features
    if isinstance(features, Tensor):
        return features[rows]
    return tuple(part[rows] for part in features)


def score_dtype(sides: Iterable[Features]) -> torch.dtype:
    """The widest dtype among the embeddings, and at least float32."""
    return reduce(torch.promote_types, (parts(side)[0].dtype for side in sides), torch.float32)


def prepare(features: Features, dtype: torch.dtype, normalize: bool) -> Features:
    """Widen to `dtype`, and scale the embeddings (never a mask beside them) to unit length."""
    embeddings, *others = parts(features)
    embeddings = embeddings.to(dtype)
    if normalize:
        embeddings, _ = _Normalize.apply(embeddings)
    if isinstance(features, Tensor):
        return embeddings
    return embeddings, *(part.to(dtype) if part.is_floating_point() else part for part in others)


def dot_products(anchors: Tensor, candidates: Tensor) -> Tensor:
    return _DotProducts.apply(anchors, candidates)


class _DotProducts(torch.autograd.Function):
    """`a @ b.T` whose backward ignores autocast and returns no views.

    Autograd adds up views out of place, which would cost another copy of the embeddings.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (grad,), (a, b), (needs_a, needs_b) = grads, ctx.saved_tensors, ctx.needs_input_grad
        with without_autocast(grad.device.type):
            return grad @ b if needs_a else None, grad.T @ a if needs_b else None


class _Normalize(torch.autograd.Function):
    """`F.normalize(x, dim=-1)` whose backward allocates one tensor of x's size and keeps no x.

    The norm is an output so that second derivatives can flow through it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_(min=_EPS)
        unit = x / norm
        ctx.save_for_backward(unit, norm)
        ctx.set_materialize_grads(False)
        return unit, norm

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor:
        (unit_grad, norm_grad), (unit, norm) = grads, ctx.saved_tensors
        unit_grad = torch.zeros_like(unit) if unit_grad is None else unit_grad
        radial = (unit_grad * unit).sum(-1, keepdim=True)
        if norm_grad is not None:
            radial = radial - norm_grad * norm
        return unit_grad.addcmul(unit, radial.masked_fill_(norm <= _EPS, 0), value=-1).div_(norm)
