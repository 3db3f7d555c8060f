"""Tensors of one shape that wait in the stash side by side, so that any run of them is a slice."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradcache._memory import bus
from gradcache._memory.file import Piece, Record
from gradcache._memory.stash import Stash, Stored
from gradcache._torch.tensors import is_sole_owner


class Block:
    """Room for `count` tensors of one shape, on the device or as near as fits.

    It is indexed like a tensor: a number stands for one of them, and a slice for a stack of them.
    `order` lists their dimensions from the outermost in memory to the innermost. The block begins
    with one `piece`, whose values are `first`.
    """

    def __init__(
        self, stash: Stash, count: int, order: Sequence[int], piece: Piece, first: Tensor
    ) -> None:
        self._stash, self._device = stash, first.device
        self._arriving: dict[int, Stored] = {}  # The download that will fill each tensor.
        like = first[0] if isinstance(piece, slice) else first
        strides, size = [0] * like.dim(), 1
        for dim in reversed(order):
            strides[dim], size = size, size * max(like.shape[dim], 1)
        shape = count, *like.shape
        form = torch.empty_strided(shape, (size, *strides), dtype=like.dtype, device="meta")
        is_whole = first.shape == shape and first.stride() == form.stride()
        if is_whole and first.untyped_storage().nbytes() == form.nbytes:  # It needs no copy.
            self._home = stash.put(first, may_stay=True)
        else:
            self._home = stash.reserve(form, first.device)
            self.write(piece, first)

    def write(self, piece: Piece, tensor: Tensor) -> None:
        place = self._home.place
        is_there = isinstance(place, Tensor) and place.device == tensor.device
        if is_there or not bus.has_pinned_copies(tensor.device):
            _write(self._stash, place, piece, tensor)
        else:
            landing = partial(_write, self._stash, place, piece)
            self._arriving |= dict.fromkeys(numbers(piece), self._stash.download(tensor, landing))

    def add(self, piece: Piece, tensor: Tensor) -> None:
        place = self._home.place
        if isinstance(place, Tensor) and place.device == self._device:
            if not is_sole_owner(place):  # It was taken without a copy, and has another use.
                place.data = place.clone()
            place[piece].add_(tensor)
        else:
            self.write(piece, self.read(piece).add_(tensor))

    def read(self, piece: Piece) -> Tensor:
        """On the device that it came from. It may be the block's own memory."""
        for number in self._arriving.keys() & numbers(piece):  # Waiting for all would stall.
            self._arriving.pop(number).land()
        place = self._home.place
        if isinstance(place, Tensor):
            # With a version counter of its own, so that a write to another piece spoils no graph.
            tensor = place[piece].data
        else:
            with self._stash.reporting_failures():
                tensor = place.read(piece)
        return self._stash.uploads.to(self._device, tensor)


def numbers(piece: Piece) -> range:
    return range(piece.start, piece.stop) if isinstance(piece, slice) else range(piece, piece + 1)


def _write(stash: Stash, place: Tensor | Record, piece: Piece, tensor: Tensor) -> None:
    if isinstance(place, Tensor):
        place[piece].copy_(tensor)
    else:
        with stash.reporting_failures():
            place.write(piece, tensor)
