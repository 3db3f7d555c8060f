"""Reads a whole group from a loader, and moves its large tensors to files as they arrive."""

import tempfile
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gradcache._inputs import storages
from gradcache._inputs.refills import without_refills
from gradcache._memory import room
from gradcache._memory.mapped import Destination, copy_to_file, release_freed_memory

_LEAST_STORAGE = 2**14  # Bytes. A program that keeps the labels should not keep a file with them.
_LEAST_FILE = 2**22  # Bytes. Smaller micro-batches share a file, and a smaller group needs none.
_FREED_SHARE = 1 / 128  # The heap may keep this much of what has moved, as a release walks it all.


class Collector:
    """Collects the groups of one loader.

    The first group is read before any step could say that memory is scarce, so it goes to temporary
    files. Later ones go where `offload=` has said, or else stay in memory while there is room.
    """

    def __init__(self) -> None:
        self.destination = Destination()
        self._is_first, self._has_moved = True, False

    def collect(self, loader: Iterable[Any]) -> list[Any]:
        members: list[Any] = []
        first = waiting = 0  # The members from `first` on have `waiting` bytes that could move.
        held = moved = released = 0
        allowed = None
        if self._has_moved:  # What the last step has freed would come on top of these batches.
            release_freed_memory()
        for batch in storages.unshared(without_refills(loader)):
            members.append(batch)
            del batch  # Or it would be alive while the next one is made.
            waiting += sum(x[0].untyped_storage().nbytes() for x in _movable(members[-1]))
            if waiting >= _LEAST_FILE:
                allowed = self._memory_allowed() if allowed is None else allowed
                if held + waiting <= allowed:
                    held += waiting
                else:
                    members[first:] = self._in_a_file(members[first:])
                    moved += waiting
                if moved - released > _FREED_SHARE * moved:
                    release_freed_memory()
                    released = moved
                first, waiting = len(members), 0
        self._is_first, self._has_moved = False, moved > 0
        return members

    def _memory_allowed(self) -> float:
        if self.destination.directory is not None:
            return 0
        try:
            if room.is_in_memory(tempfile.gettempdir()):  # Files there would free nothing.
                return float("inf")
        except OSError:  # No directory is writable.
            return float("inf")
        return 0 if self._is_first else room.memory_room()

    def _in_a_file(self, members: list[Any]) -> list[Any]:
        found = _movable(members)
        copies = copy_to_file([x[0].untyped_storage() for x in found], self.destination)
        if copies is None:
            return members
        moved: dict[int, Tensor] = {}
        for tensors, storage in zip(found, copies, strict=True):
            moved |= storages.in_storage(tensors, storage)
        return storages.replaced(members, moved)


def _movable(batch: Any) -> list[list[Tensor]]:
    return [
        tensors
        for tensors in storages.by_storage(batch)
        if tensors[0].untyped_storage().nbytes() >= _LEAST_STORAGE
        and storages.fill_their_storage(tensors)
    ]
