"""How much of a device, of host memory and of the disk this process may take."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil
import torch

from gradcache._errors import UsageError

PROC = Path("/proc")
CGROUP = Path("/sys/fs/cgroup")
MEMORY_SHARE = 0.5  # The rest is for the model, the data loaders and other programs.
DEVICE_SHARE = 0.75  # The rest is for the loss, and for the temporaries of a backward pass.
DISK_SHARE = 0.9


def memory_budget() -> int:
    available = min([psutil.virtual_memory().available, *_cgroup_headroom()])
    return int(max(available, 0) * MEMORY_SHARE) // _local_ranks()


def free_bytes(device: torch.device | None) -> int:
    """What torch can still allocate on a device, including what its allocator has cached."""
    if device is None or device.type == "cpu":
        return memory_budget()
    module = torch.get_device_module(device)
    if device.type == "mps":  # It shares the host's memory, with the offload store too.
        free = module.recommended_max_memory() - module.current_allocated_memory()
        return min(free, memory_budget())
    if not reports_free_bytes(device):
        raise UsageError(f"{device} does not report its free memory. Give `memory` in bytes.")
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return _unreserved(device) + cached


def spare_bytes(device: torch.device | None, weights: Iterable[torch.Tensor]) -> int:
    """What activations may take of the free memory, in which the gradients must fit too."""
    gradients = sum(x.nbytes for x in weights if x.requires_grad and x.grad is None)
    return max(0, int(DEVICE_SHARE * (free_bytes(device) - gradients)))


def has_own_memory(device: torch.device | None) -> bool:
    """Whether it has memory apart from the host's, and can say how much of that is free."""
    return device is not None and device.type not in ("cpu", "mps") and reports_free_bytes(device)


def _unreserved(device: torch.device) -> int:
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    if device.type != "cuda":
        return free
    allowed = int(total * module.get_per_process_memory_fraction(device))
    return max(0, min(free, allowed - module.memory_reserved(device)))


def reports_free_bytes(device: torch.device) -> bool:
    return device.type in ("cpu", "mps") or hasattr(torch.get_device_module(device), "mem_get_info")


def unreserved_bytes(device: torch.device) -> int:
    """What can be taken between two micro-batches, without the cache that the next one needs."""
    if device.type in ("cpu", "mps"):
        return free_bytes(device)
    if not reports_free_bytes(device):
        return 0
    return int(DEVICE_SHARE * _unreserved(device))


def disk_budget(directory: str) -> int:
    return int(free_disk(directory) * DISK_SHARE) // _local_ranks()


def free_disk(directory: str) -> int:
    try:
        return shutil.disk_usage(directory).free
    except OSError:
        return 0


def is_in_memory(directory: str) -> bool:
    """Whether files there take host memory, as they do in `/tmp` on many systems."""
    path = Path(directory).resolve()
    mounts = [x for x in psutil.disk_partitions(all=True) if path.is_relative_to(x.mountpoint)]
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return deepest is not None and deepest.fstype in ("tmpfs", "ramfs", "devtmpfs")


def _local_ranks() -> int:
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1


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
