"""Takes batches from a loader so that they can be kept until their replay.

A loader that writes each batch over an earlier one is refused. Tensors are given other memory where
need be, and the loader's own objects stay as they are.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import StorageWeakRef

from gradcache import _tree
from gradcache._compat import as_plain_tensors, base, storage_key, version
from gradcache._errors import InexactError
from gradcache._inputs import subclasses
from gradcache._tensors import has_host_bytes, is_plain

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
        place = leaf.__array_interface__["data"][0], leaf.shape, leaf.strides
        return place, lambda: array() is None, hash(_thin(leaf).tobytes())
    return None


def _thin(values: Any) -> Any:
    flat = values.reshape(-1)
    return flat[:: len(flat) // _SAMPLE + 1]


def by_storage(batch: Any) -> list[list[Tensor]]:
    """The batch's data on the host, as a list of tensors for each storage."""
    found: dict[int, dict[int, Tensor]] = {}
    with as_plain_tensors():
        for leaf in _leaves(batch):
            if _is_data(leaf):
                found.setdefault(storage_key(leaf), {})[id(leaf)] = leaf
    return [list(tensors.values()) for tensors in found.values()]


def fill_their_storage(tensors: list[Tensor]) -> bool:
    """False for some rows of a data set, whose storage it would not pay to copy."""
    return tensors[0].untyped_storage().nbytes() <= 2 * sum(tensor.nbytes for tensor in tensors)


def in_storage(tensors: list[Tensor], storage: UntypedStorage) -> dict[int, Tensor]:
    """For each tensor's id, the same view of a copy of their storage."""
    moved = {}
    for tensor in tensors:
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        moved[id(tensor)] = _like(tensor, view.data)  # `set_` has counted as a write.
    return moved


def replaced(batch: Any, tensors: Mapping[int, Tensor]) -> Any:
    """The batch in new containers, with these tensors in place of those that have their ids."""
    if not tensors:
        return batch
    leaves = _leaves(batch)
    copies = {**{id(leaf): leaf for leaf in leaves}, **tensors}
    copies |= {id(tensor): tensor for tensor in tensors.values()}
    try:
        for tensor in tensors.values():  # Metadata may hold tensors too.
            vars(tensor).update(copy.deepcopy(vars(tensor), copies))
        result = copy.deepcopy(batch, copies)
        for item in _tree.flatten(result).items:
            for attributes, name in _tables(item):  # A graph's copy shares some with the original.
                attributes[name] = copy.deepcopy(attributes[name], copies)
        return result
    except Exception:  # A container of the user's may refuse to be copied, and then it stays.
        return batch


def unshared(loader: Iterable[Any]) -> Iterator[Any]:
    """The loader's batches in private memory.

    A worker sends each storage in shared memory, which keeps a file descriptor open while it lives.
    """
    return map(_unshare, loader)


def _unshare(batch: Any) -> Any:
    moved: dict[int, Tensor] = {}
    found = by_storage(batch)  # This keeps the tensors alive, so that their ids stay theirs.
    for tensors in found:
        if not (storage := tensors[0].untyped_storage()).is_shared():
            continue
        if fill_their_storage(tensors):
            private = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
            moved |= in_storage(tensors, private.untyped_storage().copy_(storage))
        elif len(tensors) == 1 and base(tensor := tensors[0]) is tensor:  # A worker's crop.
            moved[id(tensor)] = _like(tensor, subclasses.plain(tensor).clone())
    return replaced(batch, moved)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    if type(tensor) is not Tensor:
        return subclasses.label_of(tensor)(values)
    vars(values).update(vars(tensor))
    return values


def _is_data(leaf: Any) -> bool:
    if not ((type(leaf) is Tensor or subclasses.is_labelled(leaf)) and has_host_bytes(leaf)):
        return False
    is_special = leaf.requires_grad or leaf.is_quantized or leaf.is_conj() or leaf.is_neg()
    return not is_special and leaf.numel() > 0


def _leaves(batch: Any) -> list[Any]:
    """Its items, with those in a tensor's metadata and in an object that has `to`, as graphs do."""
    leaves: list[Any] = []
    for item in _tree.flatten(batch).items:
        if isinstance(item, Tensor):
            leaves += [item, *_tree.flatten(vars(item)).items] if vars(item) else [item]
        elif _is_opaque(item):
            inside = tuple(item) if isinstance(item, tuple) else vars(item)
            tables = [attributes[name] for attributes, name in _tables(item)]
            leaves += _tree.flatten((inside, tables)).items
        else:
            leaves.append(item)
    return leaves


def _is_opaque(item: Any) -> bool:
    can_move = hasattr(item, "to") and not isinstance(item, (Tensor, nn.Module, type))
    return can_move and (isinstance(item, tuple) or hasattr(item, "__dict__"))


def _tables(item: Any) -> list[tuple[dict[str, Any], str]]:
    """The dictionaries that an object's mappings have as attributes, such as a graph's slices."""
    held = getattr(item, "__dict__", {}).values() if _is_opaque(item) else ()
    stores = (vars(x) for x in held if isinstance(x, Mapping) and hasattr(x, "__dict__"))
    return [(each, name) for each in stores for name in each if isinstance(each[name], dict)]
