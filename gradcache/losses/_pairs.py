"""One call's batch, and which of its pairs are positives and which negatives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradcache._distributed.collectives import Communicator
from gradcache._errors import UsageError
from gradcache.losses._arguments import Keys, describe, integers, side_by_side
from gradcache.losses._false_negatives import Margins

ANCHORS, CANDIDATES, NEGATIVES = range(3)  # The sides of a batch.
PerSide = Sequence[Any]  # One value for each side, or None where a side has none.
NOTHING: PerSide = (None, None, None)
# A block of anchor i's scores: row i of the first side against every row of the second.
Term = tuple[int, int]


@dataclass
class Batch:
    """The arguments of `contrast`, checked and prepared. They are this rank's rows only."""

    sides: PerSide  # The embeddings, widened and normalised.
    counts: list[Sequence[int]]  # Each side's number of rows on each rank.
    within: bool  # Whether the candidates are the anchors themselves.
    views: int
    terms: Sequence[Term]  # The blocks of scores, in their order.
    symmetric: bool
    temperature: Tensor
    bias: Any  # A 0-d tensor, if the loss has a bias.
    margins: Margins
    guide: PerSide  # A guide model's unit vectors.
    tile_size: int | None
    group: Communicator | None
    labels: PerSide = NOTHING  # Equal labels make a positive. Without labels, equal positions do.
    ids: PerSide = NOTHING  # Equal ids never make a negative.
    weights: Tensor | None = None  # One for each anchor.
    # Results of collectives. Every rank's backward pass must reach them, whatever its hooks read.
    gathered: list[Tensor] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank

    @property
    def has_labels(self) -> bool:
        return self.labels[ANCHORS] is not None

    def total(self, side: int) -> int:
        """The side's number of rows on all ranks."""
        return sum(self.counts[side])

    def exchange(self, place: str, number: int) -> list[int]:
        """Each rank's `number`."""
        return (
            [number]
            if self.group is None
            else [n for (n,) in self.group.gather_status(place, number)]
        )

    def match(self, labels: Keys | None, ids: Keys | None, negative_ids: Tensor | None) -> None:
        """Check that the rows pair up as the call says, and store its labels and ids."""
        (anchors,), (candidates,), (negatives,) = self.counts
        if self.group is None and not (anchors and candidates):
            raise UsageError("The batch has no rows. Give the loss at least one sample.")
        if self.views < 1 or anchors % self.views or (self.views > 1 and not self.within):
            raise UsageError(
                f"views={self.views} needs that many equal blocks of anchors ({anchors} rows here) "
                "and no candidates. Call `contrast(torch.cat(views), views=len(views))`."
            )
        if self.within and labels is None and self.views == 1:
            raise UsageError(
                "No anchor has a positive. Pass candidates (row i matches row i), `labels=` or "
                "`views=`."
            )
        if labels is None and anchors != candidates:
            raise UsageError(
                f"Row i must match row i, but there are {anchors} anchors and {candidates} "
                "candidates. Give both the same number of rows; unmatched candidates go in "
                "`negatives=`."
            )
        if self.has_further_terms and (self.within or labels is not None):
            raise UsageError(
                "`directions` needs row i of the anchors to match row i of the candidates. Leave "
                "it out of a loss that passes `labels=` or `views=`."
            )
        left_over = negatives % anchors if anchors else negatives
        if left_over and (CANDIDATES, NEGATIVES) in self.terms:
            raise UsageError(
                f'"doc_to_doc" needs equally many negatives for each anchor, but got {negatives} '
                f'for {anchors}. Pass K for each, one after another, or use "positive_to_positive".'
            )
        if negative_ids is not None:
            if ids is None or self.sides[NEGATIVES] is None:
                raise UsageError(
                    "`negative_ids` hides a negative from the anchors that have the same id, so it "
                    "needs both negatives and `ids=`, such as the ids of the positives."
                )
            negative_ids = integers(negative_ids, negatives, "negative_ids", "Give one for each.")
            negative_ids = negative_ids.to(self.temperature.device)
        if labels is not None:
            self.labels = *self._keys(labels, "labels"), None
        if ids is not None:
            self.ids = *self._keys(ids, "ids"), negative_ids

    def weigh(self, weights: object) -> None:
        """Store one weight for each anchor, from one for each sample."""
        samples = self.total(ANCHORS) // self.views
        if not isinstance(weights, Tensor) or weights.shape != (samples,) or weights.is_complex():
            raise UsageError(
                f"`weights` must be a real tensor of shape [{samples}], but got {describe(weights)}"
                ". Give one number for each sample, whatever the number of its views or negatives."
            )
        if self.symmetric and self.has_labels and not self.within:
            raise UsageError(
                "With `labels`, the candidates are other samples than the anchors, so `weights` "
                "cannot serve both directions. Call `contrast` once for each, with its own weights."
            )
        self.weights = weights.repeat(self.views).to(self.temperature)

    @property
    def has_further_terms(self) -> bool:
        """Whether anything is scored besides the anchors against candidates and negatives."""
        return len(self.terms) > (1 if self.sides[NEGATIVES] is None else 2)

    def _keys(self, keys: Keys, name: str) -> list[Tensor]:
        """One integer for each anchor, and one for each candidate."""
        (anchors,), (candidates,), (negatives,) = self.counts
        own, others = keys if isinstance(keys, tuple) and len(keys) == 2 else (keys, keys)
        if self.within and own is not others:
            raise UsageError(f"Without candidates, `{name}` must be one tensor, not a pair.")
        if negatives and name == "ids":
            advice = "`ids` is for the pairs alone. Pass those of the negatives as `negative_ids=`."
        elif own is others and anchors != candidates:
            advice = f"Pass a pair of tensors, of lengths {anchors} and {candidates}."
        else:
            advice = "Give one for each sample, whatever the number of its views."
        sides = (own, anchors), (others, candidates)
        checked = [integers(x, rows // self.views, name, advice) for x, rows in sides]
        return [x.to(self.temperature.device).repeat(self.views) for x in checked]


class Pairs:
    """What `anchor_loss` is told about its scores. The masks are built on first use.

    Attributes:
        index: `[rows]`, each anchor's position among all anchors.
    """

    def __init__(self, whole: Batch, terms: Sequence[Term], index: Tensor) -> None:
        self._whole, self._terms, self.index = whole, terms, index

    @cached_property
    def positive(self) -> Tensor:
        """`[rows, candidates]`, true for an anchor's matches. Every row has at least one."""
        across = (ANCHORS, CANDIDATES), (CANDIDATES, ANCHORS)
        blocks = [self._equal(x, self._labels if x in across else NOTHING) for x in self._terms]
        mask = side_by_side(blocks)
        return mask.scatter_(1, self.index[:, None], False) if self._whole.within else mask

    @cached_property
    def negative(self) -> Tensor:
        """`[rows, candidates]`, true for all but positives, masked pairs and the anchor itself."""
        ids = self._whole.ids
        related = [self._equal(x, self._labels) | self._equal(x, ids) for x in self._terms]
        return side_by_side(related).logical_not_()

    @cached_property
    def valid(self) -> Tensor:
        """`[rows, candidates]`, true for positives and negatives."""
        return self.positive | self.negative

    @cached_property
    def _labels(self) -> PerSide:
        whole, device = self._whole, self.index.device
        if whole.has_labels:
            return whole.labels
        samples = torch.arange(whole.total(ANCHORS) // whole.views, device=device)
        samples, owners = samples.repeat(whole.views), None
        if (CANDIDATES, NEGATIVES) in self._terms:  # A negative gets its query's label.
            ranks = zip(samples.split(whole.counts[ANCHORS]), whole.counts[NEGATIVES], strict=True)
            owners = torch.cat([own.repeat_interleave(n // max(len(own), 1)) for own, n in ranks])
        return samples, samples, owners

    def _equal(self, term: Term, keys: PerSide) -> Tensor:
        """Where the two sides of `term` have equal keys; nowhere if one of them has none."""
        own, others = keys[term[0]], keys[term[1]]
        # A query meets the negatives that were mined for it, but its positive does not.
        is_mined = keys is self._labels and term == (ANCHORS, NEGATIVES)
        if own is not None and others is not None and not is_mined:
            return own[self.index, None] == others
        return self.index.new_zeros(len(self.index), self._whole.total(term[1]), dtype=torch.bool)


def masked_logsumexp(values: Tensor, mask: Tensor, *, empty: float = 0.0) -> Tensor:
    """Log-sum-exp over the last dimension where `mask` is true; `empty` where it never is.

    >>> masked_logsumexp(torch.ones(2, 2), torch.tensor([[True, False], [False, False]]))
    tensor([1., 0.])
    """
    # Not -inf: a row of those has a NaN gradient even when its value is discarded.
    kept = values.where(mask, torch.finfo(values.dtype).min)
    return kept.logsumexp(-1).where(mask.any(-1), empty)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Mean over the last dimension where `mask` is true; 0 where it never is.

    >>> masked_mean(torch.ones(2, 2), torch.tensor([[True, False], [False, False]]))
    tensor([1., 0.])
    """
    # Summing booleans into the default int64 would copy the mask at eight bytes an entry.
    count = mask.sum(-1, dtype=torch.int32)
    return values.where(mask, 0).sum(-1) / count.clamp(min=1)


def masked_max(values: Tensor, mask: Tensor) -> Tensor:
    """Maximum over the last dimension where `mask` is true; -inf where it never is."""
    return values.where(mask, -torch.inf).amax(-1)
