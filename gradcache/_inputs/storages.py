"""Gives a micro-batch's tensors other memory, and leaves the loader's own objects as they are."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from gradcache import _tree
from gradcache._inputs import subclasses
from gradcache._torch.tensors import as_plain_tensors, base, has_host_bytes, storage_key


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
