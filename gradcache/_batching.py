"""Ways to make micro-batches: cut a large batch, or collect a loader's small ones."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from numbers import Integral, Number
from typing import Any, Generic, TypeVar

from gradcache import _rows
from gradcache._errors import UsageError

T = TypeVar("T")


def split(batch: Any, size: int) -> list[Any]:
    """Cut one large batch into micro-batches of `size` rows; the last may be shorter.

    The batch may nest tuples, lists, mappings and dataclasses. Tensors, arrays and per-sample
    lists are cut, tensors as views. Strings, numbers, `None`, 0-d tensors and tensors with a
    leading size of 1 are constants, which every micro-batch gets whole.

    >>> import torch
    >>> split({"x": torch.arange(3), "name": ["a", "b", "c"], "mode": "train"}, 2)[1]
    {'x': tensor([2]), 'name': ['c'], 'mode': 'train'}
    """
    _require_positive("size", size)
    rows = _rows.count(batch)
    return _rows.cut(batch, rows, [min(size, rows - start) for start in range(0, rows, size)])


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
