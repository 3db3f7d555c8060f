"""Host memory that is a file, so that ordinary tensors can wait without being resident."""

import ctypes
import mmap
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import UntypedStorage

from gradcache._memory import room
from gradcache._memory.stash import Stash
from gradcache._torch.tensors import as_plain_tensors, has_host_bytes

_ALIGNMENT = 64  # Bytes, as torch's allocator has it.
_LEFT_FREE = 2**28  # Bytes of the disk, for other programs.
_RECENT = 64  # Files that are evicted again, since several may be asked for before any is read.
_MOST_STORAGES = 2**15  # Linux allows a process twice as many mappings.


@dataclass
class Destination:
    """The directory that a step was given as `offload=`, for whoever makes its next inputs."""

    directory: str | None = None

    def follow(self, stash: Stash) -> None:
        if not stash.is_automatic:
            self.directory = stash.directory


class MappedFile:
    """A file without a name or a descriptor, which lasts as long as any storage in it.

    The mapping is shared, so a write to a tensor goes to the file, and no eviction can lose it.
    """

    def __init__(self, whole: UntypedStorage, destination: Destination) -> None:
        self._whole, self.destination = whole, destination

    def storage(self, start: int, size: int) -> UntypedStorage:
        address = self._whole.data_ptr() + start
        window: Any = _Window.from_address(address)
        window.file = _files[address] = self  # The storage holds the window, and that this file.
        return torch.frombuffer(window, dtype=torch.uint8, count=size).untyped_storage()

    def evict(self) -> None:
        """Give up the resident pages. They come back from the file when they are next touched."""
        address, size = ctypes.c_void_p(self._whole.data_ptr()), self._whole.nbytes()
        _libc().madvise(address, ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class _Window(ctypes.c_ubyte * min(sys.maxsize, 2**46)):  # type: ignore[misc]
    """The memory from some address on. ctypes would keep a type for each size."""


_files: WeakValueDictionary[int, MappedFile] = WeakValueDictionary()  # By a storage's address.


def copy_to_file(
    storages: Sequence[UntypedStorage], destination: Destination
) -> list[UntypedStorage] | None:
    """Copies of host storages in one new file. None if the system or its disk cannot take them."""
    sizes = [storage.nbytes() for storage in storages]
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    if sys.platform != "linux" or len(_files) > _MOST_STORAGES:
        return None
    try:
        directory = destination.directory or tempfile.gettempdir()
        if total + _LEFT_FREE > room.disk_room(directory):
            return None
        with tempfile.TemporaryFile(prefix="gradcache-", dir=directory) as file:
            # Writing through the mapping would turn a full disk into a crash.
            for storage, start, size in zip(storages, starts, sizes, strict=True):
                file.seek(start)
                file.write(memoryview(_Window.from_address(storage.data_ptr()))[:size])
            file.truncate(total)
            file.flush()
            whole: Any = UntypedStorage.from_file(f"/proc/self/fd/{file.fileno()}", True, total)
    except (OSError, RuntimeError):  # torch reports a failed mapping as a RuntimeError.
        return None
    return list(map(MappedFile(whole, destination).storage, starts, sizes))


def files_of(items: Iterable[Any]) -> set[MappedFile]:
    """The files in which the tensors among these items lie."""
    if not _files:
        return set()
    with as_plain_tensors():
        addresses = [x.untyped_storage().data_ptr() for x in items if has_host_bytes(x)]
    return set(filter(None, map(_files.get, addresses)))


class Residence:
    """Keeps resident only the files that one reader has used last."""

    def __init__(self) -> None:
        self._current: set[MappedFile] = set()
        self._recent: deque[ref[MappedFile]] = deque(maxlen=_RECENT)

    def move_to(self, files: set[MappedFile]) -> None:
        if files != self._current:
            self._recent.extend(map(ref, self._current))
            self._current = files
            for file in {each() for each in self._recent} - files:
                if file is not None:
                    file.evict()
            release_freed_memory()  # The model's copies of its inputs leave gaps in the heap too.


def release_freed_memory() -> None:
    """Have glibc return its free pages to the system. This changes none of its settings.

    Small objects that outlive a large tensor settle beside its block. The next tensor of that size
    needs a little more, for alignment, so the heap would grow by every tensor that was freed.
    """
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(ctypes.c_size_t(0))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
