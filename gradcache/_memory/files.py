"""Host memory that is a file, so that ordinary tensors can wait without being resident.

The files have no names, so the system reclaims them however the process ends. Each is mapped into
memory, and lasts as long as any tensor in it.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakSet, ref

import psutil
import torch
from torch import Tensor

from gradcache._compat import as_plain_tensors
from gradcache._tensors import has_host_bytes

_ALIGNMENT = 64  # Bytes, as torch's allocator has it.
_SMALLEST_FILE = 2**20  # Bytes.
_GROWTH = 16  # A file holds a part in this many of all so far, since each takes a file descriptor.
_MOST_RESIDENT = 2**22  # Bytes that are used between two evictions.


class _File(mmap.mmap):
    """One mapped file, of which the first `used` bytes have been handed out."""

    owner: "Files"
    addresses: range
    used = 0


class Files:
    """Hands out memory in files in `directory`, or with None in the temporary directory."""

    def __init__(self, directory: str | None = None) -> None:
        self.directory = directory
        self._latest: Callable[[], _File | None] = lambda: None
        self._untrimmed = 0  # The bytes that it has taken over since the heap was last trimmed.

    def move_to(self, directory: str) -> None:
        if directory != self.directory:
            self.directory, self._latest = directory, lambda: None

    def size(self) -> int:
        return sum(len(file) for file in list(_open) if file.owner is self)

    def about_to_take_over(self, size: int) -> None:
        """For a tensor that is freed once it is in a file. The heap may keep a little of those."""
        about_to_use(size)
        self._untrimmed += size
        if self._untrimmed >= max(_MOST_RESIDENT, self.size() // 128):  # A trim walks all the heap.
            self._untrimmed = 0
            trim_heap()

    def allocate(self, size: int) -> Tensor:
        """This many bytes. If the disk cannot take them, it raises an OSError."""
        file = self._latest()
        if file is None or file.used + size > len(file):
            shared = max(_SMALLEST_FILE, self.size() // _GROWTH)
            if size >= shared // 4:  # With a file of its own, its room is freed as soon as it is.
                file = self._new_file(size)
            else:
                self._latest = ref(file := self._new_file(shared))
        start, file.used = file.used, file.used + size + -size % _ALIGNMENT
        return torch.frombuffer(file, dtype=torch.uint8, count=size, offset=start)

    def empty_like(self, form: Tensor) -> Tensor:
        """`form` is a tensor without gaps between its elements, on any device."""
        values = self.allocate(form.nbytes).view(form.dtype)
        return values.as_strided(form.shape, form.stride()).data  # Not a view, for autograd.

    def _new_file(self, size: int) -> _File:
        with tempfile.TemporaryFile(prefix="gradcache-", dir=self.directory) as handle:
            # A full disk is an error here. In a write through the mapping, it would be a crash.
            zeros = memoryview(bytes(_SMALLEST_FILE))
            handle.writelines(zeros[: size - start] for start in range(0, size, len(zeros)))
            handle.flush()
            file = _File(handle.fileno(), size)
        address = torch.frombuffer(file, dtype=torch.uint8).data_ptr()
        file.owner, file.addresses = self, range(address, address + size)
        _open.add(file)
        return file


_open: WeakSet[_File] = WeakSet()
_used = [0]  # Bytes since the last eviction.


def about_to_use(size: int) -> bool:
    """Now and then, give up all resident pages, and say so. A touch brings one back."""
    _used[0] += size
    if _used[0] < _MOST_RESIDENT:
        return False
    _used[0] = 0
    for file in list(_open):
        with suppress(AttributeError):  # Windows has no such call, and trims by itself.
            file.madvise(mmap.MADV_DONTNEED)
    return True


def trim_heap() -> None:
    """Have the C library return its free pages to the system. This changes none of its settings.

    Small objects that outlive a large tensor settle beside its block. The next tensor of that size
    needs a little more, for alignment, so the heap would grow by every tensor that went to a file.
    """
    with suppress(AttributeError):  # Not every C library can.
        psutil.heap_trim()


def owner_of(items: Iterable[Any]) -> Files | None:
    """Who made the file in which one of these items lies, if any does."""
    if not _open:
        return None
    with as_plain_tensors():
        addresses = [item.data_ptr() for item in items if has_host_bytes(item)]
    return next(
        (file.owner for file in list(_open) for x in addresses if x in file.addresses), None
    )
