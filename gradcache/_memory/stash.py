"""The stash: where tensors wait off the device, in host memory or in a file."""

import errno
import os
import tempfile
import weakref
from collections import deque
from functools import cached_property

from torch import Tensor

from gradcache._errors import StorageError, UsageError
from gradcache._memory import download, room
from gradcache._memory.download import PINNED_BYTES, PINNED_COUNT
from gradcache._memory.file import File, Record
from gradcache._torch.tensors import is_plain

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Stored:
    """A tensor that waits in a stash. Dropping this frees its memory or its part of the file."""

    def __init__(self, stash: "Stash") -> None:
        self._stash = stash
        self._content: Tensor | Record | download.Download | None = None
        self._charge = 0  # The host memory that it counts for.

    def load(self) -> Tensor:
        """The tensor, in host memory. It may be the stash's own copy, so do not write to it."""
        self._stash._land(self)
        if isinstance(self._content, Tensor):
            return self._content
        if not isinstance(self._content, Record):
            raise UsageError("The stash is closed. Load tensors before closing it.")
        try:
            return self._content.read()
        except OSError as error:
            raise self._stash._failure(error, 0) from error

    def prefetch(self) -> None:
        """Hint that `load` comes soon, so that the system reads ahead."""
        if isinstance(self._content, Record):
            self._content.prefetch()

    def _hold(self, content: Tensor | Record | download.Download | None, charge: int = 0) -> None:
        self._stash._held += charge - self._charge
        self._content, self._charge = content, charge

    def __del__(self) -> None:
        self._stash._held -= self._charge


class Stash:
    """Keeps tensors off the device until they are needed.

    Args:
        offload: `"auto"` for host memory while there is room, and then a temporary file. Or a
            directory, for a file there from the start.
    """

    def __init__(self, offload: str | os.PathLike[str]) -> None:
        self._expected = 0  # The bytes that the whole step needs, for the message of a full disk.
        self._auto = isinstance(offload, str) and offload == "auto"
        self._held = 0  # Bytes of host memory, pinned or not.
        self._closed = False
        self._file: File | None = None
        # Weak references, so that the caller alone decides how long a tensor stays.
        self._stored: weakref.WeakSet[Stored] = weakref.WeakSet()
        self._arriving: deque[tuple[weakref.ref[Stored], int]] = deque()
        self._pinned = 0
        if not self._auto:
            self._open_in(offload)

    def put(self, tensor: Tensor, compact: bool = True) -> Stored:
        """Keep a detached tensor, to which nobody writes from now on.

        With `compact`, a small view is copied, so that it does not keep a large storage alive.
        """
        if self._closed:
            raise UsageError("The stash is closed. Make a new one.")
        stored = Stored(self)
        self._stored.add(stored)
        if not is_plain(tensor):
            stored._hold(tensor.cpu())
        elif download.can_download(tensor.device):
            stored._hold(download.Download(tensor), tensor.nbytes)
            self._arriving.append((weakref.ref(stored), tensor.nbytes))
            self._pinned += tensor.nbytes
        else:
            host = tensor if download.shares_host_memory(tensor.device) else tensor.cpu()
            behind = host.untyped_storage().nbytes()
            copy = compact and behind > 2 * host.nbytes
            size = behind if compact and not copy else min(behind, host.nbytes)
            self._place(stored, host, size, copy)
        self._land_oldest()
        return stored

    def expect(self, size: int) -> None:
        """Note that this many more bytes will come."""
        self._expected += size

    def room(self) -> int:
        """The bytes that can still be put."""
        spare = self._file.spare() if self._file else 0
        disk = room.disk_room(self._directory)
        if room.is_in_memory(self._directory):
            disk = 0 if self._auto else min(disk, room.memory_room())
        return max(self._memory_budget - self._held + disk + spare, 0)

    def close(self) -> None:
        """Free everything, including the tensors whose `Stored` is still around."""
        self._closed = True
        if self._file is not None:
            self._file.close()
            self._file = None
        for stored in list(self._stored):
            stored._hold(None)
        self._arriving.clear()
        self._pinned = 0

    @cached_property
    def _memory_budget(self) -> int:
        return room.memory_room() if self._auto else 0

    @cached_property
    def _directory(self) -> str:
        try:
            return tempfile.gettempdir()
        except OSError:  # None is writable, which matters only once memory runs out.
            return os.environ.get("TMPDIR", "/tmp")

    def _open_in(self, offload: str | os.PathLike[str]) -> None:
        if not isinstance(offload, (str, os.PathLike)) or not os.fspath(offload):
            raise UsageError(f'`offload` must be "auto" or a directory, but is {offload!r}.')
        self._directory = os.path.abspath(os.path.expanduser(os.fsdecode(offload)))
        try:
            os.makedirs(self._directory, exist_ok=True)
            self._file = File(self._directory)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _FULL:
                raise self._failure(error, 0) from error
            reason = "it is not a directory" if isinstance(error, FileExistsError) else error
            raise UsageError(
                f"`offload` cannot keep files in {self._directory!r}: {reason}. "
                'Pass a directory that you can write to, or "auto".'
            ) from error

    def _place(self, stored: Stored, host: Tensor, size: int, copy: bool) -> None:
        """Give a host tensor its lasting place: `size` bytes of memory, or else the file."""
        if not host.numel() or self._held - stored._charge + size <= self._memory_budget:
            stored._hold(host.clone() if copy else host, size)
            return
        try:
            self._file = self._file or File(self._directory)
            stored._hold(self._file.write(host.cpu()))
        except OSError as error:
            raise self._failure(error, host.nbytes) from error

    def _land(self, stored: Stored) -> None:
        """Move a download out of pinned memory, which is scarce."""
        if isinstance(stored._content, download.Download):
            self._place(stored, stored._content.wait(), stored._content.nbytes, copy=True)

    def _land_oldest(self) -> None:
        while self._arriving:
            reference, size = self._arriving[0]
            stored = reference()
            if stored is not None and isinstance(stored._content, download.Download):
                crowded = self._pinned > PINNED_BYTES and len(self._arriving) > PINNED_COUNT
                if not (crowded or stored._content.done()):
                    return
                self._land(stored)
            self._arriving.popleft()
            self._pinned -= size

    def _failure(self, error: OSError, size: int) -> StorageError:
        written = self._file.used() if self._file else 0
        needed = max(self._expected, self._held + written + size)
        if error.errno in _FULL:
            remedy = "Free some space or raise the quota or file size limit, use a smaller batch,"
        else:
            remedy = "Check that disk,"
        return StorageError(
            error.errno,
            f"Could not keep activations in {self._directory!r}: {error.strerror}. The step needs "
            f"at least {_in_units(needed)}; {_in_units(written)} are written there and "
            f"{_in_units(room.free_disk(self._directory))} are free. "
            f"{remedy} or pass `offload=` a directory on another disk.",
        )


def _in_units(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
