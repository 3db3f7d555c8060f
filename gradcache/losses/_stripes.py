"""The general path: a loss's hooks, run on a stripe of anchors at a time against all candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache._distributed.gather import last_status
from gradcache._errors import UsageError
from gradcache._inventory import Inventory
from gradcache._precision import without_autocast
from gradcache._random import Randomness
from gradcache.losses._accuracy import Tally, hits
from gradcache.losses._batch import Batch
from gradcache.losses._features import Features, describe, dot_products, parts, take
from gradcache.losses._pairs import ANCHORS, CANDIDATES, Matching, Pairs, Term, side_by_side
from gradcache.losses._recompute import recomputed
from gradcache.losses._temperature import running

Rows = slice | Tensor


class _Scorer:
    """Scores some of this rank's rows against the rows of all ranks."""

    def __init__(
        self, batch: Batch, sides: Sequence[Any], similarity: Callable[[Any, Any], Tensor]
    ) -> None:
        anchors, candidates, negatives = sides
        self.similarity = similarity
        self.own = [anchors, anchors if candidates is None else candidates, negatives]
        self.whole = list(self.own)
        if (spread := batch.spread) is None:
            return
        counts = spread.anchors, spread.candidates, spread.negatives
        needed = {side for _, side in batch.matching.terms}
        for side in sorted(needed | {ANCHORS} if batch.symmetric else needed, reverse=True):
            if side == ANCHORS and candidates is None:
                self.whole[side] = self.whole[CANDIDATES]
            else:
                views = batch.matching.views if side == CANDIDATES else 1
                self.whole[side] = spread.whole(self.own[side], counts[side], views)

    def __call__(self, terms: Sequence[Term], rows: Rows) -> Tensor:
        stripes = {side: take(self.own[side], rows) for side in {side for side, _ in terms}}
        return side_by_side([self._block(stripes[term[0]], term) for term in terms])

    def _block(self, stripe: Features, term: Term) -> Tensor:
        if term == (CANDIDATES, ANCHORS):  # The anchors come first: a similarity may be asymmetric.
            return self.similarity(self.whole[ANCHORS], stripe).T
        return self.similarity(stripe, self.whole[term[1]])


@dataclass(frozen=True)
class _Direction:
    """Anchors against candidates, or in a symmetric loss also the reverse."""

    matching: Matching  # Of all ranks.
    own: Tensor | None  # Where this rank's rows, which the scorers take, are in `matching`.
    terms: Sequence[Term]
    score: _Scorer
    guide: _Scorer | None

    def anchors(self) -> tuple[Tensor, int]:
        """This rank's rows that have a positive, and the number of such rows on all ranks."""
        index = self.matching.anchors_with_a_positive()
        if self.own is None:
            return index, len(index)
        return torch.isin(self.own, index).nonzero().flatten(), len(index)

    def stripe(self, batch: Batch, span: slice, index: Tensor) -> tuple[Tensor, Pairs]:
        """The scores and pairs of the rows `index`, which are `span` of `anchors()`."""
        rows = index if self.matching.has_labels else span  # A slice copies nothing.
        pairs = Pairs(self.matching, index if self.own is None else self.own[index])
        if self.guide is not None:
            pairs.negative &= ~batch.margins.exceeded(self.guide(self.terms, rows), pairs.positive)
        return self.score(self.terms, rows), pairs

    def hits(self, scores: Tensor, pairs: Pairs) -> Tensor:
        return hits(scores, pairs, self.matching.candidates + self.matching.extra)


def mean(loss: Any, batch: Batch, tally: Tally | None, foreign: bool) -> Tensor:
    """The mean of `loss.anchor_loss`. A user's (`foreign`) hooks may be random or keep state."""
    if (spread := batch.spread) is not None and foreign and torch.is_grad_enabled():
        # A hook may fail in one rank's backward pass.
        spread.ties.append(last_status(spread.group, [batch.temperature, *parts(batch.anchors)]))
    means = [_mean(loss, batch, each, tally, foreign) for each in _directions(loss, batch)]
    return (means[0] + means[1]) / 2 if batch.symmetric else means[0]


@torch.no_grad()
def count_hits(loss: Any, batch: Batch, tally: Tally) -> None:
    """Count the accuracy in a pass of its own, for a loss that was computed without stripes."""
    for direction in _directions(loss, batch):
        index, _ = direction.anchors()
        for span in _spans(loss, batch, len(index)):
            tally.hits.append(direction.hits(*direction.stripe(batch, span, index[span])))


def _directions(loss: Any, batch: Batch) -> list[_Direction]:
    matching, rows, columns = batch.matching, None, None
    if (spread := batch.spread) is not None:
        matching = spread.whole_matching(matching)
        rows = spread.positions(spread.anchors, matching.views, matching.device)
        columns = spread.positions(spread.candidates, matching.views, matching.device)
    sides = batch.anchors, batch.candidates, batch.negatives
    score = _Scorer(batch, sides, partial(_scores, loss))
    guide = None if batch.guide is None else _Scorer(batch, batch.guide, dot_products)
    there = _Direction(matching, rows, matching.terms, score, guide)
    if not batch.symmetric:
        return [there]
    return [
        there,
        _Direction(matching.transposed(), columns, [(CANDIDATES, ANCHORS)], score, guide),
    ]


def _spans(loss: Any, batch: Batch, anchors: int) -> list[slice]:
    size = batch.tile_size or loss._stripe
    if anchors <= size:
        return [slice(None)]
    return [slice(start, start + size) for start in range(0, anchors, size)]


def _mean(
    loss: Any, batch: Batch, direction: _Direction, tally: Tally | None, foreign: bool
) -> Tensor:
    counted = set()  # The backward pass runs a stripe again, which must not count twice.

    def stripe(span: slice, index: Tensor) -> Tensor:
        # Entered here, not by the caller, because the backward pass runs this function too.
        with without_autocast(index.device.type), running(loss, batch):
            scores, pairs = direction.stripe(batch, span, index)
            if tally is not None and span.start not in counted:
                counted.add(span.start)
                tally.hits.append(direction.hits(scores, pairs))
            # After the count, since a margin on the model's own scores hides all its mistakes.
            if batch.margins and batch.guide is None:
                pairs.negative &= ~batch.margins.exceeded(scores, pairs.positive)
            losses = loss.anchor_loss(scores, pairs)
        _check_shape(loss, "anchor_loss", losses, [len(index)], "one loss for each anchor")
        return losses

    index, count = direction.anchors()
    spans = _spans(loss, batch, len(index))
    if len(spans) == 1 or not torch.is_grad_enabled():
        losses = torch.cat([stripe(span, index[span]) for span in spans])
    else:
        hooks = loss if foreign else None
        group = None if batch.spread is None else batch.spread.group
        generators = Inventory(loss).generators if foreign else ()
        random = Randomness(generators, [index.device], spares_others=True) if foreign else None
        losses = torch.cat(
            [recomputed(partial(stripe, span), index[span], hooks, random, group) for span in spans]
        )
    if batch.weights is not None:
        losses = losses * batch.weights[index]
    return losses.sum() / max(count, 1)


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
