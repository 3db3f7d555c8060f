"""Refuses a loader that writes each micro-batch over an earlier one, which the replay needs."""

import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gradcache import _tree
from gradcache._errors import InexactError
from gradcache._inputs import subclasses
from gradcache._torch.tensors import is_plain, version

_RECENT = 16  # Places that are looked at again for each micro-batch.
_SAMPLE = 256  # The most elements that are compared, of memory that keeps no count of writes.


def without_refills(loader: Iterable[Any]) -> Iterator[Any]:
    seen: dict[Any, tuple[Any, Any]] = {}  # For each place: whether it is freed, and its mark.
    index = 0
    for batch in loader:  # `enumerate` would keep it alive.
        # Even a weak reference holds a small block, and those keep the heap from shrinking.
        for place in [place for place in islice(reversed(seen), _RECENT) if seen[place][0]()]:
            del seen[place]
        for place, is_freed, mark in filter(None, map(_describe, _tree.flatten(batch)[0])):
            if place in seen and not seen[place][0]() and seen[place][1] != mark:
                raise InexactError(
                    f"The loader reuses one tensor or array: micro-batch {index} has overwritten "
                    "an earlier one. Yield a new one each time, or a copy."
                )
            if place not in seen or seen[place][0]():
                seen[place] = is_freed, mark
        index += 1  # noqa: SIM113
        held = [batch]  # So that this frame does not keep it alive.
        del batch
        yield held.pop()


def _describe(leaf: Any) -> tuple[Any, Any, Any] | None:
    """Where its memory is, a test of whether that is free again, and what a write would change."""
    if is_plain(leaf := subclasses.plain(leaf)):
        if not leaf.numel():
            return None
        storage = leaf.untyped_storage()
        if leaf.is_cpu and not storage.resizable():  # It may be NumPy's.
            sample = _thin(leaf.detach()).clone(memory_format=torch.contiguous_format)
            mark: Any = hash(bytes(sample.view(torch.uint8).tolist()))
        else:
            mark = version(leaf)
        place: Any = leaf.device, storage.data_ptr() + leaf.storage_offset() * leaf.element_size()
        return (place, leaf.shape, leaf.stride()), StorageWeakRef(storage).expired, mark
    if type(leaf).__name__ == "ndarray":
        array = weakref.ref(leaf)
        place = leaf.ctypes.data, leaf.shape, leaf.strides
        return place, lambda: array() is None, hash(_thin(leaf).tobytes())
    return None


def _thin(values: Any) -> Any:
    flat = values.reshape(-1)
    return flat[:: len(flat) // _SAMPLE + 1]
