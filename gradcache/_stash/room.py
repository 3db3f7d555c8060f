"""How much host memory and disk this process may take."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
CGROUP = Path("/sys/fs/cgroup")
MEMORY_SHARE = 0.5  # The rest is for the model, the data loaders and other programs.
DISK_SHARE = 0.9
ASSUMED_MEMORY = 2**31  # Where the system will not say.


def memory_room() -> int:
    available = min([_available_memory(), *_cgroup_headroom()])
    return int(max(available, 0) * MEMORY_SHARE) // _local_ranks()


def disk_room(directory: str) -> int:
    return int(free_disk(directory) * DISK_SHARE) // _local_ranks()


def free_disk(directory: str) -> int:
    try:
        return shutil.disk_usage(directory).free
    except OSError:
        return 0


def is_in_memory(directory: str) -> bool:
    """Whether files there take host memory, as they do in `/tmp` on many systems."""
    path, deepest, kind = Path(directory).resolve(), 0, ""
    for line in _read(PROC / "self/mounts").splitlines():
        _, name, filesystem, *_ = line.split(" ")
        mount = Path(name.replace(r"\040", " "))
        if len(mount.parts) >= deepest and path.is_relative_to(mount):
            deepest, kind = len(mount.parts), filesystem
    return kind in ("tmpfs", "ramfs", "devtmpfs")


def _local_ranks() -> int:
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1


def _available_memory() -> int:
    if (kibibytes := _field(PROC / "meminfo", "MemAvailable:")) is not None:
        return kibibytes * 1024
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size.
        known = ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2] if known else ASSUMED_MEMORY
    with suppress(ValueError, OSError):  # macOS tells only the total: take half to be in use.
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            return pages * os.sysconf("SC_PAGE_SIZE") // 2
    return ASSUMED_MEMORY


def _cgroup_headroom() -> Iterator[int]:
    """What is left under each limit on this process's control group and those above it."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2.
            root, limits = CGROUP, ["memory.max", "memory.high"]
            usage, cache = "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            root, limits = CGROUP / "memory", ["memory.limit_in_bytes"]
            usage, cache = "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            for limit in (_number(folder / file) for file in limits):
                if limit is not None:
                    reclaimable = _field(folder / "memory.stat", cache) or 0
                    yield limit - (_number(folder / usage) or 0) + reclaimable


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None


def _field(path: Path, name: str) -> int | None:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
