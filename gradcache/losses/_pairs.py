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

    labels: tuple[Tensor, Tensor]  # equal labels make a positive
    ids: tuple[Tensor, Tensor] | None  # equal ids never make a negative
    extra: int  # further candidates, after the labelled ones, that are negatives for all
    within: bool  # anchor i and candidate i are the same row
    complete: bool  # every anchor is known to have a positive

    def transposed(self) -> "Matching":
        ids = None if self.ids is None else (self.ids[1], self.ids[0])
        return replace(self, labels=(self.labels[1], self.labels[0]), ids=ids, extra=0)

    def anchors_with_a_positive(self) -> Tensor:
        own, others = self.labels
        if self.complete:
            return torch.arange(len(own), device=own.device)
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
) -> Matching:
    """Check the row counts and keys of a call to `contrast`, and say what matches what."""
    within = candidates is None
    candidates = anchors if candidates is None else candidates
    if not anchors or not candidates:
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
        return (
            _integers(own, anchors // views, name).to(device).repeat(views),
            _integers(others, candidates // views, name).to(device).repeat(views),
        )

    samples = torch.arange(anchors // views, device=device)
    return Matching(
        labels=for_both_sides(samples if labels is None else labels, "labels"),
        ids=None if ids is None else for_both_sides(ids, "ids"),
        extra=extra,
        within=within,
        complete=labels is None,
    )


def _integers(keys: object, samples: int, name: str) -> Tensor:
    if not isinstance(keys, Tensor) or keys.shape != (samples,):
        raise UsageError(
            f"`{name}` must be a tensor of shape [{samples}], one integer for each sample, but "
            f"got {describe(keys)}. Where anchors and candidates differ, pass a pair of tensors."
        )
    if keys.is_floating_point():
        raise UsageError(
            f"`{name}` must be integers, but got {keys.dtype}, in which distinct values may have "
            "been rounded together. Keep them as an integer tensor."
        )
    return keys.long()
