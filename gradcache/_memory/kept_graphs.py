"""`memory=`: the graphs that are kept from the first pass, and so need no replay."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradcache import _cudagraphs
from gradcache._compat import base, next_sequence_number, saved_tensors, storage_key
from gradcache._errors import UsageError
from gradcache._graphs import Graph
from gradcache._memory.limits import spare_bytes
from gradcache._tensors import is_plain

_UNITS = {"b": 1, **{f"{p}b": 1000**n for n, p in enumerate("kmgt", 1)}}
_UNITS |= {f"{p}ib": 1024**n for n, p in enumerate("kmgt", 1)}
_MEASUREMENTS = 2  # Of each kind of graph. The second shows what it shares with the first.


class KeptGraphs:
    """Keeps the newest graphs that fit in `limit` bytes. With no limit, that is the last one alone.

    Dropping the oldest means that what is replayed is the start of a stream, in order. `resident`
    tensors exist anyway, and are not counted. Once a forward `writes_weights`, the next one would
    spoil any graph that is kept, so the limit no longer applies. A graph that `needs_replay` is
    dropped with all before it.
    """

    def __init__(
        self,
        limit: int | None,
        resident: Iterable[Tensor],
        device: torch.device | None,
        keeps_any: bool,
        writes_weights: Callable[[], object],
        needs_replay: Callable[[], bool],
    ) -> None:
        self._needs_replay = needs_replay
        self._limit, self._device = limit if keeps_any else None, device
        self._keeps_any, self._writes_weights = keeps_any, writes_weights
        self.largest = 0  # The most bytes that one graph has held.
        self._resident = {storage_key(t) for t in resident} if limit is not None else set()
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}
        self._measurements: Counter[Hashable] = Counter()
        # The storages of the graph measured last. A weak reference keeps a key from being reused.
        self._previous: dict[int, tuple[StorageWeakRef, int]] = {}
        self._previous_key: Hashable = None
        self._shared: dict[int, tuple[StorageWeakRef, int]] = {}
        self._held = self._began = self._elements = 0
        self._allocated: int | None = None
        self._density = 0.0

    def make_room(self, kind: Hashable = None, elements: int = 0) -> None:
        """Drop graphs until the next will fit. Graphs of one `kind` have one size.

        A new kind is taken to be like the last, in proportion to its input's `elements`.
        """
        if self._limit is None:
            self._kept.clear()
            return
        if _cudagraphs.in_use():  # torch would record a CUDA graph for each graph that is kept.
            self.clear()
        guess = int(self._density * elements) or self.largest
        self._drop(self._limit - self._sizes.get(kind, guess), spare=0)
        self._elements, self._began = elements, next_sequence_number()
        is_known = self._measurements[kind] >= _MEASUREMENTS  # Asking the allocator is slow.
        self._allocated = None if is_known else _allocated(self._device)

    def keep(self, key: Hashable, payload: Any, roots: list[Any], kind: Hashable) -> None:
        """Keep `payload`, which holds the graph from `roots` that was made since `make_room`."""
        if not self._keeps_any:
            return
        if self._needs_replay():
            self.clear()
            return
        size = 0
        if self._limit is not None:
            exact_kind = (
                kind,
                next_sequence_number() - self._began,
            )  # The model may have taken another path.
            if self._measurements[exact_kind] < _MEASUREMENTS:
                self._measurements.update([kind, exact_kind])
                # The allocator also sees what checkpointing and extensions hold out of sight.
                grown = 0 if self._allocated is None else _allocated(self._device) - self._allocated
                self._sizes[exact_kind] = max(self._measure(key, roots), grown)
                if self._writes_weights():
                    self._limit = None
                    self._kept.clear()
            size = self._sizes[kind] = self._sizes[exact_kind]
            self.largest = max(self.largest, size)
            self._density = size / self._elements if self._elements else 0.0
        self._kept[key] = payload, size
        if size:
            self._held += size
            self._drop(self._limit or 0, spare=1)

    @property
    def limit(self) -> int:
        return self._limit or 0

    def set_aside(self, size: int) -> None:
        """Give this many bytes of the limit to another use, or take them back if it is negative."""
        if self._limit is not None:
            self._limit -= size
            self._drop(self._limit, spare=0)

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
        tensors = (*roots, *(x for node in Graph(roots, 0).nodes for x in saved_tensors(node)))
        own = {
            address: (StorageWeakRef(tensor.untyped_storage()), _bytes_held(tensor))
            for tensor in tensors
            if is_plain(tensor)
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


def parse_memory(memory: Any, device: torch.device | None, weights: Iterable[Tensor]) -> int | None:
    if memory is None:
        return None
    if memory == "auto":
        return spare_bytes(device, weights)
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


def _allocated(device: torch.device | None) -> int:
    return torch.cuda.memory_allocated(device) if device and device.type == "cuda" else 0


def _bytes_held(tensor: Tensor) -> int:
    """A view holds its base, but a slice of the user's data is not why that exists."""
    is_slice_of_data = base(tensor) is not tensor and base(tensor).grad_fn is None
    return tensor.nbytes if is_slice_of_data else tensor.untyped_storage().nbytes()
