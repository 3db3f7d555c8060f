"""A tensor's values at one moment. All that are held of a large tensor share one copy of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gradcache._torch.tensors import is_plain

_LARGE = 2**16  # Bytes. A smaller tensor is copied again, which does not wait for its device.
_PARTS = 32  # A comparison takes a tensor in this many parts, so that its temporaries are small.
_LEAST_PART = 2**16  # Elements.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Patch = tuple[Tensor | slice, Tensor]  # Some places in a part, and the bits that belong there.


@dataclass(eq=False)
class _Copy:
    """A full copy, to which nothing writes. It holds the tensor, so that no other gets its id."""

    tensor: Tensor
    values: Tensor


_copies: WeakValueDictionary[int, _Copy] = WeakValueDictionary()  # Those in use, by tensor.


class Contents:
    """What a tensor holds now: a full copy, or an earlier one and the elements that differ."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, now = tensor, tensor.detach()
        self._patches: dict[int, Patch] = {}  # By part.
        earlier = _copies.get(id(tensor)) if _is_large(now) else None
        if earlier is not None and _are_alike(now, earlier.values):
            self._copy = earlier
            for index, (part, before) in enumerate(_pairs(now, earlier.values)):
                if not torch.equal(part, before):
                    self._patches[index] = _patch(part, before)
        else:
            self._copy = _Copy(tensor, now.clone())
            if _is_large(now):
                _copies[id(tensor)] = self._copy

    def has_changed(self) -> bool:
        """This waits for the device."""
        now, values = self.tensor.detach(), self._copy.values
        if not _are_alike(now, values):
            return not torch.equal(_comparable(now), _comparable(self._whole()))
        for index, (part, before) in enumerate(_pairs(now, values)):
            if index in self._patches:
                places, bits = self._patches[index]
                before = before.clone()
                before[places] = bits
            if not torch.equal(part, before):
                return True
        return False

    def restore(self) -> None:
        """It writes through `.data`, so that graphs which saved the tensor stay valid."""
        tensor, values = self.tensor, self._copy.values
        if self._patches and _are_alike(tensor.data, values):
            self._apply_patches(tensor.data.copy_(values))
        elif tensor.shape == values.shape and tensor.layout == torch.strided:
            tensor.data.copy_(self._whole())
        else:
            tensor.data = self._whole().clone()

    def _whole(self) -> Tensor:
        values = self._copy.values
        return self._apply_patches(values.clone()) if self._patches else values

    def _apply_patches(self, values: Tensor) -> Tensor:
        parts = _parts(values)
        for index, (places, bits) in self._patches.items():
            parts[index][places] = bits
        return values


def _patch(part: Tensor, before: Tensor) -> Patch:
    differs = part != before
    if int(differs.count_nonzero()) * (8 + part.itemsize) > part.nbytes:  # A place takes 8 bytes.
        return slice(None), part.clone()
    places = differs.nonzero()[:, 0]
    return places, part[places]


def _is_large(values: Tensor) -> bool:
    is_bits = is_plain(values) and not (values.is_meta or values.is_conj() or values.is_neg())
    return is_bits and values.nbytes >= _LARGE


def _are_alike(now: Tensor, copy: Tensor) -> bool:
    """Whether both are large and laid out alike. A copy has no gaps, so then neither has."""
    if not (_is_large(now) and _is_large(copy)):
        return False
    forms = [(x.shape, x.stride(), x.dtype, x.device) for x in (now, copy)]
    return forms[0] == forms[1]


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    """Views of its memory as integers, among which a NaN equals itself."""
    flat = values.as_strided((values.numel(),), (1,))
    bits = flat.view(_INTEGERS.get(values.itemsize, torch.int64))
    return bits.split(max(_LEAST_PART, len(bits) // _PARTS + 1))


def _pairs(left: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(_parts(left), _parts(right), strict=True)


def _comparable(values: Tensor) -> Tensor:
    return values.to_dense().nan_to_num()
