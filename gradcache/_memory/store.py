"""The offload store: where tensors wait, in spare device memory, in host memory or in a file."""

import errno
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from gradcache._errors import StorageError, UsageError
from gradcache._memory import bus, limits
from gradcache._memory.bus import PINNED_BYTES, PINNED_COUNT
from gradcache._memory.files import Files, about_to_use
from gradcache._tensors import is_plain

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Stored:
    """A tensor that waits in the store. Dropping this frees its memory or its part of a file."""

    def __init__(self, store: "OffloadStore") -> None:
        self._store = store
        self._content: Tensor | bus.Download | None = None
        self._landing: Callable[[Tensor], None] | None = None  # Takes a download when it is done.
        self._charge = self._device_charge = 0  # The host and device memory that it counts for.

    def load(self) -> Tensor:
        """The tensor, wherever it waits. It is the store's own, and is not copied."""
        about_to_use(self.place.nbytes if is_plain(self.place) else 0)
        return self.place

    @property
    def place(self) -> Tensor:
        self.land()
        if not isinstance(self._content, Tensor):
            raise UsageError("The offload store is closed. Load tensors before closing it.")
        return self._content

    def load_to(self, device: torch.device) -> Tensor:
        return self._store.uploads.to(device, self.load())

    def land(self) -> None:
        """Move a download out of pinned memory, which is scarce."""
        if not isinstance(self._content, bus.Download):
            return
        if self._landing is None:
            self._store._place(self, self._content.wait(), self._content.nbytes, copy=True)
        else:
            self._landing(self._content.wait())
            self._hold(None)

    def _hold(self, content: Tensor | bus.Download | None, host: int = 0, device: int = 0) -> None:
        self._store._held += host - self._charge
        self._store._device_budget -= device - self._device_charge
        self._content, self._charge, self._device_charge = content, host, device

    def __del__(self) -> None:
        self._hold(None)


class OffloadStore:
    """Keeps tensors until they are needed: off the device, unless it was allowed room there.

    Args:
        offload: `"auto"` for host memory while there is room, and then a temporary file. Or a
            directory, for a file there from the start.
    """

    def __init__(self, offload: str | os.PathLike[str]) -> None:
        self._expected = 0  # The bytes that the whole step needs, for the message of a full disk.
        self.is_automatic = isinstance(offload, str) and offload == "auto"
        self._held = 0  # Bytes of host memory, pinned or not.
        self._device_budget = 0  # The bytes that it may still take on the device.
        self._closed = False
        self._files = Files()
        # Weak references, so that the caller alone decides how long a tensor stays.
        self._stored: weakref.WeakSet[Stored] = weakref.WeakSet()
        self._arriving: deque[tuple[weakref.ref[Stored], int]] = deque()
        self._pinned = 0
        self.uploads = bus.Uploads()
        if not self.is_automatic:
            self._open_in(offload)

    def lead(self, files: Files) -> None:
        """Have a `group` put its later files in the directory that this step was given."""
        if not self.is_automatic:
            files.move_to(self.directory)

    def allow_on_device(self, size: int) -> None:
        self._device_budget += size

    def leave_device(self) -> None:
        """Drop what waits on the device, and allow nothing more there."""
        for stored in list(self._stored):
            if stored._device_charge:
                stored._hold(None)
        self._device_budget = 0

    def put(self, tensor: Tensor, compact: bool = True, may_stay: bool = False) -> Stored:
        """Keep a detached tensor, to which nobody writes from now on.

        With `compact`, a small view is copied, so that it does not keep a large storage alive.
        With `may_stay`, the tensor stays on its device if the store has room there.
        """
        stored = self._new()
        if not is_plain(tensor):
            stored._hold(tensor.cpu())
            return stored
        size, copy = _footprint(tensor, compact)
        if may_stay and size <= self._device_budget:
            stored._hold(tensor.clone() if copy else tensor, device=size)
        elif bus.has_pinned_copies(tensor.device):
            return self.download(tensor)
        else:
            host = tensor if bus.shares_host_memory(tensor.device) else tensor.cpu()
            self._place(stored, host, *_footprint(host, compact))
        self._land_oldest()
        return stored

    def download(self, tensor: Tensor, landing: Callable[[Tensor], None] | None = None) -> Stored:
        """Start a copy from the device. It ends up with `landing`, or else in the result."""
        stored = self._new()
        stored._hold(bus.Download(tensor), 0 if landing else tensor.nbytes)
        stored._landing = landing
        self._arriving.append((weakref.ref(stored), tensor.nbytes))
        self._pinned += tensor.nbytes
        self._land_oldest()
        return stored

    def reserve(self, form: Tensor, device: torch.device) -> Stored:
        """A place for a tensor like `form` from `device`, as near to that as there is room."""
        stored, size = self._new(), form.nbytes
        empty = partial(torch.empty_strided, form.shape, form.stride(), dtype=form.dtype)
        if size <= self._device_budget:
            stored._hold(empty(device=device), device=size)
        elif not size or self._held + size <= self._memory_budget:
            stored._hold(empty(device=device if bus.shares_host_memory(device) else "cpu"), size)
        else:
            stored._hold(self._in_a_file(form))
        return stored

    def _new(self) -> Stored:
        if self._closed:
            raise UsageError("The offload store is closed. Make a new one.")
        self._stored.add(stored := Stored(self))
        return stored

    def expect(self, size: int) -> None:
        """Note that this many more bytes will come."""
        self._expected += size

    def room(self) -> int:
        """The bytes that can still be put off the device."""
        disk = limits.disk_budget(self.directory)
        if limits.is_in_memory(self.directory):
            disk = 0 if self.is_automatic else min(disk, limits.memory_budget())
        return max(self._memory_budget - self._held + disk, 0)

    def host_budget(self) -> int:
        """The part of `room` that is host memory."""
        return max(self._memory_budget - self._held, 0)

    def close(self) -> None:
        """Free everything, including the tensors whose `Stored` is still around."""
        self._closed = True
        for stored in list(self._stored):
            stored._hold(None)
        self._arriving.clear()
        self._pinned = 0

    @cached_property
    def _memory_budget(self) -> int:
        return limits.memory_budget() if self.is_automatic else 0

    @cached_property
    def directory(self) -> str:
        try:
            return tempfile.gettempdir()
        except OSError:  # None is writable, which matters only once memory runs out.
            return os.environ.get("TMPDIR", "/tmp")

    def _open_in(self, offload: str | os.PathLike[str]) -> None:
        if not isinstance(offload, (str, os.PathLike)) or not os.fspath(offload):
            raise UsageError(f'`offload` must be "auto" or a directory, but is {offload!r}.')
        self.directory = os.path.abspath(os.path.expanduser(os.fsdecode(offload)))
        try:
            os.makedirs(self.directory, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _FULL:
                raise self._failure(error, 0) from error
            reason = "it is not a directory" if isinstance(error, FileExistsError) else error
            raise UsageError(
                f"`offload` cannot keep files in {self.directory!r}: {reason}. "
                'Pass a directory that you can write to, or "auto".'
            ) from error

    def _place(self, stored: Stored, host: Tensor, size: int, copy: bool) -> None:
        """Give a host tensor its lasting place: `size` bytes of memory, or else the file."""
        if not host.numel() or self._held - stored._charge + size <= self._memory_budget:
            stored._hold(host.clone() if copy else host, size)
        else:
            self._files.about_to_take_over(host.nbytes)
            stored._hold(self._in_a_file(torch.empty_like(host, device="meta")).copy_(host))

    def _in_a_file(self, form: Tensor) -> Tensor:
        try:
            self._files.move_to(self.directory)
            return self._files.empty_like(form)
        except OSError as error:
            raise self._failure(error, form.nbytes) from error

    def _land_oldest(self) -> None:
        while self._arriving:
            reference, size = self._arriving[0]
            stored = reference()
            if stored is not None and isinstance(stored._content, bus.Download):
                crowded = self._pinned > PINNED_BYTES and len(self._arriving) > PINNED_COUNT
                if not (crowded or stored._content.done()):
                    return
                stored.land()
            self._arriving.popleft()
            self._pinned -= size

    def _failure(self, error: OSError, size: int) -> StorageError:
        written = self._files.size()
        needed = max(self._expected, self._held + written + size)
        if error.errno in _FULL:
            remedy = "Free some space or raise the quota or file size limit, use a smaller batch,"
        else:
            remedy = "Check that disk,"
        return StorageError(
            error.errno,
            f"Could not keep activations in {self.directory!r}: {error.strerror}. The step needs "
            f"at least {in_units(needed)}; {in_units(written)} are written there and "
            f"{in_units(limits.free_disk(self.directory))} are free. "
            f"{remedy} or pass `offload=` a directory on another disk.",
        )


def _footprint(tensor: Tensor, compact: bool) -> tuple[int, bool]:
    """The bytes that keeping this tensor takes, and whether that is as a copy."""
    behind = tensor.untyped_storage().nbytes()
    copy = compact and behind > 2 * tensor.nbytes
    return behind if compact and not copy else min(behind, tensor.nbytes), copy


def in_units(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
