"""A matrix of logits that is never formed, and its square tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

Sides = tuple[Tensor, Tensor | None]  # Something for `a`'s rows, and for `b`'s if they count.


@dataclass(frozen=True)
class Block:
    """The logits `scale * a @ b.T`, less the pairs that are left out.

    Attributes:
        a: `[N, D]`, float32 or float64.
        b: `[M, D]`. None stands for `a` itself: the matrix is symmetric, and one triangle serves.
        scale: 0-d and positive.
        period: Pairs (i, j) with `i % period == j % period` are left out. 0 leaves none out.
        ids: `[N]` and `[M]` integers. Pairs with equal ids are left out too.
        columns: Whether columns are reduced as well as rows. Never if `b` is None.
        tile: The side of a tile, or None for one that suits the device.
    """

    a: Tensor
    b: Tensor | None
    scale: Tensor
    period: int = 0
    ids: tuple[Tensor, Tensor] | None = None
    columns: bool = False
    tile: int | None = None

    @property
    def candidates(self) -> Tensor:
        return self.a if self.b is None else self.b

    @property
    def side(self) -> int:
        """On a CPU a tile should stay in cache. Elsewhere it should outlast a kernel launch."""
        return self.tile or (512 if self.a.is_cpu else 4096)

    def stripes(self) -> Iterator[tuple[slice, list[slice]]]:
        """Each stripe of rows, with the columns of its tiles."""
        for rows in _spans(0, len(self.a), self.side):
            first = rows.start if self.b is None else 0
            yield rows, _spans(first, len(self.candidates), self.side)

    def counts_columns(self, rows: slice, columns: slice) -> bool:
        """In a symmetric matrix, a tile's columns are the rows of its mirror image."""
        return self.columns or (self.b is None and rows != columns)

    def leave_out(self, tile: Tensor, rows: slice, columns: slice, value: float) -> Tensor:
        """Overwrite the pairs that are left out."""
        if self.period:
            offsets = range(1 - tile.shape[0], tile.shape[1])
            first = (rows.start - columns.start - offsets.start) % self.period
            for offset in offsets[first :: self.period]:
                tile.diagonal(offset).fill_(value)
        if self.ids is not None:
            tile.masked_fill_(torch.eq(self.ids[0][rows, None], self.ids[1][columns]), value)
        return tile


def _spans(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
