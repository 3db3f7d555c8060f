"""Log-sum-exps of a block's rows and columns, and their gradient, in plain torch.

The quick route takes one exponential for each logit and shares it between its row and its column,
which needs one shift for the whole block. Where that would overflow or underflow, the careful route
shifts each row and column by its own maximum.
"""

import math

import torch
from torch import Tensor

from gradcache.losses._fused.block import Block, Sides
from gradcache.losses._fused.products import Products

LOG2_E = math.log2(math.e)  # `exp2` is up to four times as fast as `exp`.
# Shifted sums within e**±62 leave float32 room for terms that matter and for their reciprocals.
_RANGE = 62
_HEADROOM = 50


def logsumexps(block: Block) -> Sides:
    """For each row, and each column if they count. One with no pair left has -inf."""
    shift = _shift(block)
    if shift is not None:
        rows, columns = (None if s is None else s.log() + shift for s in _sums(block, shift))
        assert rows is not None
        if _in_range((rows, columns), shift):
            return rows, columns
    return _careful_logsumexps(block)


def weighted_sums(block: Block, lse: Sides, weights: Sides) -> Sides:
    """`G @ b` and `G.T @ a`, where G is the gradient of `(weights * lse).sum()` in the logits.

    If `b` is None, their sum and None.
    """
    shift = None if torch.is_grad_enabled() else _shift(block)
    if shift is None or not _in_range(lse, shift):
        return _careful_weighted_sums(block, lse, weights)

    a, b = block.a, block.candidates
    # G[i, j] = exp(logit - shift) * (u[i] + v[j]). `size` keeps u and v within range.
    size = torch.cat([w for w in weights if w is not None]).abs().max().clamp(min=1e-30)
    u = weights[0] / size * (shift - lse[0]).exp()
    v = u if block.b is None else None
    if weights[1] is not None and lse[1] is not None:
        v = weights[1] / size * (shift - lse[1]).exp()
    for_a = torch.zeros_like(a, memory_format=torch.contiguous_format)
    for_b = for_a if block.b is None else torch.zeros_like(b, memory_format=torch.contiguous_format)
    products = Products(block)
    for rows, tiles in block.stripes():
        scaled = a[rows] * (block.scale * LOG2_E)
        for columns in tiles:
            tile = _exponentials(block, products, scaled, rows, columns, shift)
            if v is None:
                tile.mul_(u[rows, None])
            else:
                factors = products.buffer("factors", *tile.shape)
                tile.mul_(torch.add(u[rows, None], v[columns], out=factors))
            products.add_rows(for_a[rows], tile, b[columns])
            if block.b is not None or rows != columns:
                products.add_columns(for_b[columns], tile, a[rows])
            del tile
    return for_a.mul_(size), None if block.b is None else for_b.mul_(size)


def _shift(block: Block) -> float | None:
    """One shift under which no logit overflows, unless logits may lie too far apart for that."""
    lengths = [torch.linalg.vector_norm(x, dim=1).max() for x in (block.a, block.candidates)]
    bound = float(block.scale * lengths[0] * lengths[1])
    return max(0.0, bound - _HEADROOM) if bound < _HEADROOM + _RANGE else None


def _in_range(lse: Sides, shift: float) -> bool:
    values = torch.cat([side for side in lse if side is not None])
    return bool((values - shift).abs().max() < _RANGE)


def _exponentials(
    block: Block, products: Products, scaled: Tensor, rows: slice, columns: slice, shift: float
) -> Tensor:
    tile = products.tile(scaled, block.candidates[columns])
    if shift:
        tile.sub_(shift * LOG2_E)
    return block.leave_out(tile.exp2_(), rows, columns, 0)


def _sums(block: Block, shift: float) -> Sides:
    row_sums = block.a.new_zeros(len(block.a))
    column_sums = block.a.new_zeros(len(block.candidates)) if block.columns else row_sums
    products = Products(block)
    for rows, tiles in block.stripes():
        scaled = block.a[rows] * (block.scale * LOG2_E)
        for columns in tiles:
            tile = _exponentials(block, products, scaled, rows, columns, shift)
            row_sums[rows].add_(tile.sum(1))
            if block.counts_columns(rows, columns):
                column_sums[columns].add_(tile.sum(0))
            del tile
    return row_sums, column_sums if block.columns else None


def _logits(block: Block, rows: slice, columns: slice) -> Tensor:
    tile = (block.a[rows] * block.scale) @ block.candidates[columns].T
    return block.leave_out(tile, rows, columns, -math.inf)


def _careful_logsumexps(block: Block) -> Sides:
    of_rows = block.a.new_full([len(block.a)], -math.inf)
    of_columns = block.a.new_full([len(block.candidates)], -math.inf) if block.columns else of_rows
    for rows, tiles in block.stripes():
        for columns in tiles:
            tile = _logits(block, rows, columns)
            of_rows[rows] = of_rows[rows].logaddexp(tile.logsumexp(1))
            if block.counts_columns(rows, columns):
                of_columns[columns] = of_columns[columns].logaddexp(tile.logsumexp(0))
    return of_rows, of_columns if block.columns else None


def _careful_weighted_sums(block: Block, lse: Sides, weights: Sides) -> Sides:
    """Itself differentiable, which second derivatives need."""
    a, b = block.a, block.candidates
    of_rows, of_columns = (None if x is None else x.masked_fill(x.isneginf(), 0) for x in lse)
    row_weights, column_weights = weights
    if block.b is None:
        of_columns, column_weights = of_rows, row_weights
    assert of_rows is not None
    for_a = torch.zeros_like(a)
    for_b = for_a if block.b is None else torch.zeros_like(b)
    for rows, tiles in block.stripes():
        for columns in tiles:
            logits = _logits(block, rows, columns)
            tile = (logits - of_rows[rows, None]).exp() * row_weights[rows, None]
            if of_columns is not None and column_weights is not None:
                tile = tile + (logits - of_columns[columns]).exp() * column_weights[columns]
            for_a[rows] += tile @ b[columns]
            if block.b is not None or rows != columns:
                for_b[columns] += tile.T @ a[rows]
    return for_a, None if block.b is None else for_b
