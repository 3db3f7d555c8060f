"""The two functions of `softmax` for float32 on a GPU, with no tile ever written to memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradcache.losses._fused.block import Block, Sides

MAX_ROWS = 2**30  # Row numbers have 32 bits. Offsets into a matrix have 64.
_TILE = 64
_DEPTH = 32
_PROGRAMS = 512  # Enough to fill a large GPU. With fewer row tiles, the columns are shared out.
_OPTIONS = {"num_warps": 4, "num_stages": 2}


def precision_for(device: torch.device) -> str:
    """TF32 if the user allows it. Otherwise three TF32 products make one of float32 accuracy."""
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


@dataclass(frozen=True)
class _Side:
    """The rows or the columns of a block. `lse` and `weights` are None unless they count."""

    vectors: Tensor
    ids: Tensor | None
    lse: Tensor | None
    weights: Tensor | None


@dataclass(frozen=True)
class Kernel:
    """The route through Triton. Its precision is fixed, so both passes see the same logits."""

    precision: str

    def logsumexps(self, block: Block) -> Sides:
        a, b = _sides(block, (None, None), (None, None))
        rows = self._logsumexps(block, a, b)
        return rows, self._logsumexps(block, b, a) if block.columns else None

    def weighted_sums(self, block: Block, lse: Sides, weights: Sides) -> Sides:
        a, b = _sides(block, lse, weights)
        for_a = self._weighted_sums(block, a, b)
        return for_a, None if block.b is None else self._weighted_sums(block, b, a)

    def _logsumexps(self, block: Block, x: _Side, y: _Side) -> Tensor:
        return self._launch("row_logsumexps", block, x, y, ()).logsumexp(0)

    def _weighted_sums(self, block: Block, x: _Side, y: _Side) -> Tensor:
        statistics = x.lse, x.weights, y.lse, y.weights
        parts = self._launch("row_weighted_sums", block, x, y, x.vectors.shape[1:], *statistics)
        return parts[0] if len(parts) == 1 else parts.sum(0)

    def _launch(
        self, name: str, block: Block, x: _Side, y: _Side, shape: tuple[int, ...], *extra: Any
    ) -> Tensor:
        """A result of `shape` for each span of columns and each row."""
        from gradcache.losses._fused import kernel_programs

        (n, width), m = x.vectors.shape, len(y.vectors)
        row_tiles = _ceil_div(n, _TILE)
        span = _TILE * _ceil_div(_ceil_div(m, _TILE), max(1, _PROGRAMS // row_tiles))
        out = x.vectors.new_zeros(_ceil_div(m, span), n, *shape)
        scale = x.vectors.new_ones(1) * block.scale  # On the device, wherever it was.
        tensors = out, x.vectors, y.vectors, scale, x.ids, y.ids, *extra
        sizes = block.period or None, n, m, span
        constants = {"WIDTH": width, "TILE": _TILE, "DEPTH": _DEPTH, "PRECISION": self.precision}
        with torch.cuda.device_of(out):  # Triton launches on the current device.
            program = getattr(kernel_programs, name)[row_tiles, len(out)]
            program(*tensors, *sizes, **constants, **_OPTIONS)
        return out


def _sides(block: Block, lse: tuple[Any, Any], weights: tuple[Any, Any]) -> tuple[_Side, _Side]:
    ids = (None, None) if block.ids is None else [x.long() for x in block.ids]

    def side(vectors: Tensor, index: int) -> _Side:
        counts = lse[index] is not None and weights[index] is not None
        others = ids[index], *((lse[index], weights[index]) if counts else (None, None))
        return _Side(_packed(vectors), *(None if x is None else _packed(x) for x in others))

    a = side(block.a, 0)
    return a, a if block.b is None else side(block.b, 1)


def _packed(x: Tensor) -> Tensor:
    """Contiguous and aligned. Triton would compile another, unchecked binary for an odd address."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _ceil_div(x: int, y: int) -> int:
    return -(-x // y)
