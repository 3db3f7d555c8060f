"""The built-in losses as functions of their positives' logits and one quadratic term.

Each equals the mean of an `anchor_loss`, or is None for a batch that it does not cover. Where
the batch is spread over ranks, it is this rank's share of that mean.
"""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache.losses._batch import Batch
from gradcache.losses._features import dot_products
from gradcache.losses._fused.block import Block
from gradcache.losses._fused.ring import Ring
from gradcache.losses._fused.spanning import Spanning
from gradcache.losses._fused.terms import logsumexps, softplus_sum
from gradcache.losses._masked import masked_logsumexp

_DENSE = 512  # Up to this side, forming the matrix is faster than recomputing it.


def cross_entropy(batch: Batch) -> Tensor | None:
    if batch.matching.has_labels:
        return _supervised(batch)
    if _is_small(batch):
        return _dense_cross_entropy(batch)
    # Computed first, so autograd reaches it last and holds its large gradient only briefly.
    sides = _negative_logsumexps(batch)
    positives = _positive_logits(batch)
    total = positives.logsumexp(1)
    # With the positives kept apart, a loss near 0 is not the difference of two large numbers.
    losses = [_sum(batch, _softplus(negatives - total)) for negatives in sides]
    return (torch.stack(losses).mean() + _sum(batch, total - positives.mean(1))) / batch.all_anchors


def decoupled(batch: Batch) -> Tensor | None:
    if batch.matching.has_labels or _is_small(batch):
        return None
    negatives = [_sum(batch, x.masked_fill(x.isneginf(), 0)) for x in _negative_logsumexps(batch)]
    positives = _sum(batch, _positive_logits(batch).mean(1))
    return (torch.stack(negatives).mean() - positives) / batch.all_anchors


def sigmoid(batch: Batch) -> Tensor | None:
    is_plain = batch.candidates is not None and batch.negatives is None and batch.weights is None
    if batch.matching.has_labels or not is_plain or batch.bias is None:
        return None
    if _is_small(batch) and batch.matching.ids is None:
        logits = _dense_logits(batch, batch.candidates) + batch.bias
        signs = torch.full_like(logits, -1).fill_diagonal_(1)
        return F.logsigmoid(logits * signs).sum() / -len(logits)
    block = _block(batch, columns=False)  # The sum is the same in both directions.
    positives = _softplus(-(_positive_logits(batch) + batch.bias))
    return (softplus_sum(block, batch.bias, _across(batch)) + positives.sum()) / batch.all_anchors


def _supervised(batch: Batch) -> Tensor | None:
    """The sum of a row's positives is its class's sum, less the row itself."""
    matching = batch.matching
    is_plain = matching.within and matching.ids is None and batch.negatives is None
    if not is_plain or batch.weights is not None or _is_small(batch):
        return None
    z: Any = batch.anchors
    labels, scale, across = matching.labels[0], batch.temperature.reciprocal(), _across(batch)
    if across is None:
        _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
        others = z.new_zeros(len(sizes), z.shape[1]).index_add(0, classes, z)[classes] - z
        dots, counts = torch.linalg.vecdot(z, others), sizes[classes] - 1
    else:
        sums, sizes = across.class_sums(z, labels)
        dots, counts = torch.linalg.vecdot(z, sums.sub_(z.detach())), sizes - 1
        # The sums have no graph. A row's gradient as the positive of other rows equals its gradient
        # as their anchor, so this doubles the gradient and keeps the value.
        dots = 2 * dots - dots.detach()
    positives = scale * dots / counts.clamp(min=1)
    everything, _ = logsumexps(Block(z, None, scale, period=len(z), tile=batch.tile_size), across)
    total, anchors = (everything - positives).where(counts > 0, 0).sum(), (counts > 0).sum()
    if across is None:
        return total / anchors.clamp(min=1)
    of_ranks = across.ring.group.gather_status("the count of anchors", int(anchors))
    return total / max(1, sum(count for (count,) in of_ranks))


def _dense_cross_entropy(batch: Batch) -> Tensor | None:
    matching, rows = batch.matching, batch.matching.anchors
    if matching.ids is not None or batch.weights is not None or matching.views > 2:
        return None
    logits = _dense_logits(batch, batch.anchors if matching.within else batch.candidates)
    targets = torch.arange(rows, device=logits.device)
    if matching.within:
        logits, targets = logits.fill_diagonal_(-torch.inf), targets.roll(rows // 2)
    wide = logits
    if isinstance(batch.negatives, Tensor):
        wide = torch.cat([logits, _dense_logits(batch, batch.negatives)], 1)
    loss = F.cross_entropy(wide, targets)
    return (loss + F.cross_entropy(logits.T, targets)) / 2 if batch.symmetric else loss


def _dense_logits(batch: Batch, candidates: Any) -> Tensor:
    anchors: Any = batch.anchors
    return dot_products(anchors, candidates) * batch.temperature.reciprocal()


def _is_small(batch: Batch) -> bool:
    matching = batch.matching
    side = batch.tile_size or _DENSE
    pairs = matching.anchors * (matching.candidates + matching.extra)
    return batch.spread is None and pairs <= side * side


def _across(batch: Batch, negatives: bool = False) -> Spanning | None:
    """The route to the other ranks' candidates, or to their extra negatives."""
    if (spread := batch.spread) is None:
        return None
    return Spanning(Ring(spread.group, spread.negatives if negatives else spread.candidates))


def _block(batch: Batch, columns: bool) -> Block:
    """The negatives among the candidates."""
    a: Any = batch.anchors
    b: Any = batch.candidates
    period = batch.matching.anchors // batch.matching.views
    scale = batch.temperature.reciprocal()
    return Block(a, b, scale, period, batch.matching.ids, columns, batch.tile_size)


def _negative_logsumexps(batch: Batch) -> list[Tensor]:
    """For the anchors, and for the other direction if the loss is symmetric."""
    block = _block(batch, columns=batch.symmetric and batch.candidates is not None)
    rows, columns = logsumexps(block, _across(batch))
    if batch.symmetric and columns is None:
        columns = rows
    count = batch.matching.extra if batch.spread is None else sum(batch.spread.negatives)
    if isinstance(batch.negatives, Tensor) and count:
        ids, extra_ids = batch.matching.ids, batch.matching.extra_ids
        ids = None if ids is None or extra_ids is None else (ids[0], extra_ids)
        further = Block(block.a, batch.negatives, block.scale, ids=ids, tile=block.tile)
        extra, _ = logsumexps(further, _across(batch, negatives=True))
        # Not `logaddexp`, whose second derivative is NaN where a row is -inf.
        both = torch.stack([rows, extra], dim=1)
        rows = masked_logsumexp(both, ~both.isneginf(), empty=-torch.inf)
    return [rows] if columns is None else [rows, columns]


def _positive_logits(batch: Batch) -> Tensor:
    """[anchors, positives of each]"""
    a: Any = batch.anchors
    if isinstance(batch.candidates, Tensor):
        return torch.linalg.vecdot(a, batch.candidates)[:, None] / batch.temperature
    count = batch.matching.views
    views = a.chunk(count)  # A reshape's gradient is a view, which autograd adds out of place.
    pairs = combinations(range(count), 2)
    dots = {pair: torch.linalg.vecdot(views[pair[0]], views[pair[1]]) for pair in pairs}
    rows = [torch.stack([dots[pair] for pair in dots if own in pair], 1) for own in range(count)]
    return torch.cat(rows) / batch.temperature


def _sum(batch: Batch, losses: Tensor) -> Tensor:
    """The weighted sum of one number for each anchor."""
    return (losses if batch.weights is None else losses * batch.weights).sum()


def _softplus(x: Tensor) -> Tensor:
    # `F.softplus` is off by 2e-9, and with a higher threshold its backward pass can overflow.
    return -F.logsigmoid(-x)
