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
from gradcache._torch.modules import buffer_table, is_recomputed_weight, parameter_table
from gradcache._torch.settings import PROCESS_SETTINGS

_MISSING = object()
_LONGEST = 1024  # Entries. A longer list or dictionary is data.


class _Place(NamedTuple):
    """Somewhere that holds a value, and the value that it held at first."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    original: Any


Values = dict[Hashable, Any]


class Scratch:
    """The places that have been written to since this was made.

    Those are the modules' attributes and torch's settings. In other objects, which other threads
    may be using, only tensors and flags count. Lists count only `with_lists`.
    """

    def __init__(self, inventory: Inventory, with_lists: bool) -> None:
        modules = inventory.modules
        self._modules = {id(vars(module)): module for module in modules}
        tables = [t for m in modules for t in (buffer_table(m), parameter_table(m)) if t]
        own = [*map(vars, modules), *(table for table in tables if isinstance(table, dict))]
        self._own = set(map(id, own))
        others = [x for x in (*inventory.containers, *inventory.namespaces) if len(x) <= _LONGEST]
        self._mappings = [(x, x.copy()) for x in (*own, *others) if isinstance(x, dict)]
        lists = [x for x in others if isinstance(x, list) and with_lists]
        self._others: dict[Hashable, _Place] = {
            **{id(x): _place(x.copy, partial(x.__setitem__, slice(None))) for x in lists},
            **{
                id(x): _place(partial(_get_cell, x), partial(_set_cell, x)) for x in inventory.cells
            },
            **{(id(names), key): _item(names, key) for names, key in inventory.globals},
        }
        self._settings = {name: _place(*access) for name, access in PROCESS_SETTINGS.items()}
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

    def _changes(self) -> Iterator[tuple[Hashable, _Place]]:
        for mapping, before in self._mappings:
            if len(mapping) != len(before) or any(
                map(is_not, [*mapping.values()], before.values())
            ):
                yield from self._changed_items(mapping, before)
        for key, place in self._others.items():
            value, original = place.get(), place.original
            if isinstance(value, list) and isinstance(original, list) and isinstance(key, int):
                known = set(map(id, original))
                if _matters([item for item in value if id(item) not in known]):
                    yield key, place
            elif value is not original and _matters(value):
                yield key, place
        yield from (
            (k, place) for k, place in self._settings.items() if place.get() != place.original
        )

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


def _matters(value: Any) -> bool:
    return isinstance(value, bool) or any(isinstance(x, Tensor) for x in _tree.flatten(value).items)


def _place(get: Callable[[], Any], set_: Callable[[Any], object]) -> _Place:
    return _Place(get, set_, get())


def _item(mapping: dict[Any, Any], key: Any) -> _Place:
    def set_(value: Any) -> None:
        mapping.pop(key, None) if value is _MISSING else mapping.update({key: value})

    return _place(partial(mapping.get, key, _MISSING), set_)


def _get_cell(cell: CellType) -> Any:
    with suppress(ValueError):  # It is not assigned.
        return cell.cell_contents
    return None


def _set_cell(cell: CellType, value: Any) -> None:
    cell.cell_contents = value
