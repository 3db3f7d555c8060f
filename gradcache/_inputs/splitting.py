"""Ways to make micro-batches: cut a large batch, or collect a loader's small ones."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from numbers import Integral, Number
from operator import is_
from typing import Any, Generic, Literal, TypeVar, overload
from weakref import WeakValueDictionary

from gradcache import _tree
from gradcache._errors import GradCacheError, UsageError
from gradcache._inputs import arrays, budgets, lists, packing, rows
from gradcache._inputs.collating import Collate, Collation, iterate
from gradcache._inputs.collecting import Collector
from gradcache._memory.mapped import Destination

T = TypeVar("T")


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
        sizes = list(budgets.sizes_in_order(budgets.sample_lengths(batch), tokens, size, True))
    elif not packing.has_padded_text(batch) and (flat := list(budgets.flat_lengths(batch))):
        sizes = list(budgets.sizes_in_order(_for_each_row(flat, total), tokens, size, False))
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
                _require_positive(name, value)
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
    if isinstance(batch, (Mapping, str)) or hasattr(batch, "collate_fn") or not _can_iterate(batch):
        raise UsageError(
            f"With `collate=`, split() takes a list of samples, but got a {type(batch).__name__}. "
            "Pass the samples as they are before collation, or leave `collate=` out."
        )
    if isinstance(batch, Sized) and not isinstance(batch, Iterable):  # A data set has no end.
        return lists.Samples(batch[row] for row in range(len(batch)))  # type: ignore[index]
    return lists.Samples(batch)


def _can_iterate(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _for_each_row(texts: list[Any], total: int) -> list[list[int]]:
    """A text with a single sequence is a constant, which takes no part of the budget."""
    return [[text[row] for text in texts if len(text) == total] for row in range(total)]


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
        destination: Where a step tells `group` its `offload=` directory. None for `split`.
    """

    destination: Destination | None = None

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
                part.destination = whole.destination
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


def group(loader: Iterable[T], count: int, *, drop_last: bool = False) -> Iterable[list[T]]:
    """Collect a loader's small batches into lists of `count`, one list for each step.

    The result can be iterated once for each epoch if the loader can, and has a length if the
    loader has one. A short last group is kept unless `drop_last` is set.

    Large tensors wait in files and take no memory until they are used: in the first group, and in
    all that follow a step with `offload=` a directory. They are ordinary tensors all the same.

    >>> list(group(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """
    if loader is not None and not _can_iterate(loader):
        raise UsageError(
            f"group() takes a loader of small batches first, but got {loader!r:.60}. Call it as "
            "`group(loader, count)`."
        )
    _require_positive("count", count)
    if isinstance(loader, Mapping) or hasattr(loader, "shape") or loader is None:
        raise UsageError(
            f"group() takes a loader of small batches, but got one {type(loader).__name__}. "
            "To cut one large batch, use gradcache.split(batch, size)."
        )
    return _Groups(loader, count, drop_last)


class _Groups(Generic[T]):
    """What `group` returns."""

    def __init__(self, loader: Iterable[T], count: int, drop_last: bool) -> None:
        self._loader = loader
        self._count = count
        self._shortest = count if drop_last else 1
        self._collector = Collector()

    def __iter__(self) -> Iterator[list[T]]:
        batches, collation = iterate(self._loader)
        # A name for the group would keep it alive while the next one is read.
        while len((held := [self._read(batches, collation)])[0]) >= self._shortest:
            yield held.pop()

    def _read(self, batches: Iterator[T], collation: Collation | None) -> list[T]:
        """All of a group is read at once, so the loader's random draws come before the model's."""
        members = islice(batches, self._count)
        if isinstance(self._loader, (list, tuple, range)):  # They are in memory anyway.
            return MicroBatches(members)
        read = self._collector.collect(members)
        collected = MicroBatches(read, collation and collation.split_off(len(read)))
        collected.destination = self._collector.destination
        return collected

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise _NoLengthError(
                "The loader has no length, so its groups have none. Count the steps as you "
                "iterate, or give the loader a `__len__`."
            )
        return (len(self._loader) + self._count - self._shortest) // self._count


class _NoLengthError(GradCacheError, TypeError):
    """`list` and progress bars take a TypeError from `len` to mean that the length is unknown."""


def _require_positive(name: str, value: Number | int | str | None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"`{name}` must be a whole number of at least 1, but is {value!r}.")
