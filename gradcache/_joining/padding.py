"""Finds out how a loader pads its micro-batches, from a mask among the outputs."""

from dataclasses import replace

import torch
from torch import Tensor

from gradcache._cache.column import Column
from gradcache._cache.layout import Layout


def padded_like_its_rows(column: Column, columns: list[Column]) -> tuple[Layout, bool] | None:
    """The layout that pads a column as the loader padded its short rows, and whether any were.

    None if no mask among the `columns` varies in length with it.
    """
    shapes = [shape[:2] for shape in column.shapes]
    masks = [
        c for c in columns if c.last_trainable is None and c.shapes == shapes and _is_binary(c)
    ]
    if not masks:
        return None
    for mask in masks:
        if (found := _padded_positions(mask)) is not None:
            is_padding, pads_left = found
            values = Layout().join(column.pieces())[is_padding].flatten()
            is_uniform = bool((values == values[0]).all())
            layout = Layout(padding=values[0].item() if is_uniform else 0, pads_left=pads_left)
            return replace(layout, is_stand_in=not is_uniform), True
    # No row is padded. A mask that is false throughout marks padding with true.
    marks_padding = column.dtype == torch.bool and column in masks and not column.values().any()
    return Layout(padding=marks_padding), column in masks


def _is_binary(column: Column) -> bool:
    values = column.values()
    return bool(((values == 0) | (values == 1)).all())


def _padded_positions(mask: Column) -> tuple[Tensor, bool] | None:
    """Where the loader has padded, and whether on the left. None if this shows no such pattern."""
    marks = Layout(padding=-1).join([piece.to(torch.int8) for piece in mask.pieces()])
    changes = ((marks[:, 1:] != marks[:, :-1]) & (marks[:, 1:] >= 0)).sum(1)
    full_rows = marks[changes == 0, 0].unique().tolist()  # A row of one value holds no padding.
    starts = marks[changes == 1, 0].unique().tolist()
    if changes.max() != 1 or len(full_rows) > 1 or len(starts) > 1:
        return None
    real = full_rows[0] if full_rows else 1
    return marks == 1 - real, starts[0] != real
