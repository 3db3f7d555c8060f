"""The built-in losses without their hooks. Each route here equals the mean of an `anchor_loss`.

Beyond a small batch, the gradient is found together with the value. A route adds the gradient of
its summed losses to `grads`, which has a tensor for each side that needs one, as if the
temperature were 1. `_KnownGradient` then hands that to autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache.losses import _chunks as chunks
from gradcache.losses import _ranks as ranks
from gradcache.losses import _tiles as tiles
from gradcache.losses._arguments import check_vectors, parts, side_by_side, take
from gradcache.losses._pairs import ANCHORS, CANDIDATES, NEGATIVES, Batch, Pairs, PerSide
from gradcache.losses._ring import Message, circulate

Formula = Literal["cross-entropy", "decoupled", "sigmoid"]
# Gives a similarity's scores, and a function that adds their gradient to that of the two sides.
Scorer = Callable[[Any, Any], tuple[Tensor, Callable[[Tensor, Tensor, Tensor | None], None]]]

_DENSE = 512  # Up to this side, forming the matrix is faster than recomputing it.


def dot_products(a: Tensor, b: Tensor) -> tuple[Tensor, Callable[..., None]]:
    """The `Scorer` of the default similarity."""

    def add_gradient(slopes: Tensor, for_a: Tensor, for_b: Tensor | None) -> None:
        for_a.addmm_(slopes, b)
        if for_b is not None:
            for_b.addmm_(slopes.T, a)

    return a @ b.T, add_gradient


def mean(loss: Any, batch: Batch, formula: Formula, scorer: Scorer) -> Tensor | None:
    """This rank's share of the mean over anchors, or None if no route covers the batch."""
    if batch.has_further_terms or (batch.within and batch.symmetric):
        return None
    if scorer is dot_products:
        check_vectors(*(side for side in batch.sides if side is not None))
    if scorer is not dot_products or batch.margins or batch.guide[ANCHORS] is not None:
        if formula != "cross-entropy" or batch.within or batch.has_labels or batch.symmetric:
            return None
        size = batch.tile_size or loss._chunk_rows
        whole = ranks.whole(batch, {CANDIDATES, NEGATIVES})
        return _KnownGradient.of(loss, whole, lambda _, grads: _by_rows(whole, grads, scorer, size))

    pairs = batch.total(ANCHORS) * (batch.total(CANDIDATES) + batch.total(NEGATIVES))
    is_plain = batch.ids[ANCHORS] is None and batch.weights is None
    has_negatives = batch.sides[NEGATIVES] is not None
    if formula == "sigmoid" and (batch.within or batch.has_labels or has_negatives):
        return None
    if batch.group is None and pairs <= (batch.tile_size or _DENSE) ** 2:
        is_dense = is_plain and not batch.has_labels and batch.views <= 2 and formula != "decoupled"
        return _dense(batch, formula) if is_dense else None
    if batch.has_labels:
        is_supervised = is_plain and batch.within and not has_negatives and formula != "decoupled"
        return _KnownGradient.of(loss, batch, _supervised) if is_supervised else None
    if formula == "sigmoid":
        return _KnownGradient.of(loss, batch, _sigmoid) if batch.weights is None else None
    return _KnownGradient.of(loss, batch, lambda *args: _softmax(*args, formula == "decoupled"))


def _dense(batch: Batch, formula: Formula) -> Tensor:
    anchors, *others = (side for side in batch.sides if side is not None)
    logits = side_by_side([anchors @ side.T for side in others]) * batch.temperature.reciprocal()
    if formula == "sigmoid":
        signs = torch.full_like(logits, -1).fill_diagonal_(1)
        return F.logsigmoid((logits + batch.bias) * signs).sum() / -len(logits)
    targets = torch.arange(len(logits), device=logits.device)
    if batch.within:
        logits, targets = logits.fill_diagonal_(-torch.inf), targets.roll(len(logits) // 2)
    loss = F.cross_entropy(logits, targets)
    if batch.symmetric:
        return (loss + F.cross_entropy(logits[:, : len(logits)].T, targets)) / 2
    return loss


# Each route returns this rank's losses, and the number of anchors on all ranks.
_Result = tuple[Tensor, int]


def _softmax(batch: Batch, grads: PerSide, is_decoupled: bool) -> _Result:
    """The positives stay out of the tiles, so a loss near 0 is no difference of large numbers."""
    a, b, _ = batch.sides
    views = tiles.spans(0, len(a), max(1, len(a) // batch.views)) or [slice(0)] * batch.views
    matches = list(permutations(views, 2)) if batch.within else [(views[0], views[0])]
    dots = torch.stack([_row_dots(a[own], b[other]) for own, other in matches])
    positives = dots.unflatten(0, (batch.views, -1)) / batch.temperature  # [view, positive, sample]
    total, average = positives.logsumexp(1).flatten(), positives.mean(1).flatten()
    weights = torch.ones_like(total) if batch.weights is None else batch.weights
    in_each = weights / (1 + batch.symmetric)  # In each direction.
    negatives = torch.stack(tiles.softmax(batch, grads, in_each, None if is_decoupled else total))
    if is_decoupled:
        losses = negatives.masked_fill(negatives.isneginf(), 0).mean(0) - average
        shares = torch.ones_like(total)  # The negatives' share of the denominator.
    else:
        losses = -F.logsigmoid(total - negatives).mean(0) + (total - average)
        shares = (negatives - total).sigmoid().mean(0)
    if grads[ANCHORS] is not None:
        softmax, by_view = positives.softmax(1), (batch.views, 1, positives.shape[2])
        slopes = softmax - 1 / softmax.shape[1] - softmax * shares.view(by_view)
        slopes = (slopes * weights.view(by_view)).flatten(0, 1)
        for (own, other), slope in zip(matches, slopes, strict=True):
            _add_row_gradient(batch, grads, own, other, slope)
    return losses, batch.total(ANCHORS)


def _sigmoid(batch: Batch, grads: PerSide) -> _Result:
    logits = _row_dots(*batch.sides[:2]) / batch.temperature + batch.bias
    negatives, slope = tiles.softplus_sum(batch, grads)
    if grads[ANCHORS] is not None:
        slopes = -(-logits).sigmoid()
        _add_row_gradient(batch, grads, slice(None), slice(None), slopes)
        grads[_BIAS].add_(slope + slopes.sum())
    return negatives - F.logsigmoid(logits).sum(), batch.total(ANCHORS)


def _supervised(batch: Batch, grads: PerSide) -> _Result:
    """The sum of a row's positives is its class's sum, less the row itself."""
    z, labels = batch.sides[ANCHORS], batch.labels[ANCHORS]
    names, classes = labels.unique(return_inverse=True)
    # A last class takes the labels that this rank lacks.
    sums, sizes = z.new_zeros(len(names) + 1, z.shape[1]), labels.new_zeros(len(names) + 1)

    def add(owner: int, rows: Message, _: Tensor | None) -> None:
        theirs = rows["labels"]
        index = torch.searchsorted(names, theirs).where(torch.isin(theirs, names), len(names))
        sums.index_add_(0, index, rows["z"])
        sizes.index_add_(0, index, torch.ones_like(index))

    circulate(batch.group, batch.counts[ANCHORS], {"z": z, "labels": labels}, add)
    counts = sizes[classes] - 1
    (everything,) = tiles.softmax(batch, grads, (counts > 0).to(z.dtype), None)
    positives = sums[classes].sub_(z).div_(counts.clamp(min=1)[:, None]).mul_(counts[:, None] > 0)
    if grads[ANCHORS] is not None:  # A row is as often a positive as it is an anchor.
        grads[ANCHORS].sub_(positives, alpha=2)
    losses = (everything - _row_dots(z, positives) / batch.temperature).where(counts > 0, 0)
    return losses, sum(batch.exchange("the count of anchors", int(counts.count_nonzero())))


def _by_rows(whole: Batch, grads: PerSide, scorer: Scorer, size: int) -> _Result:
    """The cross-entropy in row chunks. A row's softmax is complete, so nothing is scored twice."""
    anchors, guide, index = whole.sides[ANCHORS], whole.guide, ranks.positions(whole, ANCHORS)
    sides = [side for _, side in whole.terms]
    losses = whole.temperature.new_empty(len(index))
    for rows in tiles.spans(0, len(index), size):
        first = sum(whole.counts[ANCHORS][: whole.rank]) + rows.start  # The positives' diagonal.
        blocks = [scorer(take(anchors, rows), whole.sides[side]) for side in sides]
        judged = side_by_side([scores for scores, _ in blocks])
        logits = judged / whole.temperature
        if guide[ANCHORS] is not None:
            judged = side_by_side([guide[ANCHORS][rows] @ guide[side].T for side in sides])
        if guide[ANCHORS] is not None or whole.margins:
            # Ones and zeros as floats, because `masked_fill` is slow where a mask is dense.
            exceeded = judged.gt_(whole.margins.limit(judged.diagonal(first)))
            exceeded.diagonal(first).zero_()
            logits.sub_(exceeded, alpha=torch.finfo(logits.dtype).max)
        if whole.ids[ANCHORS] is not None:
            logits.masked_fill_(~Pairs(whole, whole.terms, index[rows]).valid, -torch.inf)
        logits = torch.log_softmax(logits, 1, out=judged)
        losses[rows] = -logits.diagonal(first)
        if grads[ANCHORS] is not None:
            logits.exp_().diagonal(first).sub_(1)
            if whole.weights is not None:
                logits.mul_(whole.weights[rows, None])
            slopes = logits.split([whole.total(side) for side in sides], dim=1)
            for (_, add_gradient), slope, side in zip(blocks, slopes, sides, strict=True):
                add_gradient(slope, grads[ANCHORS][rows], grads[side])
    return losses, whole.total(ANCHORS)


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return torch.einsum("ij,ij->i", a, b)  # `vecdot` would allocate the products.


def _add_row_gradient(
    batch: Batch, grads: PerSide, own: slice, other: slice, slopes: Tensor
) -> None:
    grads[ANCHORS][own].addcmul_(slopes[:, None], batch.sides[CANDIDATES][other])
    if grads[CANDIDATES] is not None:
        grads[CANDIDATES][other].addcmul_(slopes[:, None], batch.sides[ANCHORS][own])


_BIAS = 3  # Its place in `grads`, after the sides.


class _KnownGradient(torch.autograd.Function):
    """A value whose gradient is already known. Second derivatives go through the hooks."""

    @classmethod
    def of(cls, loss: Any, batch: Batch, route: Callable[[Batch, PerSide], _Result]) -> Tensor:
        embeddings = [parts(side)[0] for side in batch.sides]
        inputs = [*embeddings, batch.bias, batch.temperature, batch.weights]
        return cls.apply(loss, batch, route, torch.is_grad_enabled(), *inputs)

    @staticmethod
    def forward(ctx: Any, loss: Any, batch: Batch, route: Any, has_grad: bool, *inputs: Any) -> Any:
        needs = [has_grad and need for need in ctx.needs_input_grad[4:]]
        # The temperature's gradient follows from that of the anchors, and of the negatives.
        needs[ANCHORS], needs[_BIAS] = any(needs), any(needs)
        needs[CANDIDATES] &= not batch.within
        needs[NEGATIVES] |= batch.within and any(needs)
        grads = [
            x.new_zeros(x.shape) if need and x is not None else None
            for x, need in zip(inputs[:4], needs, strict=False)
        ]
        in_place = [grads[ANCHORS], grads[ANCHORS], *grads[2:]] if batch.within else grads
        losses, count = route(batch, in_place)
        ctx.count, ctx.loss, ctx.batch = max(count, 1), loss, _holding(batch, [None] * 6)
        ctx.save_for_backward(*inputs, *grads, losses)
        return (losses if batch.weights is None else losses * batch.weights).sum() / ctx.count

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, for_a, for_b, for_negatives, for_bias, losses = ctx.saved_tensors
        needs = ctx.needs_input_grad[4:]
        if torch.is_grad_enabled():
            # Aliases, because one input may be another, or be computed from it.
            inputs = [None if x is None else x.view_as(x) for x in inputs]
            value = chunks.mean(ctx.loss, _holding(ctx.batch, inputs), None, are_built_in=True)
            wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
            found = iter(
                torch.autograd.grad(value, wanted, upstream, True, True, allow_unused=True)
            )
            return None, None, None, None, *(next(found) if need else None for need in needs)
        # Scores are linear in each side, so scaling a side is the same as scaling the logits.
        weight, scale = upstream[0] / ctx.count, inputs[4].reciprocal()
        stretch = torch.dot(for_a.flatten(), inputs[ANCHORS].flatten())
        if ctx.batch.within:  # The anchors are then on both sides, except against the negatives.
            stretch = (
                stretch + (0 if for_negatives is None else (for_negatives * inputs[2]).sum())
            ) / 2
        grads = for_a, for_b, for_negatives, for_bias, -stretch * scale, losses
        factors = *[weight * scale] * 3, weight, weight * scale, weight
        scaled = zip(grads, factors, needs, strict=True)
        return (
            None,
            None,
            None,
            None,
            *(x * f if n and x is not None else None for x, f, n in scaled),
        )


def _holding(batch: Batch, inputs: Sequence[Any]) -> Batch:
    """The batch with other tensors in place of the differentiable ones, which autograd keeps."""
    *embeddings, bias, temperature, weights = inputs
    pairs = zip(embeddings, batch.sides, strict=True)
    sides = [(x, *side[1:]) if isinstance(side, tuple) else x for x, side in pairs]
    return replace(batch, sides=sides, bias=bias, temperature=temperature, weights=weights)
