"""How one output of all micro-batches goes together, and how its gradient comes apart again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The relation between an output's pieces, one for each micro-batch, and the full batch's.

    Args:
        is_shared: The output is the same in every micro-batch, and the loss gets it once.
            Otherwise its pieces are rows, which follow one another.
        order: For each row of the full batch, its place among the rows as they came.
        width: The size of dimension 1, if it is larger in the full batch than in any piece.
        padding: What fills dimension 1 beyond a piece's own width.
    """

    is_shared: bool = False
    order: Tensor | None = None
    width: int = 0
    padding: Any = 0

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """The full batch's output. Autograd can differentiate this."""
        if self.is_shared:
            return pieces[-1]
        shapes = {piece.shape[1:] for piece in pieces}
        width = max([self.width, *(shape[0] for shape in shapes if shape)])
        if len(shapes) == 1 and shapes.pop()[:1] in ((), (width,)):
            rows = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        else:
            rows = pieces[0].new_empty((sum(map(len, pieces)), width, *pieces[0].shape[2:]))
            rows[...], start = self.padding, 0
            for piece in pieces:
                rows[start : start + len(piece), : piece.shape[1]] = piece
                start += len(piece)
        return rows if self.order is None else rows[self.order.to(rows.device, non_blocking=True)]

    def split(self, grad: Tensor, shapes: Sequence[torch.Size]) -> Sequence[Tensor]:
        """The part of the joined rows' gradient that belongs to each piece."""
        if self.order is not None:
            grad = grad[self.order.argsort().to(grad.device, non_blocking=True)]
        shares = grad.split([shape[0] for shape in shapes])
        pairs = zip(shares, shapes, strict=True)
        return [share if share.shape == shape else share[:, : shape[1]] for share, shape in pairs]
