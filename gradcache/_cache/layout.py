"""How one output of all micro-batches goes together, and how its gradient comes apart again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The relation between an output's pieces, one for each micro-batch, and the full batch's.

    Args:
        kind: The pieces are "rows" of the full output, or their "sum" is the full output, or the
            output is "shared": the same in every micro-batch, so that the loss gets it once.
        dim: The dimension along which rows follow one another. The first other dimension is the
            width, which is the only other size that may vary.
        views: The ratio of the rows of the views that each piece stacks.
        is_flat: Whether dimension 0 is rows and width flattened into one.
        pads_left: Whether a narrow piece's padding goes before its values.
        padding: What fills that space, or None if it is not known.
        is_placeholder: Whether the padding differs from what the full batch would have there.
        per_sample: The rows for each sample, if all samples were seen to have equally many.
        counts: For one step, the samples in each piece.
        order: For one step, each sample's place among the samples as they came.
        width: For one step, the full batch's width, if it is more than any piece's.
    """

    kind: Literal["rows", "shared", "sum"] = "rows"
    dim: int = 0
    views: tuple[int, ...] = (1,)
    is_flat: bool = False
    pads_left: bool = False
    padding: Any = field(default=None, compare=False)
    is_placeholder: bool = field(default=False, compare=False)
    per_sample: Fraction | None = field(default=None, compare=False)
    counts: Sequence[int] = field(default=(), compare=False)
    order: Tensor | None = field(default=None, compare=False)
    width: int = field(default=0, compare=False)

    @property
    def is_shared(self) -> bool:
        return self.kind == "shared"

    def misfit(self, shapes: Sequence[torch.Size]) -> int | None:
        """The first piece whose shape rules this layout out."""
        first = shapes[0]
        if self.kind == "rows" and self.dim >= len(first):
            return 0
        free = {self.dim, self.dim if self.is_flat else int(not self.dim)}
        is_uniform = not self.is_flat and shapes.count(first) == len(shapes)
        for index, shape in enumerate(shapes[:1] if is_uniform else shapes):
            if shape != first and (
                self.kind != "rows"
                or len(shape) != len(first)
                or any(shape[dim] != first[dim] for dim in set(range(len(first))) - free)
            ):
                return index
            if self.kind == "rows" and shape[self.dim] % self._divisor(index):
                return index
        return None

    def _divisor(self, index: int) -> int:
        return self.counts[index] if self.is_flat else sum(self.views)

    def sizes(self, shapes: Sequence[torch.Size]) -> list[tuple[int, int]]:
        """The rows and the width of each piece."""
        if self.is_flat:
            return [(n, shape[0] // n) for n, shape in zip(self.counts, shapes, strict=True)]
        return [(x[self.dim], x[int(not self.dim)] if len(x) > 1 else 0) for x in shapes]

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """The full batch's output."""
        if self.kind == "shared":
            return pieces[-1]
        if self.kind == "sum":
            return torch.stack(list(pieces)).sum(0, dtype=pieces[0].dtype)
        sizes = self.sizes([piece.shape for piece in pieces])
        pieces = [self._as_rows(x, count) for x, (count, _) in zip(pieces, sizes, strict=True)]
        width = max([self.width, *(width for _, width in sizes)])
        if pieces[0].dim() == 1 or all(own == width for _, own in sizes):
            rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        else:
            rows = pieces[0].new_empty((sum(map(len, pieces)), width, *pieces[0].shape[2:]))
            rows[...] = 0 if self.padding is None else self.padding
            for part, piece in zip(rows.split(list(map(len, pieces))), pieces, strict=True):
                self._own_part(part, piece.shape[1]).copy_(piece)
        if (order := self._row_order([count for count, _ in sizes])) is not None:
            rows = rows[order.to(rows.device, non_blocking=True)]
        return self._from_rows(rows).contiguous()

    def split(self, joined: Tensor, shapes: Sequence[torch.Size]) -> Sequence[Tensor]:
        """The part of the joined output, or of its gradient, that belongs to each piece."""
        if self.kind != "rows":
            return [joined] * len(shapes)
        sizes = self.sizes(shapes)
        counts = [count for count, _ in sizes]
        rows = self._as_rows(joined, sum(counts))
        if (order := self._row_order(counts)) is not None:
            rows = rows[order.argsort().to(rows.device, non_blocking=True)]
        if not (self.dim or self.is_flat) and {x[1:] for x in set(shapes)} == {rows.shape[1:]}:
            return rows.split(counts)
        parts = zip(rows.split(counts), sizes, strict=True)
        return [self._from_rows(self._own_part(part, width)) for part, (_, width) in parts]

    def padding_of(self, joined: Tensor, shapes: Sequence[torch.Size]) -> Tensor:
        """The entries of the joined output, or of its gradient, that belong to no piece."""
        sizes = self.sizes(shapes)
        rows = self._as_rows(joined, sum(count for count, _ in sizes))
        marks = replace(self, dim=0, is_flat=False, padding=True, width=rows.shape[1])
        own = [torch.zeros(size, dtype=torch.bool, device="cpu") for size in sizes]
        return rows[marks.join(own).to(rows.device)]

    def _row_order(self, sizes: list[int]) -> Tensor | None:
        """The full batch has the first view of every sample, then the second, and so on."""
        views = self.views
        if len(views) == 1 and self.order is None:
            return None
        blocks = [size * view // sum(views) for size in sizes for view in views]
        parts = torch.arange(sum(sizes), device="cpu").split(blocks)
        each = [torch.cat(parts[view :: len(views)]) for view in range(len(views))]
        if self.order is not None:
            each = [rows.view(len(self.order), -1)[self.order].flatten() for rows in each]
        return torch.cat(each)

    def _as_rows(self, tensor: Tensor, count: int) -> Tensor:
        if self.is_flat:
            return tensor.unflatten(0, (count, len(tensor) // count))
        return tensor.movedim(self.dim, 0) if self.dim else tensor

    def _from_rows(self, rows: Tensor) -> Tensor:
        if self.is_flat:
            return rows.flatten(0, 1)
        return rows.movedim(0, self.dim) if self.dim else rows

    def _own_part(self, rows: Tensor, width: int) -> Tensor:
        if rows.dim() < 2 or rows.shape[1] == width:
            return rows
        return rows.narrow(1, rows.shape[1] - width if self.pads_left else 0, width)

    def padded_with(self, values: Tensor) -> "Layout":
        """The layout for an output that was seen to have these values at padded positions."""
        first = values.flatten()[0]
        # A fraction comes from the weights, even where it is the same at every padded position.
        is_marker = not first.is_complex() and float(first) == float(first.float().round())
        if (is_marker or abs(first) > 2**24) and (values == first).all():
            return replace(self, padding=first.item(), is_placeholder=False)
        return replace(self, padding=0, is_placeholder=True)


def padded_like_its_rows(pieces: list[Tensor], masks: Sequence[list[Tensor]]) -> Layout | None:
    """The layout that pads `pieces` as their own short rows were padded.

    Each of `masks` is another tensor of the same micro-batches. None, if none shows a short row.
    """
    shapes = [piece.shape[:2] for piece in pieces]
    masks = [mask for mask in masks if [piece.shape for piece in mask] == shapes]
    if any(all(piece.all() for piece in mask) for mask in masks):  # The others are labels, then.
        return None
    for mask in masks:
        marks = Layout(padding=-1).join([piece.to(torch.int8) for piece in mask])
        if not marks.numel():
            continue
        changes = ((marks[:, 1:] != marks[:, :-1]) & (marks[:, 1:] >= 0)).sum(1)
        full_rows = marks[changes == 0, 0].unique().tolist()  # A row of one value has no padding.
        starts = marks[changes == 1, 0].unique().tolist()
        if changes.max() == 1 and len(full_rows) <= 1 and len(starts) == 1:
            real = full_rows[0] if full_rows else 1
            values = Layout().join(pieces)[marks == 1 - real]
            return Layout(pads_left=starts[0] != real).padded_with(values)
    return None


def is_binary(pieces: Sequence[Tensor]) -> bool:
    return all(x.dim() == 2 and bool(((x == 0) | (x == 1)).all()) for x in pieces)
