"""The three matrix products of a tile, by the fastest library at hand."""

import functools

import torch
from torch import Tensor

from gradcache.losses._fused.block import Block


class Products:
    """The products for one block's tiles. Each tile may overwrite the one before."""

    def __init__(self, block: Block) -> None:
        like = block.a
        shape = min(block.side, len(like)), min(block.side, len(block.candidates))
        self._onednn = (
            like.is_cpu
            and like.dtype == torch.float32
            and min(*shape, 8 * like.shape[1]) >= 256
            and torch.backends.mkldnn.enabled
            and _has_onednn()
        )
        self._like, self._size = like, shape[0] * shape[1]
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, rows: int, columns: int) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self._like.new_empty(self._size)
        return self._buffers[name][: rows * columns].view(rows, columns)

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b.T`"""
        if self._onednn:
            return _linear(a, b)
        return torch.mm(a, b.T, out=self.buffer("tile", len(a), len(b)))

    def add_rows(self, total: Tensor, tile: Tensor, b: Tensor) -> None:
        """`total += tile @ b`"""
        if self._onednn:
            total.add_(_linear(tile, b.T))
        else:
            total.addmm_(tile, b)

    def add_columns(self, total: Tensor, tile: Tensor, a: Tensor) -> None:
        """`total += tile.T @ a`"""
        if self._onednn:
            total.add_(_linear(a.T, tile.T).T)
        else:
            total.addmm_(tile.T, a)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


@functools.cache
def _has_onednn() -> bool:
    """`torch.mm` calls MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it.

    The operator is the one that `torch.compile` emits. It is private, so it is tried first.
    """
    if (
        not torch.backends.mkldnn.is_available()
        or torch.backends.cpu.get_cpu_capability() != "AVX512"
    ):
        return False
    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return torch.equal(_linear(x, x), x @ x.T) and torch.equal(_linear(x.T, x.T), x.T @ x)
    except (AttributeError, RuntimeError):
        return False
