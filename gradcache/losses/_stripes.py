"""The general path: a loss's hooks, run on a stripe of anchors at a time against all candidates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache._model.inventory import Inventory
from gradcache._precision import without_autocast
from gradcache._random import Randomness
from gradcache._ranks.gather import last_meeting
from gradcache.losses._batch import Batch
from gradcache.losses._features import Features, describe, parts, take
from gradcache.losses._pairs import Matching, Pairs
from gradcache.losses._recompute import recomputed
from gradcache.losses._temperature import running

Rows = slice | Tensor


def mean(loss: Any, batch: Batch, foreign: bool) -> Tensor:
    """The mean of `loss.anchor_loss`. A user's (`foreign`) hooks may be random or keep state."""
    anchors, negatives, matching = batch.anchors, batch.negatives, batch.matching
    candidates = anchors if batch.candidates is None else batch.candidates
    all_anchors, all_candidates = anchors, candidates
    own_rows = own_columns = None
    if (spread := batch.spread) is not None:
        if foreign and torch.is_grad_enabled():  # A hook may fail in one rank's backward pass.
            spread.ties.append(last_meeting(spread.group, [batch.temperature, *parts(anchors)]))
        views, matching = matching.views, spread.whole_matching(matching)
        all_anchors = all_candidates = spread.whole(candidates, spread.candidates, views)
        if batch.symmetric and not matching.within:
            all_anchors = spread.whole(anchors, spread.anchors)
        negatives = None if negatives is None else spread.whole(negatives, spread.negatives)
        own_rows = spread.positions(spread.anchors, views, matching.device)
        own_columns = spread.positions(spread.candidates, views, matching.device)

    def score_rows(rows: Rows) -> Tensor:
        stripe = take(anchors, rows)
        scores = _scores(loss, stripe, all_candidates)
        if negatives is None:
            return scores
        return torch.cat([scores, _scores(loss, stripe, negatives)], dim=1)

    def score_columns(columns: Rows) -> Tensor:
        # Not `similarity(candidates, anchors)`, which differs for an asymmetric similarity.
        return _scores(loss, all_anchors, take(candidates, columns)).T

    value = _one_direction(loss, batch, matching, own_rows, score_rows, foreign)
    if not batch.symmetric:
        return value
    other = _one_direction(loss, batch, matching.transposed(), own_columns, score_columns, foreign)
    return (value + other) / 2


def _one_direction(
    loss: Any,
    batch: Batch,
    matching: Matching,
    own: Tensor | None,
    score: Callable[[Rows], Tensor],
    foreign: bool,
) -> Tensor:
    """`own` says where this rank's rows, which `score` takes, are among those of `matching`."""

    def stripe(rows: slice, index: Tensor) -> Tensor:
        # Entered here, not by the caller, because the backward pass runs this function too.
        with without_autocast(index.device.type), running(loss, batch):
            scores = score(index if matching.has_labels else rows)  # a slice copies nothing
            losses = loss.anchor_loss(scores, Pairs(matching, index if own is None else own[index]))
        _check_shape(loss, "anchor_loss", losses, [len(index)], "one loss for each anchor")
        return losses

    index = matching.anchors_with_a_positive()
    count = max(len(index), 1)
    if own is not None:
        index = torch.isin(own, index).nonzero().flatten()
    size = batch.tile_size or loss._stripe
    if len(index) <= size:
        return stripe(slice(None), index).sum() / count

    hooks, group = loss if foreign else None, None if batch.spread is None else batch.spread.group
    random = Randomness(Inventory(loss).generators, [index.device]) if foreign else None
    losses = []
    for start in range(0, len(index), size):
        rows = slice(start, start + size)
        if torch.is_grad_enabled():
            losses.append(recomputed(partial(stripe, rows), index[rows], hooks, random, group))
        else:
            losses.append(stripe(rows, index[rows]))
    return torch.cat(losses).sum() / count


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
