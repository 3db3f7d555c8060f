"""How one output of all micro-batches goes together, and how its gradient comes apart again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["rows", "shared", "sum"]


@dataclass(frozen=True)
class Layout:
    """The relation between an output's pieces, one for each micro-batch, and the full batch's.

    Args:
        kind: The pieces are "rows" of the full output, or their "sum" is the full output, or the
            output is "shared": the same in every micro-batch, so that the loss gets it once.
        dim: The dimension along which rows follow one another.
        order: For each row of the full batch, its place among the rows as they came.
        width: The full batch's width, if it is more than any piece's. The width is the size of
            the first dimension other than `dim`, and is the only other size that may vary.
        padding: What fills a row beyond its piece's own width.
        pads_left: Whether that goes before the piece's values.
        is_stand_in: Whether the padding differs from what the full batch would have there.
    """

    kind: Kind = "rows"
    dim: int = 0
    order: Tensor | None = None
    width: int = 0
    padding: Any = 0
    pads_left: bool = False
    is_stand_in: bool = False

    @property
    def is_shared(self) -> bool:
        return self.kind == "shared"

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """The full batch's output. Autograd can differentiate this."""
        if self.kind == "shared":
            return pieces[-1]
        if self.kind == "sum":
            return torch.stack(list(pieces)).sum(0, dtype=pieces[0].dtype)
        pieces = [piece.movedim(self.dim, 0) for piece in pieces] if self.dim else pieces
        shapes = {piece.shape[1:] for piece in pieces}
        width = max([self.width, *(shape[0] for shape in shapes if shape)])
        if len(shapes) == 1 and shapes.pop()[:1] in ((), (width,)):
            rows = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        else:
            rows = pieces[0].new_empty((sum(map(len, pieces)), width, *pieces[0].shape[2:]))
            rows[...], start = self.padding, 0
            for piece in pieces:
                self._own_part(rows[start : start + len(piece)], piece.shape[1]).copy_(piece)
                start += len(piece)
        if self.order is not None:
            rows = rows[self.order.to(rows.device, non_blocking=True)]
        return rows.movedim(0, self.dim).contiguous() if self.dim else rows

    def split(self, joined: Tensor, shapes: Sequence[torch.Size]) -> Sequence[Tensor]:
        """The part of the joined output, or of its gradient, that belongs to each piece."""
        if self.kind != "rows":
            return [joined] * len(shapes)
        if self.order is not None:
            places = self.order.argsort().to(joined.device, non_blocking=True)
            joined = joined.index_select(self.dim, places)
        parts = joined.split([shape[self.dim] for shape in shapes], self.dim)
        return [
            part if part.shape == shape else self._trimmed(part, shape)
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def padding_of(self, joined: Tensor, shapes: Sequence[torch.Size]) -> Tensor:
        """The entries of the joined output, or of its gradient, that belong to no piece."""
        joined, flat = joined.movedim(self.dim, 0), replace(self, dim=0, padding=True)
        sizes = [(shape[self.dim], shape[0 if self.dim else 1]) for shape in shapes]
        own = [torch.zeros(size, dtype=torch.bool) for size in sizes]
        return joined[replace(flat, width=joined.shape[1]).join(own).to(joined.device)]

    def _trimmed(self, part: Tensor, shape: torch.Size) -> Tensor:
        rows = self._own_part(part.movedim(self.dim, 0), shape[0 if self.dim else 1])
        return rows.movedim(0, self.dim)

    def _own_part(self, rows: Tensor, width: int) -> Tensor:
        return rows.narrow(1, rows.shape[1] - width if self.pads_left else 0, width)
