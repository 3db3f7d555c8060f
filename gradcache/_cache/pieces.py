"""One output of every micro-batch, end to end in a single tensor."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradcache._batches import per_sample


class Pieces:
    """A list of tensors of one dtype, which copies what it is given.

    The copy lets go of an output's base, and of memory that the next call overwrites. One block
    also keeps the process small: a little tensor left among each micro-batch's large ones would
    stop the host's allocator from reusing their space.
    """

    def __init__(self, like: Tensor, expected: int) -> None:
        self.shapes: list[torch.Size] = []
        self._ends = [0]
        self._block = like.new_empty(like.numel() * max(expected, 1))

    @property
    def dtype(self) -> torch.dtype:
        return self._block.dtype

    def append(self, tensor: Tensor) -> None:
        used, end = self._ends[-1], self._ends[-1] + tensor.numel()
        if end > len(self._block):
            old, self._block = self._block, self._block.new_empty(max(end, used * 3 // 2))
            self._block[:used] = old[:used]
        self.shapes.append(tensor.shape)
        self._ends.append(end)
        self[len(self.shapes) - 1].copy_(tensor.detach())

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Tensor:
        shape = self.shapes[index]
        return self._block.as_strided(shape, _strides(shape), self._ends[index])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def flat(self) -> Tensor:
        return self._block[: self._ends[-1]]

    def concatenate(self) -> Tensor:
        """All rows, in a tensor that its user may write to."""
        if len({shape[1:] for shape in self.shapes}) > 1:
            return per_sample.concatenate(list(self))
        rows = self.flat().view(sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])
        # Copy on write, so that a loss which only reads the latents costs no second copy.
        # Not on CUDA, where that copy would not wait for the stream that fills the block.
        return torch._lazy_clone(rows) if rows.is_cpu else rows.clone()


@functools.lru_cache(maxsize=256)
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
