"""Tensors of one shape that wait in the store side by side, so that any run of them is a slice."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradcache._compat import is_sole_owner
from gradcache._memory import bus
from gradcache._memory.files import about_to_use
from gradcache._memory.store import OffloadStore, Stored

Chunk = int | slice  # One of a block's tensors by its number, or several.


class Block:
    """Room for `count` tensors of one shape, on the device or as near as fits.

    It is indexed like a tensor: a number stands for one of them, and a slice for a stack of them.
    `order` lists their dimensions from the outermost in memory to the innermost. The block begins
    with one `chunk`, whose values are `first`.
    """

    def __init__(
        self, store: OffloadStore, count: int, order: Sequence[int], chunk: Chunk, first: Tensor
    ) -> None:
        self._store, self._device = store, first.device
        self._arriving: dict[int, Stored] = {}  # The download that will fill each tensor.
        self._is_borrowed = False  # Whether its memory is `first`, which may have another use.
        self._slice: tuple[int, int, int] | None = None  # For the result of `narrow`.
        like = first[0] if isinstance(chunk, slice) else first
        strides, size = [0] * like.dim(), 1
        for dim in reversed(order):
            strides[dim], size = size, size * max(like.shape[dim], 1)
        shape = count, *like.shape
        form = torch.empty_strided(shape, (size, *strides), dtype=like.dtype, device="meta")
        is_whole = first.shape == shape and first.stride() == form.stride()
        is_whole &= first.untyped_storage().nbytes() == form.nbytes
        if is_whole and (store.is_automatic or count == 1):  # In memory, it needs no copy.
            self._home = store.put(first, may_stay=True)
            self._is_borrowed = self._home._content is first
        else:
            self._home = store.reserve(form, first.device)
            self.write(chunk, first)

    def write(self, chunk: Chunk, tensor: Tensor) -> None:
        place = self._home.place
        if place.device == tensor.device or not bus.has_pinned_copies(tensor.device):
            _write(place, chunk, tensor)
        else:
            landing = partial(_write, place, chunk)
            self._arriving |= dict.fromkeys(numbers(chunk), self._store.download(tensor, landing))

    def add(self, chunk: Chunk, tensor: Tensor) -> None:
        place = self._home.place
        if place.device == self._device:
            if self._is_borrowed and not is_sole_owner(place):
                place.data = place.clone()
            about_to_use(tensor.nbytes)
            place[chunk].add_(tensor)
        else:
            self.write(chunk, self.read(chunk).add_(tensor))

    def read(self, chunk: Chunk) -> Tensor:
        """On the device that it came from. It may be the block's own memory."""
        for number in self._arriving.keys() & numbers(chunk):  # Waiting for all would stall.
            self._arriving.pop(number).land()
        # With a version counter of its own, so that a write to another chunk spoils no graph.
        tensor = self._home.place[chunk].data
        about_to_use(tensor.nbytes)
        if self._slice is None:
            return self._store.uploads.to(self._device, tensor)
        part = self._store.uploads.to(self._device, tensor.narrow(*self._slice))
        return part.clone() if tensor.device == self._device else part  # Without gaps.

    def narrow(self, dim: int, start: int, length: int) -> "Block":
        """A block for reading a slice of each tensor, which takes no room of its own."""
        block = copy.copy(self)
        block._slice = dim - self._home.place.dim() + 1, start, length
        return block


def numbers(chunk: Chunk) -> range:
    return range(chunk.start, chunk.stop) if isinstance(chunk, slice) else range(chunk, chunk + 1)


def _write(place: Tensor, chunk: Chunk, tensor: Tensor) -> None:
    about_to_use(tensor.nbytes)
    place[chunk].copy_(tensor)
