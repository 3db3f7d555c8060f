"""Which parts of a nested batch hold one entry for each sample, and how to cut and join them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._errors import UsageError


class Samples(list[Any]):
    """A micro-batch that is a list of samples. Not being a plain list, it is one argument."""


def count(batch: Any) -> int:
    """The number of samples, on which all parts that are not constants must agree."""
    if isinstance(batch, torch.utils.data.DataLoader):
        sizes = {}
    elif _is_sample_list(batch):
        sizes = {"batch": len(batch)}
    else:
        sizes = dict(_sizes(batch, "batch", guess=False))
        if set(sizes.values()) <= {1}:
            sizes = dict(_sizes(batch, "batch", guess=True))
    if not sizes:
        raise UsageError(
            f"split() found no tensor, array or per-sample list in this {type(batch).__name__}. "
            "Pass one large batch; for a DataLoader use gradcache.group(loader, count)."
        )
    rows = next((size for size in sizes.values() if size != 1), 1)
    if rows == 0:
        raise UsageError("split() got a batch with no rows. Skip empty batches.")
    return rows


def cut(batch: Any, rows: int, sizes: Sequence[int], order: list[int] | None = None) -> list[Any]:
    """Consecutive pieces of the given sizes, of the rows in the given order."""
    if _is_sample_list(batch):
        samples = batch if order is None else [batch[row] for row in order]
        return [Samples(piece) for piece in _slices(samples, sizes)]
    return _cut(batch, "batch", rows, sizes, order)


def _cut(
    value: Any, path: str, rows: int, sizes: Sequence[int], order: list[int] | None
) -> list[Any]:
    size = _length(value, path, rows)
    if size == rows:
        if order is not None:
            kind: Any = tuple if isinstance(value, tuple) else list
            value = value[order] if _is_array(value) else kind(value[row] for row in order)
        return _slices(value, sizes)
    if size not in (None, 1):
        raise UsageError(
            f"Leading sizes disagree: {path} has {size} entries, but the batch has {rows} rows. "
            "Give it one entry for each sample. If it is a constant, give it a leading size of 1 "
            "or pass it to the model in `forward=`."
        )
    contents = _tree.contents_of(value)
    if size == 1 or contents is None or not contents[0]:
        return [value] * len(sizes)
    keys, children = contents
    columns = [
        _cut(child, _tree.child_path(path, type(value), key), rows, sizes, order)
        for key, child in zip(keys, children, strict=True)
    ]
    return [_tree.build(type(value), keys, list(piece)) for piece in zip(*columns, strict=True)]


def _slices(value: Any, sizes: Sequence[int]) -> list[Any]:
    if isinstance(value, Tensor):
        if value.is_sparse:
            spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
            return [value.narrow_copy(0, start, size) for start, size in spans]
        return list(value.split(list(sizes)))  # One autograd node, not one for each piece.
    return [value[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _length(value: Any, path: str, rows: int) -> int | None:
    """The entries of a per-sample part; None for a constant or a container of further parts."""
    if _is_array(value):
        return value.shape[0]
    if isinstance(value, range):
        return len(value)
    if path == "batch" or not _is_sequence(value):
        return None
    inner = _array_sizes(value)
    if inner:  # A few views of the whole batch, or one tensor for each sample.
        whole = inner == {rows} or (isinstance(value, tuple) and inner == {rows, 1})
        return rows if len(value) == rows and not whole else None
    if _is_column(value):
        return len(value)
    columns = any(_is_sequence(item) and len(item) == rows for item in value)
    return rows if len(value) == rows and not columns else None


def _sizes(value: Any, path: str, guess: bool) -> Iterator[tuple[str, int]]:
    """Evidence for the number of rows. Lists of tensors can be read two ways, so need `guess`."""
    if isinstance(value, Tensor) and (
        value.is_nested or not (value.is_sparse or value.layout == torch.strided)
    ):
        raise UsageError(
            f"{path} is nested or compressed, so its rows cannot be cut. Pad it, convert it with "
            "`.to_sparse_coo()`, or make the micro-batches yourself."
        )
    if _is_array(value):
        yield path, value.shape[0]
        return
    _refuse_ambiguous(value, path, guess or path == "batch")
    if path != "batch" and _is_sequence(value):
        inner = _array_sizes(value)
        if not inner and _is_column(value):
            yield path, len(value)
            return
        if inner and isinstance(value, list):
            if guess:
                yield path, max(inner) if len(inner) == 1 else len(value)
            return
    for key, child in zip(*(_tree.contents_of(value) or ((), ())), strict=True):
        yield from _sizes(child, _tree.child_path(path, type(value), key), guess)


def _refuse_ambiguous(value: Any, path: str, decides: bool) -> None:
    """Many items of one form are more likely samples, such as images or records, than views."""
    if not (decides and isinstance(value, list) and len(value) > 3):
        return
    first, sizes = value[0], _array_sizes(value)
    if len({repr(_tree.flatten(item)[1]) for item in value}) > 1 or len(sizes) != 1:
        return
    shapes = {tuple(getattr(leaf, "shape", ())) for leaf in _tree.flatten(value)[0]}
    ranks, is_long = set(map(len, shapes)), len(value) > max(sizes)
    if _is_array(first):  # Two shapes are those of large and small crops, or queries and passages.
        is_ambiguous = is_long and len(ranks) == 1 and len(shapes) != 2
    else:  # Collated records have matrices, and no bare numbers.
        is_ambiguous = is_long or 0 in ranks or ranks == {1}
    if not is_ambiguous:
        return
    kind = f"of shape {tuple(first.shape)}" if _is_array(first) else f"as {type(first).__name__}s"
    raise UsageError(
        f"{path} could be {len(value)} samples {kind}, or {len(value)} views of a batch. Stack "
        "samples with `torch.stack` or a collate function, and pass views as a tuple."
    )


def _is_sample_list(batch: Any) -> bool:
    """Whether the whole batch is a list of samples, such as sentences."""
    if not isinstance(batch, list) or _array_sizes(batch):
        return False
    if len(batch) > 1 and all(_is_sequence(row) and len(row) == len(batch[0]) for row in batch):
        raise UsageError(
            f"This list could be {len(batch)} samples, or {len(batch)} columns of "
            f"{len(batch[0])} samples. Pass samples as `(batch,)` and columns as `tuple(batch)`."
        )
    return True


def _is_column(value: Sequence[Any]) -> bool:
    """Lists are per-sample, and so are the tuples of strings that a DataLoader collates."""
    return isinstance(value, list) or all(isinstance(item, str) for item in value)


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ())) and hasattr(value, "__getitem__")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and not hasattr(value, "_fields")


def _array_sizes(value: Any) -> set[int]:
    return {leaf.shape[0] for leaf in _tree.flatten(value)[0] if _is_array(leaf)}


def join(batches: Sequence[Any]) -> Any:
    """The inverse of `cut`, or None if these micro-batches do not make one batch."""
    try:
        sizes = [count(batch) for batch in batches]
        return _join(batches, "batch", sizes)
    except (ValueError, RuntimeError, TypeError, IndexError, AttributeError):
        return None


def _join(pieces: Sequence[Any], path: str, sizes: Sequence[int]) -> Any:
    first = pieces[0]
    lengths = [_length(piece, path, size) for piece, size in zip(pieces, sizes, strict=True)]
    is_constant = all(piece is first for piece in pieces) and set(lengths) <= {1, None}
    if isinstance(first, Samples) or (lengths == list(sizes) and not is_constant):
        if isinstance(first, Tensor):
            return torch.cat(list(pieces))
        if _is_array(first):
            return first.__array_namespace__().concat(pieces)
        return type(first)(item for piece in pieces for item in piece)
    contents = [_tree.contents_of(piece) for piece in pieces]
    if contents[0] is None:
        if is_constant or all(bool(same) for piece in pieces for same in _flat(piece == first)):
            return first
        raise ValueError("A constant differs between the micro-batches.")
    keys = contents[0][0]
    columns = zip(*(content[1] if content else () for content in contents), strict=True)
    return _tree.build(type(first), keys, [_join(column, "part", sizes) for column in columns])


def _flat(value: Any) -> Any:
    return value.reshape(-1) if hasattr(value, "reshape") else [value]
