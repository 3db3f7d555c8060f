"""Micro-batches wait where the user left them, and go to the device one at a time."""

import copy
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, filterfalse, repeat
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from gradcache._compat import is_sole_owner
from gradcache._memory.bus import Uploads, can_upload, has_pinned_copies
from gradcache._tensors import is_plain

_MOST_AHEAD = 2**22  # Bytes. After a larger micro-batch, the next is not loaded ahead.


class Waiting(Protocol):
    """Something with items to put on the device, such as a micro-batch."""

    def load(self) -> list[Any]: ...


W = TypeVar("W", bound=Waiting)
Clone = Callable[[Tensor], Tensor]


def feed(
    batches: Iterable[W], device: torch.device | None, read_only: Container[W]
) -> Iterator[tuple[W, list[Any]]]:
    """Each micro-batch with its items on the device. The caller empties the list after use.

    One that is not in `read_only` comes as a copy, since the model may write to it.
    """
    if device is not None and has_pinned_copies(device):
        return _feed_ahead(batches, device, read_only)
    # The first copy's memory is not held, because an audit may need it before the second arrives.
    clones: Iterator[Clone] = chain([torch.clone], repeat(_Copies().clone))
    return ((b, load(b.load(), device, b not in read_only, next(clones))) for b in batches)


class _Copies:
    """Clones large host tensors into memory that earlier clones have let go of.

    Freed, that memory would go back to the system and be faulted in again for every micro-batch.
    On a CPU, that makes a step on samples of shape (80, 105, 90) up to a fifth slower.
    """

    def __init__(self) -> None:
        self._blocks: deque[Tensor] = deque(maxlen=4)

    def clone(self, tensor: Tensor) -> Tensor:
        if tensor.numel() < 2**17 or not can_upload(tensor) or tensor.is_conj():
            return tensor.clone()
        form = tensor.shape, tensor.stride(), tensor.dtype
        for block in filter(is_sole_owner, self._blocks):
            if (block.shape, block.stride(), block.dtype) == form:
                return block.copy_(tensor).data  # This has a version counter of its own.
        self._blocks = deque(filterfalse(is_sole_owner, self._blocks), maxlen=4)
        self._blocks.append(tensor.clone())
        return self._blocks[-1].data


def load(
    items: list[Any], device: torch.device | None, protect: bool, clone: Clone = torch.clone
) -> list[Any]:
    if len(items) == 1:
        return [_load(items[0], device, clone if protect else None)]
    loaded: dict[int, Any] = {}  # A tensor that appears twice stays one tensor.
    for item in items:
        if id(item) not in loaded:
            loaded[id(item)] = _load(item, device, clone if protect else None)
    return [loaded[id(item)] for item in items]


def _load(item: Any, device: torch.device | None, clone: Clone | None) -> Any:
    if isinstance(item, Tensor):
        if device is None or item.device == device:
            return clone(item) if clone else item
        # Towards the host a copy must block, or its target would be read before it is written.
        return item.to(device, non_blocking=device.type == "cuda")
    if hasattr(item, "__array_interface__"):  # NumPy arrays and images keep no count of writes.
        return copy.copy(item)
    if hasattr(item, "to") and not isinstance(item, (nn.Module, type)):  # A graph batch, say.
        return copy.copy(item) if device is None else copy.copy(item).to(device)
    return item


def _feed_ahead(
    batches: Iterable[W], device: torch.device, read_only: Container[W]
) -> Iterator[tuple[W, list[Any]]]:
    """Copy the next micro-batch on a side stream while the device computes on this one.

    Targets are allocated on the main stream, and a copy waits for the work queued before it. So
    however far the host runs ahead, the device holds two inputs, or one if they are large.
    """
    main, side, uploads = torch.accelerator.current_stream(device), torch.Stream(device), Uploads()

    def start_copy(items: list[Any], protect: bool) -> list[Any]:
        sources = {id(item): item for item in items if can_upload(item)}
        others = iter(load([x for x in items if id(x) not in sources], device, protect))
        targets = {key: torch.empty_like(item, device=device) for key, item in sources.items()}
        side.wait_stream(main)
        with side:
            for key, item in sources.items():
                uploads.copy(targets[key], item)
        return [targets[id(item)] if id(item) in sources else next(others) for item in items]

    ready = None
    try:
        for batch in batches:
            main.wait_stream(side)  # For `ready`, whose copy is the only one under way.
            upcoming = batch, start_copy(batch.load(), batch not in read_only)
            size = sum(item.nbytes for item in upcoming[1] if is_plain(item))
            if ready is not None:
                yield ready
            ready = upcoming
            if size > _MOST_AHEAD:
                main.wait_stream(side)
                yield ready
                ready = None
    finally:
        main.wait_stream(side)  # Also before an abandoned target is freed.
    if ready is not None:
        yield ready
