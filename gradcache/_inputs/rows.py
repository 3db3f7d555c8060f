"""Which parts of a nested batch hold one entry for each sample, and how to cut and join them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._errors import UsageError
from gradcache._inputs import adapters, arrays, lists, uncut
from gradcache._inputs.adapters import graphs
from gradcache._inputs.adapters.text import FlatText
from gradcache._inputs.arrays import COLLATE, Reading
from gradcache._inputs.lists import Samples

_ROOT = "batch"


def count(batch: Any) -> int:
    """The number of samples, on which all parts that are not constants must agree."""
    if isinstance(batch, torch.utils.data.DataLoader):
        sizes = []
    elif _is_batch_of_samples(batch):
        sizes = [len(batch)]
    else:
        sizes = list(_sizes(batch, _ROOT, guess=False))
        if set(sizes) <= {1} and not _holds_samples(batch):
            sizes = list(_sizes(batch, _ROOT, guess=True))
    if not sizes:
        raise UsageError(
            f"split() found no tensor, array or per-sample list in this {type(batch).__name__}. "
            "For a DataLoader use gradcache.group(loader, count). Otherwise pass one large batch "
            f"of tensors, or {COLLATE}"
        )
    rows = next((size for size in sizes if size != 1), 1)
    if rows == 0:
        raise UsageError("split() got a batch with no rows. Skip empty batches.")
    return rows


def count_or_largest(batch: Any, dim: int = 0) -> int:
    """As `count`, for any batch: failing that, the largest size of its tensors on `dim`."""
    if not dim:
        with suppress(UsageError):
            return count(lists.as_samples(batch) if lists.has_lists_of_samples(batch) else batch)
    shapes = (x.shape for x in _tree.flatten(batch).items if isinstance(x, Tensor))
    return max((shape[dim] for shape in shapes if len(shape) > dim), default=1)


def cut(batch: Any, rows: int, sizes: Sequence[int], order: list[int] | None = None) -> list[Any]:
    """Consecutive pieces of the given sizes, of the rows in the given order."""
    cutter = _Cutter(rows, list(sizes), order)
    pieces = cutter.cut(Samples(batch) if _is_batch_of_samples(batch) else batch, _ROOT)
    if rows > 1:
        uncut.refuse_flat_tensors(cutter.whole_arrays, cutter.cut_arrays, cutter.totals)
    return pieces


def join(batches: Sequence[Any]) -> Any:
    """The inverse of `cut`, or None if these micro-batches do not make one batch."""
    try:
        sizes = [count(batch) for batch in batches]
        if any(map(_is_batch_of_samples, batches)):
            is_whole = sizes == [len(batch) for batch in batches]
            return Samples(sample for batch in batches for sample in batch) if is_whole else None
        joined = _join(batches, _ROOT, sizes, {})
        return joined if count(joined) == sum(sizes) or len(set(map(id, batches))) == 1 else None
    except (ValueError, RuntimeError, TypeError, LookupError, AttributeError):
        return None


def _is_batch_of_samples(batch: Any) -> bool:
    """A list such as `[graphs, labels]` has parts, even if none of them is a tensor."""
    has_graphs = type(batch) is list and any(map(graphs.is_batch, batch))
    return not has_graphs and lists.is_batch_of_samples(batch)


def _holds_samples(value: Any) -> bool:
    children = (_tree.contents_of(value) or ((), ()))[1]
    return isinstance(value, lists.OF_SAMPLES) or any(map(_holds_samples, children))


def _length(value: Any, path: str, rows: int) -> int | None:
    """The entries of a per-sample part; None for a constant or a container of further parts."""
    if arrays.is_array(value):
        return value.shape[0]
    if isinstance(value, (range, *lists.OF_SAMPLES)):
        return len(value)
    if path == _ROOT or not lists.is_sequence(value) or _has_graph_batches(value):
        return None
    return lists.entries(value, rows)


def _has_graph_batches(value: Any) -> bool:
    return any(map(graphs.is_batch, value))


def _sizes(value: Any, path: str, guess: bool) -> Iterator[int]:
    """Evidence for the number of rows. Lists of tensors can be read two ways, so need `guess`."""
    if isinstance(value, Tensor) and (
        value.is_nested or not (value.is_sparse or value.layout == torch.strided)
    ):
        raise UsageError(
            f"{path} is nested or compressed, so its rows cannot be cut. Pad it, convert it with "
            f"`.to_sparse_coo()`, or {COLLATE}"
        )
    if arrays.is_array(value) or isinstance(value, lists.OF_SAMPLES):
        yield value.shape[0] if arrays.is_array(value) else len(value)
        return
    readings = adapters.read(value, path)
    yield from (reading.rows for reading in readings)
    if lists.is_sequence(value) and not isinstance(value, lists.OF_PARTS):
        if path == _ROOT or _has_graph_batches(value):
            lists.refuse_ambiguous(value, path)
        elif not (inner := arrays.leading_sizes(value)):
            if lists.is_column(value):
                yield len(value)
                return
        elif isinstance(value, list) or lists.is_ragged(value):
            if guess and (len(inner) > 1 or lists.is_ragged(value)):
                yield len(value)
            elif guess:
                lists.refuse_ambiguous(value, path)
                yield from _sizes(tuple(value), _ROOT, guess)
            return
    for key, child in zip(*(_tree.contents_of(value) or ((), ())), strict=True):
        if not any(key in reading.keys for reading in readings):
            yield from _sizes(child, _tree.child_path(path, type(value), key), guess)


class _Cutter:
    """Cuts each part of one batch in the same way, and notes what it did with the arrays."""

    def __init__(self, rows: int, sizes: list[int], order: list[int] | None) -> None:
        self._rows, self._sizes, self._order = rows, sizes, order
        # What appears twice stays one object. Each is kept here, so that its id stays its own.
        self._pieces: dict[int, tuple[Any, list[Any]]] = {}
        self.whole_arrays: dict[str, Any] = {}
        self.cut_arrays: dict[str, Any] = {}
        self.totals: set[int] = set()  # The lengths of flat text.

    def cut(self, value: Any, path: str) -> list[Any]:
        if id(value) not in self._pieces:
            self._pieces[id(value)] = value, self._cut(value, path)
        return self._pieces[id(value)][1]

    def _members(self) -> list[Sequence[int]]:
        order = range(self._rows) if self._order is None else self._order
        return [order[span.start : span.stop] for span in arrays.spans(self._sizes)]

    def _cut(self, value: Any, path: str) -> list[Any]:
        size, whole = _length(value, path, self._rows), [value] * len(self._sizes)
        if size is not None:
            is_cut = self._has_all_rows(size, path)
            if arrays.is_array(value):
                (self.cut_arrays if is_cut else self.whole_arrays)[path] = value
                return arrays.cut(value, self._sizes, self._order) if is_cut else whole
            return self._cut_sequence(value) if is_cut else whole
        found = adapters.read(value, path)
        readings = [reading for reading in found if self._has_all_rows(reading.rows, path)]
        if graphs.is_batch(value):
            return list(map(readings[0].take, self._members())) if readings else whole
        contents = _tree.contents_of(value)
        if contents is None:
            uncut.refuse_object_with_samples(value, path, self._rows)
        if contents is None or not contents[0]:
            return whole
        constant = {key for reading in found if reading not in readings for key in reading.keys}
        pieces = self._cut_container(value, path, readings, constant)
        if lists.is_sequence(value):
            return lists.marked_as_parts(pieces, self._sizes, path == _ROOT)
        return pieces

    def _has_all_rows(self, size: int, path: str) -> bool:
        """True for a per-sample part, and False for a constant."""
        if size not in (self._rows, 1):
            raise UsageError(
                f"Leading sizes disagree: {path} has {size} entries, but the batch has "
                f"{self._rows} rows. Parts with different numbers of rows, such as queries and "
                "their passages, can be towers: `step((model, model), (split(queries, 2), "
                f"split(passages, 6)), loss_fn)`. Or {COLLATE} If it is the same for all samples, "
                "pass it to the model in `forward=`."
            )
        return size == self._rows

    def _cut_sequence(self, value: Any) -> list[Any]:
        if isinstance(value, range) and self._order is None:
            return [value[span.start : span.stop] for span in arrays.spans(self._sizes)]
        kind = list if isinstance(value, range) else lists.kind_of_samples(value)
        return [kind(value[row] for row in members) for members in self._members()]

    def _cut_container(
        self, value: Any, path: str, readings: list[Reading], constant: set[Any]
    ) -> list[Any]:
        keys, children = _tree.contents_of(value) or ((), ())
        adapted = {key for reading in readings for key in reading.keys}
        columns = {
            key: [child] * len(self._sizes)
            if key in constant
            else self.cut(child, _tree.child_path(path, type(value), key))
            for key, child in zip(keys, children, strict=True)
            if key not in adapted
        }
        totals = {sum(reading.lengths) for reading in readings if reading.lengths}
        self.totals |= totals
        kind, pieces = FlatText if totals and type(value) is dict else type(value), []
        for index, members in enumerate(self._members()):
            piece = {key: column[index] for key, column in columns.items()}
            for reading in readings:
                piece |= reading.take(members)
            own = [key for key in keys if key in piece] if readings else keys
            pieces.append(_tree.build(kind, own, [piece[key] for key in own]))
        return pieces


def _join(pieces: Sequence[Any], path: str, sizes: list[int], done: dict[Any, Any]) -> Any:
    """`done` has what was joined so far, so that what appears twice stays one object."""
    key = tuple(map(id, pieces))
    if key not in done:
        done[key] = pieces, _join_anew(pieces, path, sizes, done)
    return done[key][1]


def _join_anew(pieces: Sequence[Any], path: str, sizes: list[int], done: dict[Any, Any]) -> Any:
    first = pieces[0]
    is_one_object = len(pieces) > 1 and all(piece is first for piece in pieces)
    if graphs.is_batch(first):
        return first if is_one_object and first.num_graphs == 1 else graphs.join(pieces)
    lengths = [_length(piece, path, size) for piece, size in zip(pieces, sizes, strict=True)]
    is_constant = all(piece is first for piece in pieces) and set(lengths) <= {1, None}
    if lengths == sizes and (not is_constant or isinstance(first, lists.OF_SAMPLES)):
        if arrays.is_array(first):
            return arrays.concatenate(pieces)
        kind = list if isinstance(first, range) else lists.kind_of_samples(first)
        return kind(item for piece in pieces for item in piece)
    contents = [_tree.contents_of(piece) for piece in pieces]
    if contents[0] is None:
        if is_constant or all(bool(same) for piece in pieces for same in _flat(piece == first)):
            return first
        raise ValueError("A constant differs between the micro-batches.")
    joined = adapters.join(pieces) if isinstance(first, Mapping) else {}
    tables = [dict(zip(*(content or ((), ())), strict=True)) for content in contents]
    keys = list(dict.fromkeys(key for table in tables for key in table))
    values = [
        joined[key] if key in joined else _join([t[key] for t in tables], "part", sizes, done)
        for key in keys
    ]
    whole = _tree.build(type(first), keys, values)
    if lists.is_sequence(whole):
        return lists.marked_as_parts([whole], [sum(sizes)], path == _ROOT)[0]
    return whole


def _flat(value: Any) -> Any:
    return value.reshape(-1) if hasattr(value, "reshape") else [value]
