"""What the audit has measured about an output, in a form that holds for any number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gradcache._cache.layout import Kind, Layout


@dataclass(frozen=True)
class Form:
    """A `Layout` without the sizes of one step. The other fields are the layout's.

    Args:
        blocks: For an output that stacks several views, each view's rows for one sample.
        padding: None if the audit's pieces all had the full width, so that it saw no padding.
    """

    kind: Kind = "rows"
    dim: int = 0
    blocks: tuple[int, ...] = ()
    padding: Any = None
    pads_left: bool = False
    is_stand_in: bool = False

    def padded_like(self, other: "Form") -> "Form":
        return replace(other, kind=self.kind, dim=self.dim, blocks=self.blocks)

    def layout(self, samples: Sequence[int] = (), order: Tensor | None = None) -> Layout:
        """For micro-batches with these numbers of samples, which `order` may have permuted."""
        if len(self.blocks) > 1 or (order is not None and sum(self.blocks) > 1):
            order = _order_of_rows(samples, self.blocks, order)
        padding = 0 if self.padding is None else self.padding
        return Layout(self.kind, self.dim, order, 0, padding, self.pads_left, self.is_stand_in)


def _order_of_rows(samples: Sequence[int], blocks: Sequence[int], order: Tensor | None) -> Tensor:
    """The full batch has the first block of every sample, then the second, and so on."""
    counts = torch.tensor(samples)
    count = counts.repeat_interleave(counts)  # For each sample, the size of its micro-batch.
    first = (counts.cumsum(0) - counts).repeat_interleave(counts)
    place = torch.arange(len(first)) - first
    rows = []
    for before, block in zip(accumulate(blocks, initial=0), blocks, strict=False):
        starts = first * sum(blocks) + count * before + place * block
        starts = starts if order is None else starts[order]
        rows.append((starts[:, None] + torch.arange(block)).flatten())
    return torch.cat(rows)
