"""One call of a loss, checked and prepared."""

from dataclasses import dataclass

from torch import Tensor

from gradcache.losses._features import Features
from gradcache.losses._pairs import Matching
from gradcache.losses._spread import Spread


@dataclass(frozen=True)
class Batch:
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
