"""`split`: cuts one large batch into micro-batches."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Integral, Number
from operator import is_
from typing import Any, Literal, overload
from weakref import WeakValueDictionary

from gradcache import _tree
from gradcache._errors import UsageError
from gradcache._inputs import arrays, lists, packing, rows
from gradcache._inputs.adapters import text
from gradcache._inputs.arrays import is_array
from gradcache._inputs.collating import Collate, Collation
from gradcache._memory.files import Files

Shape = tuple[int, ...]


@overload
def split(
    batch: Any,
    size: int | None = None,
    *,
    tokens: int | None = None,
    collate: Collate | None = None,
) -> list[Any]: ...
@overload
def split(
    batch: Any, size: Literal["auto"], *, collate: Collate | None = None
) -> Iterable[Any]: ...
def split(
    batch: Any, size: Any = None, *, tokens: int | None = None, collate: Collate | None = None
) -> Iterable[Any]:
    """Cut one large batch into micro-batches.

    The batch may nest tuples, lists, mappings and dataclasses. Tensors, arrays and per-sample
    lists are cut, tensors as views. So are batches of graphs, text without padding and images as
    flat patches. Strings, numbers, `None`, 0-d tensors and tensors with a leading size of 1 are
    constants, which every micro-batch gets whole.

    Args:
        size: The rows in a micro-batch; the last may have fewer. With "auto", `step` finds the
            most that fit on the device.
        tokens: Sort the rows by the length of their `attention_mask`, pack them into micro-batches
            of at most this many padded tokens (and `size` rows), and trim the padding on the right.
            `step` trims padding on the left too, if it measures that this changes nothing, and
            gives the loss the original order. Text without padding, and samples for `collate`,
            are packed in the order that they have.
        collate: With this, `batch` is a list of samples, and each micro-batch is `collate` of a
            list of some of them. It serves any layout that cannot be cut.

    >>> import torch
    >>> split({"x": torch.arange(3), "name": ["a", "b", "c"], "mode": "train"}, 2)[1]
    {'x': tensor([2]), 'name': ['c'], 'mode': 'train'}
    >>> split([1, 2, 3], 2, collate=torch.tensor)
    [tensor([1, 2]), tensor([3])]
    """
    _check_sizes(size, tokens)
    if collate is not None:
        batch = _samples(batch, collate)
    elif type(batch) is list and lists.is_ragged(batch):
        batch = lists.Samples(batch)
    total = rows.count(batch)
    doubt = None if collate else _doubt(batch, total)
    if isinstance(size, str):
        return AutoSplit(batch, collate)
    if tokens is None:
        sizes = [min(size, total - start) for start in range(0, total, size)]
    elif collate is not None:
        sizes = list(_sizes_in_order(_sample_lengths(batch), tokens, size, True))
    elif not packing.has_padded_text(batch) and (flat := list(_flat_lengths(batch))):
        sizes = list(_sizes_in_order(_for_each_row(flat, total), tokens, size, False))
    else:
        return MicroBatches(packing.pack(batch, packing.Budget(tokens, size)), doubt=doubt)
    if collate is None:
        return MicroBatches(rows.cut(batch, total, sizes), doubt=doubt, is_in_order=True)
    collation = Collation(collate, keeps_all=True)
    pieces = [collation(batch[s.start : s.stop]) for s in arrays.spans(sizes)]
    return MicroBatches(pieces, collation, is_in_order=True)


def _check_sizes(size: Any, tokens: Any) -> None:
    if size is None and tokens is None:
        raise UsageError(
            'Say how to split: `split(batch, 2)`, `split(batch, "auto")` or `tokens=`.'
        )
    if not isinstance(size, str):
        for name, value in {"size": size, "tokens": tokens}.items():
            if value is not None:
                require_positive(name, value)
    elif size != "auto":
        raise UsageError(f'`size` must be a whole number of at least 1 or "auto", but is {size!r}.')
    elif tokens is not None:
        raise UsageError(
            '"auto" finds a number of rows, so it cannot be combined with `tokens=`. Pass '
            f'`split(batch, "auto")` or `split(batch, tokens={tokens!r})`.'
        )


def _samples(batch: Any, collate: Any) -> lists.Samples:
    if not callable(collate):
        raise UsageError(f"`collate` must be a function of a list of samples, not {collate!r:.60}.")
    if isinstance(batch, (Mapping, str)) or hasattr(batch, "collate_fn") or not can_iterate(batch):
        raise UsageError(
            f"With `collate=`, split() takes a list of samples, but got a {type(batch).__name__}. "
            "Pass the samples as they are before collation, or leave `collate=` out."
        )
    if isinstance(batch, Sized) and not isinstance(batch, Iterable):  # A data set has no end.
        return lists.Samples(batch[row] for row in range(len(batch)))  # type: ignore[index]
    return lists.Samples(batch)


def can_iterate(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _for_each_row(texts: list[Any], total: int) -> list[list[int]]:
    """A text with a single sequence is a constant, which takes no part of the budget."""
    return [[each[row] for each in texts if len(each) == total] for row in range(total)]


def _doubt(batch: Any, total: int) -> str | None:
    is_likely, message = lists.doubt(batch, total) or (False, None)
    if message and is_likely:
        raise UsageError(message)
    return message


class MicroBatches(list[Any]):
    """One batch's micro-batches. By its type, two of them do not pass for two streams.

    Attributes:
        collation: The samples that they were collated from, if those are known.
        doubt: A message about a list that was cut as views and could be samples, if there is one.
        is_in_order: Whether the rows are known to be in the batch's own order.
        files: Those of `group`, which a step moves to its `offload=` directory. None for `split`.
    """

    files: Files | None = None

    def __init__(
        self,
        pieces: Iterable[Any] = (),
        collation: Collation | None = None,
        *,
        doubt: str | None = None,
        is_in_order: bool = False,
    ) -> None:
        super().__init__(pieces)
        self.collation, self.doubt, self.is_in_order = collation, doubt, is_in_order
        if collation is not None:
            _collated[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "files": None}  # A copy's tensors are in memory.


_collated: WeakValueDictionary[int, MicroBatches] = WeakValueDictionary()  # Those that are alive.


def with_its_collation(stream: Any) -> Any:
    """The stream with its samples, if it was taken out of collated ones, as by `zip(*batches)`."""
    for whole in list(_collated.values()) if type(stream) in (list, tuple) and stream else ():
        if whole.collation is None or len(whole) != len(stream):
            continue
        if all(map(is_, stream, whole)):
            return whole
        keys = (
            (_tree.contents_of(whole[0]) or ((), ()))[0]
            if isinstance(whole[0], (list, tuple, Mapping))
            else ()
        )
        for key in keys:
            if all(own is batch[key] for own, batch in zip(stream, whole, strict=True)):
                part = MicroBatches(stream, whole.collation.part(key))
                part.files = whole.files
                return part
    return stream


class AutoSplit:
    """A batch that `step` will cut, once it knows the model."""

    def __init__(self, batch: Any, collate: Collate | None = None) -> None:
        self.batch, self.collate = batch, collate

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(
            'split(batch, "auto") has no micro-batches until `step` has tried the model. Pass it '
            "to `step` as it is, or give a number of rows."
        )


def require_positive(name: str, value: Number | int | str | None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"`{name}` must be a whole number of at least 1, but is {value!r}.")


def _flat_lengths(value: Any) -> Iterator[Sequence[int]]:
    """The length of each sequence, for each text without padding in the batch."""
    if isinstance(value, Mapping) and (reading := text.read(value, "batch")):
        yield reading.lengths
    else:
        for child in (_tree.contents_of(value) or ((), ()))[1]:
            yield from _flat_lengths(child)


def _sample_lengths(samples: Sequence[Any]) -> list[list[int]]:
    """For each sample, the length of each of its texts."""
    found = [list(_encoded(sample)) or list(_bare(sample)) for sample in samples]
    if not all(found) or len(set(map(len, found))) > 1:
        raise UsageError(
            "split(tokens=..., collate=...) needs the length of each sample before it is collated. "
            "Tokenize first, so that each sample has `input_ids` or is a sequence, or split by "
            "rows: `split(samples, size, collate=fn)`."
        )
    lengths = [_along_the_sequence(shapes) for shapes in zip(*found, strict=True)]
    return [list(row) for row in zip(*lengths, strict=True)]


def _along_the_sequence(shapes: Sequence[Shape]) -> list[int]:
    """The sizes in the first dimension that varies, as in [1, length] or [channels, frames]."""
    dims = [list(sizes) for sizes in zip(*shapes, strict=False)]
    return max(dims, key=lambda sizes: (len(set(sizes)) > 1, sizes[0] > 1))


def _encoded(value: Any) -> Iterator[Shape]:
    if isinstance(value, Mapping) and (keys := [k for k in value if str(k).endswith("input_ids")]):
        for ids in (value[key] for key in keys):
            yield (math.prod(ids.shape) if is_array(ids) else len(_tree.flatten(ids).items),)
    else:
        for child in (_tree.contents_of(value) or ((), ()))[1]:
            yield from _encoded(child)


def _bare(value: Any) -> Iterator[Shape]:
    if is_array(value):
        yield tuple(value.shape)
    elif isinstance(value, list) and all(isinstance(item, Integral) for item in value):
        yield (len(value),)
    elif isinstance(value, (tuple, list)):
        for child in value:
            yield from _bare(child)


def _sizes_in_order(
    lengths: Sequence[Sequence[int]], tokens: int, most_rows: int | None, is_padded: bool
) -> Iterator[int]:
    """Fill each micro-batch with the next samples. One that is too long gets its own."""
    size, total, widths = 0, 0, lengths[0]
    for row in lengths:
        widths, total = list(map(max, widths, row)), total + sum(row)
        cost = (size + 1) * sum(widths) if is_padded else total
        if size and (cost > tokens or size == most_rows):
            yield size
            size, total, widths = 0, sum(row), row
        size += 1
    yield size
