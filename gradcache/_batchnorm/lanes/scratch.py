"""The Python state that a forward writes, kept apart for each micro-batch.

A hook may leave a feature in an attribute before a BatchNorm call, for the forward to read after
it. Meanwhile the other lanes would overwrite it, so each gets its own values back for its turn.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_not
from types import CellType
from typing import Any, NamedTuple

from torch import Tensor

from gradcache import _tree
from gradcache._model.inventory import Inventory
from gradcache._torch.modules import (
    attributes_of,
    buffer_table,
    forward_hook_tables,
    is_recomputed_weight,
    parameter_table,
)
from gradcache._torch.settings import PROCESS_SETTINGS

_MISSING = object()
_DEPTH = 3  # Of containers inside containers.
_LONGEST = 1024  # Entries. A longer list or dictionary is data.


class _Place(NamedTuple):
    """Somewhere that holds a value, and the value that it held at first."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    original: Any


Values = dict[Hashable, Any]


class Scratch:
    """The places that have been written to since this was made.

    Those are the modules' attributes and hooks, and torch's settings. In other objects, which other
    threads may be using, only tensors, flags and containers count.
    """

    def __init__(self, inventory: Inventory) -> None:
        modules = inventory.modules
        self._modules = {id(vars(module)): module for module in modules}
        tables = [t for m in modules for t in (buffer_table(m), parameter_table(m)) if t]
        own = [*map(vars, modules), *(table for table in tables if isinstance(table, dict))]
        self._own = set(map(id, own))
        attributes = (value for module in modules for value in attributes_of(module))
        others = _containers([*inventory.containers, *inventory.namespaces, *attributes])
        self._mappings = [(x, dict(x)) for x in (*own, *others) if isinstance(x, dict)]
        self._lists = {id(x): _list(x) for x in others if isinstance(x, list)}
        self._variables: dict[Hashable, _Place] = {
            **{id(cell): _cell(cell) for cell in inventory.cells},
            **{(id(names), key): _item(names, key) for names, key in inventory.globals},
        }
        self._settings = {name: _place(*access) for name, access in PROCESS_SETTINGS.items()}
        hooks = (table for module in modules for table in forward_hook_tables(module))
        self._hooks = [(table, list(table.items())) for table in hooks]
        self._flags = [(weight, weight.requires_grad) for weight in inventory.weights]
        self._written: dict[Hashable, _Place] = {}

    def search(self) -> None:
        """Look everywhere for new writes. This takes far longer than `read` and `write`."""
        for key, place in self._changes():
            self._written.setdefault(key, place)

    def read(self) -> Values:
        return {key: place.get() for key, place in self._written.items()}

    def write(self, values: Values) -> None:
        """Places that are not among the `values` get their original ones."""
        for key, place in self._written.items():
            if (value := values.get(key, place.original)) is not place.get():
                place.set(value)

    def close(self) -> None:
        """Put all the original values back."""
        self.search()
        self.write({})

    def join(self, before: list[Values], after: list[Values]) -> Values:
        """The lists that lanes have changed, as if each had done so to its own part of them.

        `before` is what each micro-batch left, in order, and `after` what its lane made of that.
        """
        joined: Values = {}
        for key in self._lists.keys() & self._written.keys():
            original = self._written[key].original
            old, new = ([values.get(key, original) for values in side] for side in (before, after))
            if any(len(a) != len(b) for a, b in zip(old, new, strict=True)):
                starts = [0, *map(len, old)]
                joined[key] = [
                    x for own, start in zip(new, starts, strict=False) for x in own[start:]
                ]
        return joined

    def _changes(self) -> Iterator[tuple[Hashable, _Place]]:
        for mapping, before in self._mappings:
            values = [*mapping.values()]
            if len(values) != len(before) or any(map(is_not, values, before.values())):
                yield from self._changed_items(mapping, before)
        for identity, place in self._lists.items():
            known = set(map(id, place.original))
            if _has_tensor([item for item in place.get() if id(item) not in known]):
                yield identity, place
        for key, place in self._variables.items():
            if (value := place.get()) is not place.original and _matters(value):
                yield key, place
        yield from ((key, x) for key, x in self._settings.items() if x.get() != x.original)
        for table, entries in self._hooks:  # Whole, as each lane's hook has a key of its own.
            if len(table) != len(entries):
                yield id(table), _entries(table)._replace(original=entries)
        for weight, flag in self._flags:
            if weight.requires_grad != flag:
                get = partial(getattr, weight, "requires_grad")
                yield id(weight), _Place(get, weight.requires_grad_, flag)

    def _changed_items(
        self, mapping: dict[Any, Any], before: dict[Any, Any]
    ) -> Iterator[tuple[Hashable, _Place]]:
        module = self._modules.get(id(mapping))
        for key in {*mapping, *before}:
            value, original = mapping.get(key, _MISSING), before.get(key, _MISSING)
            if value is original or (module and is_recomputed_weight(module, key)):
                continue
            if id(mapping) in self._own or _matters(value):
                yield (id(mapping), key), _item(mapping, key)._replace(original=original)


def _containers(values: list[Any]) -> list[Any]:
    """The lists and dictionaries among these values, and those inside them."""
    found: dict[int, Any] = {}
    for _ in range(_DEPTH):
        new = {id(x): x for x in values if isinstance(x, (list, dict)) and len(x) <= _LONGEST}
        new = {key: value for key, value in new.items() if key not in found}
        found |= new
        values = [item for x in new.values() for item in (x.values() if isinstance(x, dict) else x)]
    return list(found.values())


def _matters(value: Any) -> bool:
    return isinstance(value, (bool, list, dict)) or _has_tensor(value)


def _has_tensor(value: Any) -> bool:
    return any(isinstance(item, Tensor) for item in _tree.flatten(value).items)


def _place(get: Callable[[], Any], set_: Callable[[Any], object]) -> _Place:
    return _Place(get, set_, get())


def _item(mapping: dict[Any, Any], key: Any) -> _Place:
    def set_(value: Any) -> None:
        mapping.pop(key, None) if value is _MISSING else mapping.update({key: value})

    return _place(partial(mapping.get, key, _MISSING), set_)


def _list(items: list[Any]) -> _Place:
    return _place(partial(list, items), partial(items.__setitem__, slice(None)))


def _entries(table: dict[Any, Any]) -> _Place:
    def set_(entries: list[tuple[Any, Any]]) -> None:
        table.clear()
        table.update(entries)

    return _place(lambda: list(table.items()), set_)


def _cell(cell: CellType) -> _Place:
    def get() -> Any:
        with suppress(ValueError):  # It is not assigned.
            return cell.cell_contents
        return None

    return _place(get, partial(setattr, cell, "cell_contents"))
