"""Ways to make micro-batches: cut a large batch, or collect a loader's small ones."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from numbers import Integral, Number
from typing import Any, Generic, Literal, TypeVar, overload

from gradcache._errors import UsageError
from gradcache._inputs import packing, rows

T = TypeVar("T")


@overload
def split(batch: Any, size: int | None = None, *, tokens: int | None = None) -> list[Any]: ...
@overload
def split(batch: Any, size: Literal["auto"]) -> Iterable[Any]: ...
def split(batch: Any, size: Any = None, *, tokens: int | None = None) -> Iterable[Any]:
    """Cut one large batch into micro-batches.

    The batch may nest tuples, lists, mappings and dataclasses. Tensors, arrays and per-sample
    lists are cut, tensors as views. Strings, numbers, `None`, 0-d tensors and tensors with a
    leading size of 1 are constants, which every micro-batch gets whole.

    Args:
        size: The rows in a micro-batch; the last may have fewer. With "auto", `step` finds the
            most that fit on the device.
        tokens: Sort the rows by the length of their `attention_mask`, pack them into micro-batches
            of at most this many padded tokens (and `size` rows), and trim the padding on the right.
            `step` gives the loss the original order.

    >>> import torch
    >>> split({"x": torch.arange(3), "name": ["a", "b", "c"], "mode": "train"}, 2)[1]
    {'x': tensor([2]), 'name': ['c'], 'mode': 'train'}
    """
    if isinstance(size, str) and size == "auto" and tokens is None:
        rows.count(batch)
        return AutoSplit(batch)
    if size is None and tokens is None:
        raise UsageError(
            'Say how to split: `split(batch, 2)`, `split(batch, "auto")` or `tokens=`.'
        )
    if size is not None:
        _require_positive("size", size)
    if tokens is not None:
        _require_positive("tokens", tokens)
        return MicroBatches(packing.pack(batch, tokens, size))
    total = rows.count(batch)
    sizes = [min(size, total - start) for start in range(0, total, size)]
    return MicroBatches(rows.cut(batch, total, sizes))


class MicroBatches(list[Any]):
    """One batch's micro-batches. By its type, two of them do not pass for two streams."""


class AutoSplit:
    """A batch that `step` will cut, once it knows the model."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(
            'split(batch, "auto") has no micro-batches until `step` has tried the model. Pass it '
            "to `step` as it is, or give a number of rows."
        )


def group(loader: Iterable[T], count: int, *, drop_last: bool = False) -> Iterable[list[T]]:
    """Collect a loader's small batches into lists of `count`, one list for each step.

    The result can be iterated once for each epoch if the loader can, and has a length if the
    loader has one. A short last group is kept unless `drop_last` is set.

    >>> list(group(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """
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

    def __iter__(self) -> Iterator[list[T]]:
        batches = iter(self._loader)
        while len(members := list(islice(batches, self._count))) >= self._shortest:
            yield members

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise TypeError("The loader has no length, so its groups have none.")
        return (len(self._loader) + self._count - self._shortest) // self._count


def _require_positive(name: str, value: Number | int | str | None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"`{name}` must be a whole number of at least 1, but is {value!r}.")
