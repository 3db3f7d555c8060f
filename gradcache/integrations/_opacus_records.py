"""Finds the records in a batch, by rules that one record's values or sizes cannot sway.

`split` guesses a layout from shapes. Here a wrong guess would spread one record over many units,
so the number of records must be given by a part that can be read in only one way.
"""

from collections.abc import Hashable, Iterator, Mapping
from itertools import chain
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._calling import Parts
from gradcache._errors import UsageError
from gradcache._inputs import adapters, arrays, lists, rows
from gradcache.integrations._opacus_step import History, unnoised

_ROOT = "batch"
_MOST_PARTS = 8  # A longer list of like items is taken for records that were not collated.
_LAYOUT = (
    "Make `collate_fn` return a tuple or a mapping with at least one tensor that has a row for "
    "each record. Beside that, a ragged field may be a list with an entry for each record."
)


class Records:
    """One batch of the private loader, from which any records can be taken."""

    def __init__(self, batch: Any, history: History) -> None:
        self._batch, self._history = batch, history
        self._lists: dict[str, Any] = {}  # Those with an entry for each record.
        self.arrays: dict[str, Any] = {}  # Those with a row for each record.
        for item in _tree.flatten(batch).items:
            if isinstance(item, Tensor) and item.requires_grad:
                raise unnoised(item)
        self.count = 0
        if _is_empty(batch):
            return
        counts = chain(_counts(batch, _ROOT, False), _counts(batch, _ROOT, True))
        self.count = next(counts, 0)
        if not self.count:
            raise UsageError(f"Nothing in the batch says how many records it has. {_LAYOUT}")
        self._refuse_uncollated()
        self._read(batch, _ROOT)

    def take(self, members: list[int]) -> Any:
        """A batch of these records. Its lists have types that say how they were read."""
        return self._take(self._batch, _ROOT, members)

    def alike(self) -> list[list[int]]:
        """The records, in sets whose ragged fields have equal shapes."""
        sets: dict[Hashable, list[int]] = {}
        for row in range(self.count):
            key = tuple(_form(column[row]) for column in self._lists.values())
            sets.setdefault(key, []).append(row)
        return list(sets.values())

    def _refuse_uncollated(self) -> None:
        batch, history = self._batch, self._history
        if type(batch) is not list or _is_plain_column(batch):
            return
        is_alike = len(batch) > _MOST_PARTS and len(set(map(_form, batch))) == 1
        if is_alike or history.parts not in (None, len(batch)):
            raise UsageError(
                f"The batch is a list of {len(batch)} items, which could be records as well as "
                f"fields. If they are fields, pass `tuple(batch)`. {_LAYOUT}"
            )
        history.parts = len(batch)

    def _read(self, value: Any, path: str) -> None:
        if _is_constant(value):
            return
        if (size := _own_count(value, path)) is not None:
            if size != self.count:
                raise UsageError(
                    f"{path} has {size} entries, but the batch has {self.count} records. What all "
                    f"records share belongs in `forward=`. {_LAYOUT}"
                )
            if arrays.is_array(value):
                self.arrays[path] = value
            elif _is_sequence(value):
                self._lists[path] = value
        elif path != _ROOT and _is_sequence(value) and self._holds_records(value, path):
            self._lists[path] = value
        elif _tree.contents_of(value) is None:
            raise UsageError(
                f"{path} is one {type(value).__name__} for the whole batch. If it was computed "
                "from the records, each of them would reach all others through it. Compute it in "
                "`forward=`, or pass it there if it is a constant."
            )
        else:
            for child, place in _children(value, path):
                self._read(child, place)

    def _holds_records(self, value: Any, path: str) -> bool:
        """Whether a sequence has an entry for each record, and not fields with a row for each."""
        known = self._history.holds_records
        if isinstance(value, (*lists.OF_SAMPLES, *lists.OF_PARTS)):
            return isinstance(value, lists.OF_SAMPLES)
        if len(value) != self.count or not _could_be_fields(value, path, self.count):
            known[path] = len(value) == self.count
        elif path not in known and isinstance(value, list) and self.count > 1:
            raise UsageError(
                f"{path} could be {self.count} records or {self.count} views of the batch, and no "
                "earlier batch has shown which. Pass views as a tuple, and stack records of one "
                "shape with `torch.stack`."
            )
        return known.get(path, False)

    def _take(self, value: Any, path: str, members: list[int]) -> Any:
        if path in self.arrays:
            return arrays.cut(value, [len(members)], members)[0]
        if path in self._lists:
            kind = lists.SampleTuple if isinstance(value, tuple) else lists.Samples
            return kind(value[row] for row in members)
        if _is_constant(value):
            return value
        if _own_count(value, path) is not None:
            return rows.cut(value, self.count, [len(members)], members)[0]
        fields = [self._take(child, place, members) for child, place in _children(value, path)]
        marked: dict[Any, Any] = {list: Parts, tuple: tuple if path == _ROOT else lists.PartTuple}
        keys, _ = _tree.contents_of(value) or ((), ())
        return _tree.build(marked.get(type(value), type(value)), keys, fields)


def _counts(value: Any, path: str, enters_tuples: bool) -> Iterator[int]:
    """The number of records, by each part that can be read in only one way."""
    if (size := _own_count(value, path)) is not None:
        yield size
    elif path == _ROOT or not _is_sequence(value) or (enters_tuples and isinstance(value, tuple)):
        for child, place in _children(value, path):
            yield from _counts(child, place, enters_tuples)


def _own_count(value: Any, path: str) -> int | None:
    """The records in an array, a list of texts or numbers, or a layout that `split` knows."""
    if isinstance(value, Tensor) and (value.is_nested or value.layout != torch.strided):
        return rows.count(value)  # This refuses the layouts that cannot be cut.
    if arrays.is_array(value):
        return value.shape[0]
    if _is_plain_column(value):
        return len(value)
    is_flat = not _is_sequence(value) and not _is_constant(value) and adapters.read(value, path)
    return rows.count(value) if is_flat else None


def _could_be_fields(value: Any, path: str, count: int) -> bool:
    for child, place in _children(value, path):
        size = _own_count(child, place)
        if size is None and _tree.contents_of(child) is not None:
            is_column = _is_sequence(child) and len(child) == count
            if not is_column and not (child and _could_be_fields(child, place, count)):
                return False
        elif size != count:
            return False
    return True


def _children(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    for key, child in zip(*(_tree.contents_of(value) or ((), ())), strict=True):
        yield child, _tree.child_path(path, type(value), key)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, range)) and not hasattr(value, "_fields")


def _is_plain_column(value: Any) -> bool:
    is_filled = _is_sequence(value) and len(value) > 0
    return is_filled and all(isinstance(item, str | bytes | Number | None) for item in value)


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_empty(value: Any) -> bool:
    """In Opacus's empty batch all tensors are empty, but lists keep an earlier batch's length."""
    if isinstance(value, Tensor) and value.is_nested:
        return False
    if arrays.is_array(value):
        return value.shape[0] == 0
    if _is_plain_column(value) or (contents := _tree.contents_of(value)) is None:
        return _is_constant(value)
    return all(map(_is_empty, contents[1]))


def _form(entry: Any) -> Hashable:
    if isinstance(entry, Mapping):
        return tuple((key, _form(child)) for key, child in entry.items())
    if _is_sequence(entry):
        return tuple(map(_form, entry))
    return tuple(getattr(entry, "shape", ())), str(getattr(entry, "dtype", ""))
