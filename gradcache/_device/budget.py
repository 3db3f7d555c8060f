"""`memory=`: the graphs that are kept from the first pass, and so need no replay."""

import functools
import re
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradcache._errors import UsageError
from gradcache._model.graphs import Graph, clock, storage_key
from gradcache._stash.room import memory_room

_UNITS = {"b": 1, **{f"{p}b": 1000**n for n, p in enumerate("kmgt", 1)}}
_UNITS |= {f"{p}ib": 1024**n for n, p in enumerate("kmgt", 1)}
_AUTO_SHARE = 0.75  # The rest is for the loss, and for the temporaries of a backward pass.
_MEASUREMENTS = 2  # Of each kind of graph. The second shows what it shares with the first.


class Budget:
    """Keeps the newest graphs that fit. With no budget, that is the last one alone.

    Dropping the oldest means that what is replayed is the start of a stream, in order.
    """

    def __init__(
        self, limit: int | None, resident: Iterable[Tensor], device: torch.device | None
    ) -> None:
        self.limit, self._device = limit, device
        self.largest = 0  # The most bytes that one graph has held.
        self._resident = {storage_key(t) for t in resident} if limit is not None else set()
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}
        self._measurements: Counter[Hashable] = Counter()
        # The storages of the graph measured last. A weak reference keeps a key from being reused.
        self._previous: dict[int, tuple[StorageWeakRef, int]] = {}
        self._previous_key: Hashable = None
        self._shared: dict[int, tuple[StorageWeakRef, int]] = {}
        self._held = self._clock = self._grown = self._elements = 0
        self._allocated: int | None = None
        self._density = 0.0

    def make_room(self, kind: Hashable = None, elements: int = 0) -> None:
        """Drop graphs until the next will fit. Graphs of one `kind` have one size.

        A new kind is taken to be like the last, in proportion to its input's `elements`.
        """
        if self.limit is None:
            self._kept.clear()
            return
        guess = int(self._density * elements) or self.largest
        self._drop(self.limit - self._sizes.get(kind, guess), spare=0)
        self._elements, self._clock, self._grown = elements, clock(), 0
        is_known = self._measurements[kind] >= _MEASUREMENTS  # Asking the allocator is slow.
        self._allocated = None if is_known else _allocated(self._device)

    def end_forward(self) -> None:
        """The allocator also sees what checkpointing and extensions hold out of sight."""
        if self._allocated is not None:
            self._grown = _allocated(self._device) - self._allocated

    def keep(self, key: Hashable, payload: Any, roots: list[Any], kind: Hashable) -> None:
        """Keep `payload`, which holds the graph made since `make_room`."""
        size = 0
        if self.limit is not None:
            exact_kind = kind, clock() - self._clock  # The model may have taken another path.
            if self._measurements[exact_kind] < _MEASUREMENTS:
                self._measurements.update([kind, exact_kind])
                self._sizes[exact_kind] = max(self._measure(key, roots), self._grown)
            size = self._sizes[kind] = self._sizes[exact_kind]
            self.largest = max(self.largest, size)
            self._density = size / self._elements if self._elements else 0.0
        self._kept[key] = payload, size
        self._held += size
        self._drop(self.limit or 0, spare=1)

    def _drop(self, limit: int, spare: int) -> None:
        while len(self._kept) > spare and self._held > limit:
            self._held -= self._kept.popitem(last=False)[1][1]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def pop(self, key: Hashable) -> Any:
        payload, size = self._kept.pop(key)
        self._held -= size
        return payload

    def clear(self) -> None:
        self._kept.clear()
        self._held = sum(size for _, size in self._shared.values())

    def _measure(self, key: Hashable, roots: list[Any]) -> int:
        """The bytes that this graph alone keeps alive.

        A storage that the graph before holds too, such as autocast's copy of a weight, is shared.
        It is charged to the budget once, and no longer to that graph.
        """
        tensors = (*roots, *(x for node in Graph(roots, 0).nodes for x in _saved(node)))
        own = {
            address: (StorageWeakRef(tensor.untyped_storage()), _bytes_held(tensor))
            for tensor in tensors
            if type(tensor) is Tensor and tensor.layout == torch.strided
            if (address := storage_key(tensor)) not in self._resident
            and address not in self._shared
        }
        shared = {address: own.pop(address) for address in own.keys() & self._previous.keys()}
        if size := sum(size for _, size in shared.values()):
            self._shared |= shared
            self._held += size
            if self._previous_key in self._kept:
                payload, charged = self._kept[self._previous_key]
                self._kept[self._previous_key] = payload, max(charged - size, 0)
                self._held -= min(charged, size)
        self._previous, self._previous_key = own, key
        return sum(size for _, size in own.values())


def parse_memory(memory: Any, device: torch.device | None, leaves: Iterable[Tensor]) -> int | None:
    if memory is None:
        return None
    if memory == "auto":
        gradients = sum(leaf.nbytes for leaf in leaves if leaf.requires_grad and leaf.grad is None)
        return max(0, int(_AUTO_SHARE * (free_bytes(device) - gradients)))
    match = (
        re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", memory.strip().lower())
        if isinstance(memory, str)
        else None
    )
    if match and match[2] in _UNITS:
        return int(float(match[1]) * _UNITS[match[2]])
    is_number = isinstance(memory, Real) and not isinstance(memory, bool)
    if is_number and (memory == 0 or memory >= 1):
        return int(min(float(memory), 2**62))
    raise UsageError(
        f'`memory` must be a number of bytes, a size such as "6GiB", "auto" or None, '
        f"not {memory!r}."
    )


def free_bytes(device: torch.device | None) -> int:
    """What torch can still allocate on a device, including what its allocator has cached."""
    if device is None or device.type == "cpu":
        return memory_room()
    module = torch.get_device_module(device)
    if device.type == "mps":  # It shares the host's memory, with the stash too.
        free = module.recommended_max_memory() - module.current_allocated_memory()
        return min(free, memory_room())
    if not reports_free_bytes(device):
        raise UsageError(f"{device} does not report its free memory. Give `memory` in bytes.")
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return module.mem_get_info(device)[0] + cached


def reports_free_bytes(device: torch.device) -> bool:
    return device.type in ("cpu", "mps") or hasattr(torch.get_device_module(device), "mem_get_info")


def unreserved_bytes(device: torch.device) -> int:
    """What can be taken between two micro-batches, without the cache that the next one needs."""
    if device.type in ("cpu", "mps"):
        return free_bytes(device)
    if not reports_free_bytes(device):
        return 0
    return int(_AUTO_SHARE * torch.get_device_module(device).mem_get_info(device)[0])


def _allocated(device: torch.device | None) -> int:
    return torch.cuda.memory_allocated(device) if device and device.type == "cuda" else 0


def _bytes_held(tensor: Tensor) -> int:
    """A view holds its base, but a slice of the user's data is not why that exists."""
    is_slice_of_data = tensor._base is not None and tensor._base.grad_fn is None
    return tensor.nbytes if is_slice_of_data else tensor.untyped_storage().nbytes()


def _saved(node: Any) -> Iterator[Any]:
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        with suppress(RuntimeError):  # A tensor that was overwritten is the backward's to report.
            raw = getattr(node, f"_raw_saved_{name}")
            raws = raw if isinstance(raw, tuple) else [raw]
            # Unpacking under a hook would set off a checkpoint's recomputation.
            if all(getattr(each, "unpack_hook", None) is None for each in raws):
                saved = getattr(
                    node, "saved_tensors" if hasattr(node, "apply") else f"_saved_{name}"
                )
                yield from saved if isinstance(saved, tuple) else [saved]


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [
        name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")
    ]
