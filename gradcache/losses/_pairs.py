"""Which candidates are an anchor's positives, and which its negatives."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcache._errors import UsageError
from gradcache.losses._features import describe

# One integer for each sample, or a pair: one for each anchor and one for each candidate.
Keys = Tensor | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Matching:
    """The whole batch's pair structure, in linear memory. Each pair is (anchors', candidates')."""

    anchors: int
    candidates: int
    extra: int  # further candidates, after the labelled ones, that are negatives for all
    views: int
    within: bool  # anchor i and candidate i are the same row
    given_labels: tuple[Tensor, Tensor] | None  # None if rows match by their position
    ids: tuple[Tensor, Tensor] | None  # equal ids never make a negative
    device: torch.device

    @property
    def has_labels(self) -> bool:
        return self.given_labels is not None

    @cached_property
    def labels(self) -> tuple[Tensor, Tensor]:
        """Equal labels make a positive."""
        if self.given_labels is not None:
            return self.given_labels
        samples = torch.arange(self.anchors // self.views, device=self.device).repeat(self.views)
        return samples, samples

    def transposed(self) -> "Matching":
        labels, ids = (None if x is None else (x[1], x[0]) for x in (self.given_labels, self.ids))
        return replace(
            self,
            anchors=self.candidates,
            candidates=self.anchors,
            extra=0,
            given_labels=labels,
            ids=ids,
        )

    def anchors_with_a_positive(self) -> Tensor:
        if not self.has_labels:
            return torch.arange(self.anchors, device=self.device)
        own, others = self.labels
        others = others.sort().values
        matches = torch.searchsorted(others, own, right=True) - torch.searchsorted(others, own)
        return (matches > int(self.within)).nonzero().flatten()


class Pairs:
    """What `anchor_loss` is told about its scores. The masks are built on first use.

    Attributes:
        index: `[rows]`, each anchor's position among all anchors.
    """

    def __init__(self, matching: Matching, index: Tensor) -> None:
        self._matching = matching
        self.index = index

    @cached_property
    def positive(self) -> Tensor:
        """`[rows, candidates]`, true for an anchor's matches. Every row has at least one."""
        mask = self._equal(self._matching.labels)
        if self._matching.within:
            mask.scatter_(1, self.index[:, None], False)
        return mask

    @cached_property
    def negative(self) -> Tensor:
        """`[rows, candidates]`, true for all but positives, duplicates and the anchor itself."""
        related = self._equal(self._matching.labels)
        if self._matching.ids is not None:
            related |= self._equal(self._matching.ids)
        return related.logical_not_()

    @cached_property
    def valid(self) -> Tensor:
        """`[rows, candidates]`, true for positives and negatives."""
        return self.positive | self.negative

    def _equal(self, keys: tuple[Tensor, Tensor]) -> Tensor:
        mask = keys[0][self.index, None] == keys[1]
        return pad(mask, (0, self._matching.extra)) if self._matching.extra else mask


def match(
    anchors: int,
    candidates: int | None,
    *,
    extra: int,
    views: int,
    labels: Keys | None,
    ids: Keys | None,
    device: torch.device,
    may_be_empty: bool = False,
) -> Matching:
    """Check the row counts and keys of a call to `contrast`, and say what matches what."""
    within = candidates is None
    candidates = anchors if candidates is None else candidates
    if not (may_be_empty or (anchors and candidates)):
        raise UsageError("The batch has no rows. Give the loss at least one sample.")
    if views < 1 or anchors % views or (views > 1 and not within):
        raise UsageError(
            f"views={views} needs that many equal blocks of anchors ({anchors} rows here) and no "
            "candidates. Call `contrast(torch.cat(views), views=len(views))`."
        )
    if within and labels is None and views == 1:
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

    def for_both_sides(keys: Keys, name: str) -> tuple[Tensor, Tensor]:
        own, others = keys if isinstance(keys, tuple) and len(keys) == 2 else (keys, keys)
        if within and own is not others:
            raise UsageError(f"Without candidates, `{name}` must be one tensor, not a pair.")
        if extra:
            advice = (
                f"`{name}` does not cover the rows of `negatives`, which count as negatives for "
                "every anchor. Remove false ones when you mine them."
            )
        elif own is others and anchors != candidates:
            advice = f"Pass a pair of tensors, of lengths {anchors} and {candidates}."
        else:
            advice = "Give one for each sample, whatever the number of its views."
        return (
            _integers(own, anchors // views, name, advice).to(device).repeat(views),
            _integers(others, candidates // views, name, advice).to(device).repeat(views),
        )

    label_pair = None if labels is None else for_both_sides(labels, "labels")
    id_pair = None if ids is None else for_both_sides(ids, "ids")
    return Matching(anchors, candidates, extra, views, within, label_pair, id_pair, device)


def _integers(keys: object, samples: int, name: str, advice: str) -> Tensor:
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
