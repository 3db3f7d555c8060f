"""The general path: a loss's hooks, run on a stripe of anchors at a time against all candidates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache.losses._batch import Batch
from gradcache.losses._features import Features, describe, parts, take, without_autocast
from gradcache.losses._pairs import Matching, Pairs
from gradcache.losses._recompute import recomputed
from gradcache.losses._temperature import running

Rows = slice | Tensor


def mean(loss: Any, batch: Batch, foreign: bool) -> Tensor:
    """The mean of `loss.anchor_loss`. `foreign` hooks may draw random numbers or keep state."""
    anchors = batch.anchors
    candidates = anchors if batch.candidates is None else batch.candidates

    def score_rows(rows: Rows) -> Tensor:
        stripe = take(anchors, rows)
        scores = _scores(loss, stripe, candidates)
        if batch.negatives is None:
            return scores
        return torch.cat([scores, _scores(loss, stripe, batch.negatives)], dim=1)

    def score_columns(columns: Rows) -> Tensor:
        # Not `similarity(candidates, anchors)`, which differs for an asymmetric similarity.
        return _scores(loss, anchors, take(candidates, columns)).T

    value = _one_direction(loss, batch, batch.matching, score_rows, foreign)
    if not batch.symmetric:
        return value
    return (
        value + _one_direction(loss, batch, batch.matching.transposed(), score_columns, foreign)
    ) / 2


def _one_direction(
    loss: Any, batch: Batch, matching: Matching, score: Callable[[Rows], Tensor], foreign: bool
) -> Tensor:
    def stripe(rows: slice, index: Tensor) -> Tensor:
        # Entered here, not by the caller, because the backward pass runs this function too.
        with without_autocast(index.device), running(loss, batch):
            scores = score(index if matching.has_labels else rows)  # a slice copies nothing
            losses = loss.anchor_loss(scores, Pairs(matching, index))
        _check_shape(loss, "anchor_loss", losses, [len(index)], "one loss for each anchor")
        return losses

    index = matching.anchors_with_a_positive()
    size = batch.tile_size or loss._stripe
    if len(index) <= size:
        return stripe(slice(None), index).sum() / max(len(index), 1)

    losses = []
    for start in range(0, len(index), size):
        rows = slice(start, start + size)
        if torch.is_grad_enabled():
            losses.append(recomputed(partial(stripe, rows), index[rows], loss if foreign else None))
        else:
            losses.append(stripe(rows, index[rows]))
    return torch.cat(losses).mean()


def _scores(loss: Any, anchors: Features, candidates: Features) -> Tensor:
    scores = loss.similarity(anchors, candidates)
    shape = [len(parts(anchors)[0]), len(parts(candidates)[0])]
    _check_shape(loss, "similarity", scores, shape, "one score for each anchor and candidate")
    return scores


def _check_shape(loss: Any, hook: str, result: object, shape: list[int], meaning: str) -> None:
    if not isinstance(result, Tensor) or list(result.shape) != shape:
        raise UsageError(
            f"{type(loss).__name__}.{hook} must return {meaning}, shape {shape}, but returned "
            f"{describe(result)}. Leave the mean over anchors to the base class."
        )
