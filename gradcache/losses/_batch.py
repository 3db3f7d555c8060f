"""One call of a loss, checked and prepared, and how its rows lie over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradcache._distributed.collectives import Communicator
from gradcache._distributed.gather import gather_rows
from gradcache._errors import UsageError
from gradcache.losses._false_negatives import Guide, Margins
from gradcache.losses._features import Features, describe
from gradcache.losses._pairs import Matching


@dataclass(frozen=True)
class Spread:
    """Each rank's number of rows on each side, and the whole batch in one process's order."""

    group: Communicator
    anchors: Sequence[int]
    candidates: Sequence[int]
    negatives: Sequence[int]
    # Results of collectives. Every rank's backward pass must reach them, whatever its hooks read.
    ties: list[Tensor] = field(default_factory=list)

    def whole(self, side: Features, counts: Sequence[int], views: int = 1) -> Features:
        """All ranks' rows: rank after rank, within each view."""
        if isinstance(side, Tensor):
            return self._whole(side, counts, views)
        return tuple(self._whole(part, counts, views) for part in side)

    def whole_matching(self, own: Matching) -> Matching:
        def keys(pair: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor] | None:
            if pair is None:
                return None
            first = self._whole(pair[0], self.anchors, own.views)
            return first, first if own.within else self._whole(pair[1], self.candidates, 1)

        def of_negatives(keys: Tensor | None) -> Tensor | None:
            return None if keys is None else self._whole(keys, self.negatives, 1)

        first_anchor = sum(self.anchors[: self.group.rank])
        return replace(
            own,
            anchors=sum(self.anchors),
            candidates=sum(self.candidates),
            extra=sum(self.negatives),
            given_labels=keys(own.given_labels),
            ids=keys(own.ids),
            extra_ids=of_negatives(own.extra_ids),
            owners=of_negatives(None if own.owners is None else own.owners + first_anchor),
        )

    def positions(self, counts: Sequence[int], views: int, device: torch.device) -> Tensor:
        """Where this rank's rows are in `whole`."""
        start, own = sum(counts[: self.group.rank]) // views, counts[self.group.rank] // views
        everywhere = torch.arange(sum(counts), device=device).view(views, -1)
        return everywhere[:, start : start + own].flatten()

    def _whole(self, tensor: Tensor, counts: Sequence[int], views: int) -> Tensor:
        rows = gather_rows(self.group, tensor, counts)
        self.ties.append(rows)
        if views == 1:
            return rows
        ranks = [part.tensor_split(views) for part in rows.split(list(counts))]
        return torch.cat([rank[view] for view in range(views) for rank in ranks])


@dataclass(frozen=True)
class Batch:
    """The arguments of `contrast`, with the embeddings widened and normalised."""

    anchors: Features
    candidates: Features | None  # None if the anchors are compared with each other.
    negatives: Features | None
    matching: Matching
    symmetric: bool
    temperature: Tensor
    bias: Tensor | None
    tile_size: int | None
    weights: Tensor | None  # One for each anchor.
    guide: Guide | None
    margins: Margins
    spread: Spread | None = None  # If given, all of the above is this rank's part of the batch.

    @property
    def all_anchors(self) -> int:
        return self.matching.anchors if self.spread is None else sum(self.spread.anchors)

    @property
    def has_further_terms(self) -> bool:
        """Whether anything is scored besides the anchors against candidates and negatives."""
        return len(self.matching.terms) > (1 if self.negatives is None else 2)

    @property
    def can_be_fused(self) -> bool:
        return self.guide is None and not self.margins and not self.has_further_terms


def anchor_weights(weights: object, matching: Matching, symmetric: bool) -> Tensor:
    """One weight for each anchor, from one for each sample."""
    samples = matching.anchors // matching.views
    if not isinstance(weights, Tensor) or weights.shape != (samples,) or weights.is_complex():
        raise UsageError(
            f"`weights` must be a real tensor of shape [{samples}], but got {describe(weights)}. "
            "Give one number for each sample, whatever the number of its views or negatives."
        )
    if symmetric and matching.has_labels and not matching.within:
        raise UsageError(
            "With `labels`, the candidates are other samples than the anchors, so `weights` "
            "cannot serve both directions. Call `contrast` once for each, with its own weights."
        )
    return weights.repeat(matching.views)
