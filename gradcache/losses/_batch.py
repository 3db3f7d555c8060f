"""One call of a loss, checked and prepared, and how its rows lie over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradcache._ranks.communicator import Communicator
from gradcache._ranks.gather import gather_rows
from gradcache.losses._features import Features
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

        return replace(
            own,
            anchors=sum(self.anchors),
            candidates=sum(self.candidates),
            extra=sum(self.negatives),
            given_labels=keys(own.given_labels),
            ids=keys(own.ids),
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
    spread: Spread | None = None  # If given, all of the above is this rank's part of the batch.

    @property
    def all_anchors(self) -> int:
        return self.matching.anchors if self.spread is None else sum(self.spread.anchors)
