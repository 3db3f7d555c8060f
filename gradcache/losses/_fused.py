"""The built-in losses without their hooks. Each route here equals the mean of an `anchor_loss`.

Beyond a small batch, the gradient is found together with the value. A route adds the gradient of
its summed losses to `grads`, which has a tensor for each side that needs one, as if the
temperature were 1. `_with_gradient` then hands that to autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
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
_Result = tuple[Tensor, int]  # This rank's losses, and the number of anchors on all ranks.

_BIAS = 3  # Its place in `grads`, after the sides.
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
    has_negatives = batch.sides[NEGATIVES] is not None
    are_pairs = not batch.within and not batch.has_labels
    if batch.has_further_terms or (batch.within and (batch.symmetric or has_negatives)):
        return None
    if scorer is dot_products:
        check_vectors(*(side for side in batch.sides if side is not None))
    if scorer is not dot_products or batch.margins or batch.guide[ANCHORS] is not None:
        if formula != "cross-entropy" or not are_pairs or batch.symmetric:
            return None
        route = partial(_by_rows, scorer=scorer, size=batch.tile_size or loss._chunk_rows)
        return _with_gradient(loss, ranks.whole(batch, {CANDIDATES, NEGATIVES}), route)
    if formula == "sigmoid" and (not are_pairs or has_negatives or batch.weights is not None):
        return None

    scores = batch.total(ANCHORS) * (batch.total(CANDIDATES) + batch.total(NEGATIVES))
    is_plain = batch.ids[ANCHORS] is None and batch.weights is None and formula != "decoupled"
    if batch.group is None and scores <= (batch.tile_size or _DENSE) ** 2:
        is_dense = is_plain and not batch.has_labels and batch.views <= 2
        return _dense(batch, formula) if is_dense else None
    if batch.has_labels:
        return _with_gradient(loss, batch, _supervised) if is_plain and batch.within else None
    route = partial(_softmax, is_decoupled=formula == "decoupled")
    return _with_gradient(loss, batch, _sigmoid if formula == "sigmoid" else route)


def _dense(batch: Batch, formula: Formula) -> Tensor:
    anchors, *others = (side for side in batch.sides if side is not None)
    blocks = [anchors @ side.T * batch.temperature.reciprocal() for side in others]
    logits, targets = side_by_side(blocks), torch.arange(len(anchors), device=anchors.device)
    if formula == "sigmoid":
        signs = torch.full_like(logits, -1).fill_diagonal_(1)
        return F.logsigmoid((logits + batch.bias) * signs).sum() / -len(logits)
    if batch.within:
        logits, targets = logits.fill_diagonal_(-torch.inf), targets.roll(len(logits) // 2)
    loss = F.cross_entropy(logits, targets)
    return (loss + F.cross_entropy(blocks[0].T, targets)) / 2 if batch.symmetric else loss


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
        # A positive's slope is its share of the denominator, less its part in their mean.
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
            logits.mul_(tiles.LOG2_E).exp2_().diagonal(first).sub_(1)  # The softmax, less 1.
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


def _with_gradient(loss: Any, batch: Batch, route: Callable[[Batch, PerSide], _Result]) -> Tensor:
    """The mean of the route's losses, as a node of autograd's graph."""
    embeddings = [parts(side)[0] for side in batch.sides]
    inputs: list[Any] = [*embeddings, batch.bias, batch.temperature, batch.weights]
    needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
    needs[ANCHORS] = any(needs)  # The temperature's gradient follows from theirs.
    needs[CANDIDATES] &= not batch.within
    needs[_BIAS] = any(needs) and batch.bias is not None
    grads: Any = [x.new_zeros(x.shape) if n else None for x, n in zip(inputs, needs, strict=True)]
    with torch.no_grad():
        losses, count = route(batch, [grads[ANCHORS]] * 2 + grads[2:] if batch.within else grads)
        value = (losses if batch.weights is None else losses * batch.weights).sum() / max(count, 1)
        if not any(needs):
            return value
        # Scores are linear in the anchors, so to stretch those is to lower the temperature.
        stretch = torch.dot(grads[ANCHORS].flatten(), inputs[ANCHORS].flatten())
        grads[-2] = -stretch / batch.temperature**2 / (2 if batch.within else 1)
        grads[-1] = None if batch.weights is None else losses
        for grad in grads[:_BIAS]:
            if grad is not None:
                grad /= batch.temperature
    return _KnownGradient.apply(loss, _holding(batch, [None] * 6), value, count, grads, *inputs)


class _KnownGradient(torch.autograd.Function):
    """A mean, with the gradient of its sum. Second derivatives go through the loss's hooks."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.loss, ctx.batch, value, ctx.count, grads, *inputs = arguments
        ctx.save_for_backward(*inputs, *grads)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # Six inputs, and their gradients.
        if not torch.is_grad_enabled():
            factor = upstream[0] / max(ctx.count, 1)
            return *[None] * 5, *(None if grad is None else grad * factor for grad in saved[6:])
        # Aliases, because one input may be another, or be computed from it.
        inputs: Any = [None if x is None else x.view_as(x) for x in saved[:6]]
        value = chunks.mean(ctx.loss, _holding(ctx.batch, inputs), None)
        wanted = [x for x in inputs if x is not None and x.requires_grad]
        found = torch.autograd.grad(value, wanted, upstream, create_graph=True, allow_unused=True)
        remaining = iter(found)
        return tuple(next(remaining) if need else None for need in ctx.needs_input_grad)


def _holding(batch: Batch, inputs: Sequence[Any]) -> Batch:
    """The batch with other tensors in place of the differentiable ones, which autograd keeps."""
    *embeddings, bias, temperature, weights = inputs
    pairs = zip(embeddings, batch.sides, strict=True)
    sides = [(x, *side[1:]) if isinstance(side, tuple) else x for x, side in pairs]
    return replace(batch, sides=sides, bias=bias, temperature=temperature, weights=weights)
