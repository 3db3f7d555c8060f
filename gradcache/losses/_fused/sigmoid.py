"""The sum of softplus(logit + bias) over a block, and its gradient from the same tiles."""

import torch
from torch import Tensor

from gradcache.losses._fused.block import Block
from gradcache.losses._fused.products import Products

_ABSENT = -1e4  # A logit whose softplus and sigmoid are exactly 0.


def softplus_sum(block: Block, bias: Tensor, gradients: bool) -> tuple[Tensor, ...]:
    """The sum; and if `gradients`, `G @ b`, `G.T @ a` and `G.sum()` for G = sigmoid(logits).

    G needs nothing from other tiles, so nothing is recomputed: three matrix products in all.
    """
    a, b = block.a, block.candidates
    totals, slopes = [], []
    if gradients:
        for_a, for_b = a.new_zeros(a.shape), b.new_zeros(b.shape)
    products = Products(block)
    for rows, tiles in block.stripes():
        scaled = a[rows] * block.scale
        for columns in tiles:
            tile = products.tile(scaled, b[columns]).add_(bias)
            block.leave_out(tile, rows, columns, _ABSENT)
            totals.append(_softplus_sum(tile, products.buffer("scratch", *tile.shape)))
            if gradients:
                slopes.append(tile.sigmoid_().sum())
                products.add_rows(for_a[rows], tile, b[columns])
                products.add_columns(for_b[columns], tile, a[rows])
            del tile
    total = torch.stack(totals).sum()
    return (total, for_a, for_b, torch.stack(slopes).sum()) if gradients else (total,)


def _softplus_sum(tile: Tensor, scratch: Tensor) -> Tensor:
    """softplus(z) = max(z, 0) + log(1 + x), where x = exp(-|z|).

    On a CPU the logarithms would cost more than the matrix products. Two of them make one without
    loss of precision, since (1 + x)(1 + y) = 1 + (x + y + xy).
    """
    if not tile.is_cpu:
        return torch.nn.functional.softplus(tile, threshold=40).sum()
    total = torch.clamp(tile, min=0, out=scratch).sum()
    x = torch.abs(tile, out=scratch).mul_(-1.4426950408889634).exp2_().view(-1)
    for _ in range(6):  # Each x is at most 1, so the products stay below 2**64.
        if len(x) % 2:
            total += x[-1].log1p()
        x, y = x[: len(x) // 2], x[len(x) // 2 : len(x) // 2 * 2]
        x.addcmul_(x, y).add_(y)
    return total + x.log1p().sum()
