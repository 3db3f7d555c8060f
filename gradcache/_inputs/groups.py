"""`group`: collects a loader's small batches into one list for each step."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, Generic, TypeVar

from torch import Tensor

from gradcache._errors import GradCacheError, UsageError
from gradcache._inputs.collating import Collation, iterate
from gradcache._inputs.loaders import (
    by_storage,
    fill_their_storage,
    in_storage,
    replaced,
    unshared,
    without_refills,
)
from gradcache._inputs.splitting import MicroBatches, can_iterate, require_positive
from gradcache._memory import limits
from gradcache._memory.files import Files

T = TypeVar("T")

_LEAST_STORAGE = 2**14  # Bytes. A program that keeps the labels should not keep a file with them.
_LEAST_MOVED = 2**22  # Bytes. A smaller group needs no file.
_LEFT_FREE = 2**28  # Bytes of the disk, for other programs.


def group(loader: Iterable[T], count: int, *, drop_last: bool = False) -> Iterable[list[T]]:
    """Collect a loader's small batches into lists of `count`, one list for each step.

    The result can be iterated once for each epoch if the loader can, and has a length if the
    loader has one. A short last group is kept unless `drop_last` is set.

    Large tensors wait in files and take no memory until they are used: in the first group, and in
    all that follow a step with `offload=` a directory. They are ordinary tensors all the same.

    Args:
        loader: Any iterable of micro-batches. The groups remember a `DataLoader`'s collator.
        count: The micro-batches in a group.
        drop_last: Skip a last group that has fewer.

    >>> list(group(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """
    if loader is not None and not can_iterate(loader):
        raise UsageError(
            f"group() takes a loader of small batches first, but got {loader!r:.60}. Call it as "
            "`group(loader, count)`."
        )
    require_positive("count", count)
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
        self._files, self._is_first = Files(), True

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
        read = self._collect(members)
        collected = MicroBatches(read, collation and collation.split_off(len(read)))
        collected.files = self._files
        return collected

    def _collect(self, loader: Iterable[T]) -> list[T]:
        """Move large tensors to files as they arrive, unless they may stay in memory."""
        members: list[T] = []
        held = first = waiting = 0  # The members from `first` on have `waiting` bytes to move.
        allowed = cache(self._memory_allowed)
        for batch in unshared(without_refills(loader)):
            members.append(batch)
            del batch  # Or it would be alive while the next one is made.
            waiting += sum(x[0].untyped_storage().nbytes() for x in _movable(members[-1]))
            if waiting >= _LEAST_MOVED:
                if (held := held + waiting) > allowed():
                    with suppress(OSError):  # What the disk cannot take stays in memory.
                        members[first:] = self._in_files(members[first:], waiting)
                first, waiting = len(members), 0
        self._is_first = False
        return members

    def _memory_allowed(self) -> float:
        """The first group is read before any step could say that memory is scarce."""
        if self._files.directory is not None:
            return 0
        with suppress(OSError):  # No directory is writable.
            if not limits.is_in_memory(tempfile.gettempdir()):  # Or files would free nothing.
                return 0 if self._is_first else limits.memory_budget()
        return math.inf

    def _in_files(self, members: list[T], size: int) -> list[T]:
        if size + _LEFT_FREE > limits.disk_budget(self._files.directory or tempfile.gettempdir()):
            return members
        self._files.about_to_take_over(size)
        moved: dict[int, Tensor] = {}
        for tensors in _movable(members):
            storage = tensors[0].untyped_storage()
            copy = self._files.allocate(storage.nbytes()).untyped_storage().copy_(storage)
            moved |= in_storage(tensors, copy)
        return replaced(members, moved)

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise _NoLengthError(
                "The loader has no length, so its groups have none. Count the steps as you "
                "iterate, or give the loader a `__len__`."
            )
        return (len(self._loader) + self._count - self._shortest) // self._count


class _NoLengthError(GradCacheError, TypeError):
    """`list` and progress bars take a TypeError from `len` to mean that the length is unknown."""


def _movable(batch: Any) -> list[list[Tensor]]:
    return [
        tensors
        for tensors in by_storage(batch)
        if tensors[0].untyped_storage().nbytes() >= _LEAST_STORAGE and fill_their_storage(tensors)
    ]
