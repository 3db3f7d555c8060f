"""Checks and converts what a loss is called with: embeddings, labels, ids and scalars."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import UsageError

Features = Tensor | tuple[Tensor, ...]  # Embeddings, or a tuple that starts with them.
# One integer for each sample, or a pair: one for each anchor and one for each candidate.
Keys = Tensor | tuple[Tensor, Tensor]

_EPS = 1e-12  # As in torch.nn.functional.normalize.


def describe(*values: object) -> str:
    found = [
        f"a tensor of shape {list(value.shape)}"
        if isinstance(value, Tensor)
        else f"a value of type {type(value).__name__}"
        for value in values[:8]
    ]
    return ", ".join(found) or "nothing"


def parts(features: Any) -> tuple[Tensor, ...]:
    return tuple(features) if isinstance(features, tuple | list) else (features,)


def take(features: Features, rows: slice | Tensor) -> Features:
    return features[rows] if isinstance(features, Tensor) else tuple(x[rows] for x in features)


def count_rows(features: Features, name: str) -> int:
    """The number of rows, once `features` is known to be well formed."""
    tensors = parts(features)
    if not tensors or not all(isinstance(part, Tensor) and part.ndim for part in tensors):
        raise UsageError(
            f"The {name} must be a tensor with one row for each sample, or a tuple of such "
            f"tensors, but got {describe(*tensors)}. If the model returns more than embeddings, "
            "select them before they reach the loss."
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


def check_vectors(*sides: Any) -> None:
    for side in sides:
        if not isinstance(side, Tensor) or side.ndim != 2:
            raise UsageError(
                f"The default similarity takes [rows, width] tensors, but got {describe(side)}."
                " Pool each sample to one vector, or override `similarity`."
            )
    check_widths(*sides)


def check_widths(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if first.shape[-1] != other.shape[-1]:
            raise UsageError(
                f"The embeddings have widths {first.shape[-1]} and {other.shape[-1]}. "
                "Project them to the same width, or override `similarity`."
            )


def prepare(features: Features, dtype: torch.dtype, normalize: bool) -> Features:
    """Widen to `dtype`, and scale the embeddings (never a mask beside them) to unit length."""
    embeddings, *others = parts(features)
    embeddings = embeddings.to(dtype)
    if normalize:
        embeddings, _ = _Normalize.apply(embeddings)
    if isinstance(features, Tensor):
        return embeddings
    return embeddings, *(part.to(dtype) if part.is_floating_point() else part for part in others)


class _Normalize(torch.autograd.Function):
    """`F.normalize(x, dim=-1)` whose backward allocates one tensor of x's size and keeps no x.

    The norm is an output so that second derivatives can flow through it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_(min=_EPS)
        unit = x / norm
        ctx.save_for_backward(unit, norm)
        return unit, norm

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (unit_grad, norm_grad), (unit, norm) = grads, ctx.saved_tensors
        radial = (unit_grad * unit).sum(-1, keepdim=True) - norm_grad * norm
        return unit_grad.addcmul(unit, radial.masked_fill_(norm <= _EPS, 0), value=-1).div_(norm)


def integers(keys: object, samples: int, name: str, advice: str) -> Tensor:
    if not isinstance(keys, Tensor) or keys.shape != (samples,):
        raise UsageError(
            f"`{name}` must be a tensor of shape [{samples}], one integer for each sample, but "
            f"got {describe(keys)}. {advice}"
        )
    if keys.is_floating_point():
        raise UsageError(
            f"`{name}` must be integers, but got {keys.dtype}, in which distinct values may have "
            "been rounded together. Keep them as an integer tensor."
        )
    return keys.long()


def positive_number(value: object, name: str) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise UsageError(
            f"`{name}` must be a positive, finite number, but got {value!r}. Scores are divided "
            "by the temperature (such as 0.07) or multiplied by `logit_scale` (such as 14.3); "
            "`learnable=True` trains the temperature."
        )
    return float(value)


def scalar(value: Tensor | float, name: str, like: Tensor) -> Tensor:
    """A `logit_scale` or a `logit_bias` as a 0-d tensor with the dtype and device of `like`."""
    if not isinstance(value, Tensor):
        return like.new_full((), positive_number(value, name) if name == "logit_scale" else value)
    if value.numel() != 1:
        advice = (
            "If these are negatives, this loss takes none. Use `InfoNCELoss()`, or for both "
            "directions `InfoNCELoss(symmetric=True)`; each takes any number of columns of them."
            if value.ndim > 1 and value.shape[-1] > 1
            else "Have the model return a 0-d tensor (`.squeeze()`), which is not joined like rows."
        )
        raise UsageError(f"`{name}` must be one number, but got {describe(value)}. {advice}")
    if name == "logit_scale" and value <= 0:
        raise UsageError(
            f"`logit_scale` must be positive, but got {value.item()}. It is the multiplier "
            "itself: if you hold its logarithm, pass `logit_scale.exp()`."
        )
    return value.reshape(()).to(like)


def join_columns(columns: Sequence[Tensor], rows: Sequence[torch.Size], queries: int) -> Tensor:
    """One row for each negative: the first query's, then the second's, and so on.

    `rows` is each column's leading shape: `[queries]` or `[queries, K]`. A single column may also
    be a pool of any number of rows.
    """
    if len(rows) == len(rows[0]) == 1:
        return columns[0]
    if any(len(column) != queries for column in columns):
        raise UsageError(
            f"There are {queries} queries, but the negatives have {[len(x) for x in columns]} "
            "rows. Give each column one row for each query, or pass any number of negatives as "
            "one argument with a row for each negative."
        )
    grouped = [x if len(shape) == 2 else x[:, None] for x, shape in zip(columns, rows, strict=True)]
    return side_by_side(grouped).flatten(0, 1)


def join_ids(ids: Any, rows: Sequence[torch.Size], queries: int) -> Tensor | None:
    """`negative_ids`, in the order of the joined negatives."""
    if ids is None or not rows:
        return ids
    if [x.shape if isinstance(x, Tensor) else None for x in parts(ids)] != list(rows):
        raise UsageError(
            "`negative_ids` must have one integer for each negative, in a tensor for each column, "
            f"so the shapes {[list(shape) for shape in rows]}, but got {describe(*parts(ids))}."
        )
    return join_columns(parts(ids), rows, queries)


def side_by_side(blocks: Sequence[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks), dim=1)
