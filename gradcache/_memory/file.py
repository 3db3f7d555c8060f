"""One anonymous file that holds many tensors."""

import ctypes
import errno
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from gradcache._memory.space import Space
from gradcache._torch.tensors import packed

_WORTH_A_HINT = 2**26  # Bytes. A smaller record is unlikely to have left the system's cache.
_MOST_AT_ONCE = 2**30  # Some systems refuse to move 2 GiB in one call.
_Window = ctypes.c_ubyte * _MOST_AT_ONCE

Piece = int | slice  # An index along a tensor's first dimension.


class File:
    """A private file without a name, which the system reclaims however the process ends.

    Bytes go straight between a tensor and the system's cache. Mapping the file instead would count
    as resident memory, and would turn a full disk into a crash.
    """

    def __init__(self, directory: str) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, prefix="gradcache-", dir=directory)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._space = Space()
        self._dropped: deque[tuple[int, int]] = deque()

    def spare(self) -> int:
        """The bytes inside the file that wait to be used again."""
        return self._space.end - self._space.used

    def used(self) -> int:
        return self._space.used

    def write(self, tensor: Tensor) -> "Record":
        tensor = packed(tensor)
        record = self.reserve(tensor)
        try:
            self.write_from(tensor, record.start)
        except BaseException:
            del record  # The traceback would keep its range taken.
            raise
        return record

    def reserve(self, like: Tensor) -> "Record":
        """Room for a tensor with this one's shape, dtype and dense strides."""
        self._reclaim()
        with self._lock:
            return Record(self, self._space.take(like.nbytes), like)

    def write_from(self, tensor: Tensor, start: int) -> None:
        self._move(self._file.write, tensor, start, errno.ENOSPC)

    def read_into(self, tensor: Tensor, start: int) -> None:
        self._move(self._file.readinto, tensor, start, errno.EIO)

    def prefetch(self, start: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # It is only a hint.
                os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_WILLNEED)

    def release(self, start: int, size: int) -> None:
        self._dropped.append((start, size))
        self._reclaim()

    def close(self) -> None:
        with self._lock:
            self._truncate(0)  # A forked data loader may keep the file open for much longer.
            self._close()

    def _move(
        self, call: Callable[[memoryview], int | None], tensor: Tensor, start: int, stalled: int
    ) -> None:
        """Read or write all of a packed tensor's bytes, however few each call takes."""
        address, left = tensor.data_ptr(), tensor.nbytes
        with self._lock:
            self._file.seek(start)
            while left:
                count = call(memoryview(_Window.from_address(address))[:left])
                if not count:
                    raise OSError(stalled, os.strerror(stalled))
                address, left = address + count, left - count
        self._reclaim()

    def _reclaim(self) -> None:
        # The garbage collector may drop a record while this very thread holds the lock. Waiting
        # would never end, so that range stays in the queue for the next call.
        while self._dropped and not self._lock.locked():
            with self._lock:
                end = self._space.end
                while self._dropped:
                    self._space.give_back(*self._dropped.popleft())
                if self._space.end < end:
                    self._truncate(self._space.end)

    def _truncate(self, size: int) -> None:
        # A forked child that drops its copies of the records must leave the parent's data alone.
        if not self._file.closed and os.getpid() == self._owner:
            with suppress(OSError):  # At worst the space comes back when the file is closed.
                self._file.truncate(size)


class Record:
    """One tensor in a file. Its range is free again as soon as this is dropped."""

    def __init__(self, file: File, start: int, tensor: Tensor) -> None:
        self._file, self.start, self._size = file, start, tensor.nbytes
        self._shape, self._strides, self._dtype = tensor.shape, tensor.stride(), tensor.dtype

    def read(self, piece: Piece | None = None) -> Tensor:
        """All of the tensor, or a piece of one whose first dimension is outermost in memory."""
        start, shape, strides = self._locate(piece)
        tensor = torch.empty_strided(shape, strides, dtype=self._dtype, device="cpu")
        self._file.read_into(tensor, start)
        if piece is not None and self._size >= _WORTH_A_HINT:  # The next piece usually follows.
            self._file.prefetch(start + tensor.nbytes, tensor.nbytes)
        return tensor

    def write(self, piece: Piece, tensor: Tensor) -> None:
        start, shape, strides = self._locate(piece)
        if not (tensor.is_cpu and tensor.stride() == strides):
            laid_out = torch.empty_strided(shape, strides, dtype=self._dtype, device="cpu")
            tensor = laid_out.copy_(tensor)
        self._file.write_from(packed(tensor), start)

    def prefetch(self) -> None:
        self._file.prefetch(self.start, self._size)

    def _locate(self, piece: Piece | None) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Where a piece starts in the file, and its shape and strides."""
        if piece is None:
            return self.start, self._shape, self._strides
        row = self._size // self._shape[0]
        if isinstance(piece, int):
            return self.start + piece * row, self._shape[1:], self._strides[1:]
        shape = piece.stop - piece.start, *self._shape[1:]
        return self.start + piece.start * row, shape, self._strides

    def __del__(self) -> None:
        self._file.release(self.start, self._size)
