"""Finds the ways in which an output of two pieces could make up the output of both together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcache._cache.layout import Layout
from gradcache._joining.form import Form

_MOST_VIEWS = 64  # Of unequal sizes, for each sample. Views of one size may be any number.


def distance(found: Tensor, expected: Tensor) -> float:
    """The relative distance. Equal infinities and NaNs count as equal, and unequal ones as far."""
    if found.shape != expected.shape:
        return math.inf
    dtype = torch.promote_types(expected.dtype, torch.float32)
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(found, expected) else math.inf
    found, expected = found.to(dtype), expected.to(dtype)
    same = (found == expected) | (found.isnan() & expected.isnan())
    apart = float(torch.linalg.vector_norm((found - expected).masked_fill(same, 0)))
    size = max(float(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0))) for x in (found, expected))
    return 0.0 if apart == 0 else apart / size if size and apart == apart else math.inf


def layout_of(form: Form, size: int) -> Layout:
    return form.layout([size, size])


def distances(form: Form, size: int, whole: Tensor, pieces: Sequence[Tensor]) -> list[float]:
    """How far each piece is from its part of the whole, if the output has this form."""
    if form.kind == "sum":
        return [distance(pieces[0] + pieces[1], whole)] * 2
    parts = layout_of(form, size).split(whole, [piece.shape for piece in pieces])
    return [distance(piece, part) for piece, part in zip(pieces, parts, strict=True)]


def forms_by_shape(whole: Tensor, pieces: Sequence[Tensor], size: int) -> list[Form]:
    """The forms that the shapes allow, the most usual first. Each piece has `size` samples."""
    left, right = (piece.shape for piece in pieces)
    if not len(left) == len(right) == whole.dim():
        return []
    found = []
    if left == right == whole.shape and whole.numel():
        found += [Form("shared")] if whole.dtype == torch.bool else [Form("shared"), Form("sum")]
    for dim in range(whole.dim()):
        width = 0 if dim else 1
        others = (d for d in range(whole.dim()) if d not in (dim, width))
        if whole.shape[dim] != left[dim] + right[dim] or not all(
            left[d] == right[d] == whole.shape[d] for d in others
        ):
            continue
        widths = [shape[width] for shape in (whole.shape, left, right) if width < len(shape)]
        if widths and max(widths) > widths[0]:
            continue
        sides = (False, True) if len(set(widths)) > 1 else (False,)
        for blocks in _blocks(whole, pieces, dim, size, is_ragged=len(sides) > 1):
            found += [Form("rows", dim, blocks, pads_left=side) for side in sides]
    return found


def is_blank(pieces: Sequence[Tensor], is_trainable: bool) -> bool:
    """Whether rows show nothing of how they depend on the samples. Labels are often equal."""
    return not any(x.numel() for x in pieces) or (is_trainable and distance(*pieces) == 0)


def _blocks(
    whole: Tensor, pieces: Sequence[Tensor], dim: int, size: int, is_ragged: bool
) -> Iterator[tuple[int, ...]]:
    """The ways to stack views: none, views of one size, or the sizes that fit the values best."""
    rows = pieces[0].shape[dim]
    if rows != pieces[1].shape[dim] or rows % size or not rows:
        yield ()  # Samples have different numbers of rows, as graphs have of nodes.
        return
    each = rows // size
    yield from ((each // views,) * views for views in range(1, each + 1) if each % views == 0)
    if 2 < each <= _MOST_VIEWS and not is_ragged:
        blocks = _best_blocks(size, *(x.movedim(dim, 0) for x in (whole, *pieces)))
        if len(set(blocks)) > 1:
            yield blocks


def _best_blocks(size: int, whole: Tensor, left: Tensor, right: Tensor) -> tuple[int, ...]:
    """Each block of the whole holds the left piece's block, and then the right piece's."""
    blocks: list[int] = []
    while (start := sum(blocks) * size) < len(left):

        def misfit(block: int, start: int = start) -> float:
            stop = start + block * size
            return distance(
                torch.cat([left[start:stop], right[start:stop]]), whole[2 * start : 2 * stop]
            )

        blocks.append(min(range((len(left) - start) // size, 0, -1), key=misfit))
    return tuple(blocks)


def with_padding(form: Form, size: int, whole: Tensor, pieces: Sequence[Tensor]) -> Form:
    """The form, with what the whole holds beyond the pieces' widths."""
    if form.kind != "rows" or whole.numel() == sum(piece.numel() for piece in pieces):
        return form
    values = layout_of(form, size).padding_of(whole, [piece.shape for piece in pieces]).flatten()
    if (values == values[0]).all():
        return replace(form, padding=values[0].item())
    return replace(form, padding=0, is_stand_in=True)


def marks_padding(form: Form, whole: Tensor) -> bool:
    """Whether this output is a mask or labels that tell the loss where the padding is."""
    is_padded = form.padding is not None and not form.is_stand_in
    return is_padded and whole.dim() == 2 and bool((whole != form.padding).any())
