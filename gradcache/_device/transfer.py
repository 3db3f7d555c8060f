"""Micro-batches wait where the user left them, and go to the device one at a time."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

PINNED_BYTES = 2**27  # Beyond this, the host waits for the oldest copies in one direction,
PINNED_COUNT = 2  # but never for this many of the newest.


class Waiting(Protocol):
    protect: bool  # Whether the model must get copies, because it may write to its input.

    def leaves(self) -> list[Any]: ...


W = TypeVar("W", bound=Waiting)
Clone = Callable[[Tensor], Tensor]


class _Copies:
    """Clones large host tensors into memory that earlier clones have let go of.

    Freed, that memory would go back to the system and be faulted in again for every micro-batch,
    which costs several times as much as the copy.
    """

    def __init__(self) -> None:
        self._blocks: deque[Tensor] = deque(maxlen=4)

    def __call__(self, tensor: Tensor) -> Tensor:
        if not _is_plain_host_tensor(tensor) or tensor.nbytes < 2**20 or tensor.is_conj():
            return tensor.clone()
        block = next(
            (b for b in self._blocks if _layout(b) == _layout(tensor) and _is_idle(b)), None
        )
        if block is not None:
            return block.copy_(tensor).data  # With a version counter of its own.
        self._blocks = deque((b for b in self._blocks if not _is_idle(b)), maxlen=4)
        self._blocks.append(tensor.clone())
        return self._blocks[-1].data


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _is_idle(block: Tensor) -> bool:
    """Whether only this tensor, and the handle made here, refer to its storage."""
    storage = block.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2


def feed(batches: Iterable[W], device: torch.device | None) -> Iterator[tuple[W, list[Any]]]:
    """Each micro-batch with its leaves on the device. The caller empties the list after use."""
    if device is not None and has_copy_stream(device):
        return _feed_ahead(batches, device)
    copies = _Copies()
    return ((batch, load(batch.leaves(), device, batch.protect, copies)) for batch in batches)


def has_copy_stream(device: torch.device) -> bool:
    return device.type == "cuda"


def load(
    leaves: list[Any], device: torch.device | None, protect: bool, clone: Clone = Tensor.clone
) -> list[Any]:
    if len(leaves) == 1:
        return [_load(leaves[0], device, clone if protect else None)]
    loaded: dict[int, Any] = {}  # A tensor that appears twice stays one tensor.
    for leaf in leaves:
        if id(leaf) not in loaded:
            loaded[id(leaf)] = _load(leaf, device, clone if protect else None)
    return [loaded[id(leaf)] for leaf in leaves]


def _load(leaf: Any, device: torch.device | None, clone: Clone | None) -> Any:
    if isinstance(leaf, Tensor):
        if device is None or leaf.device == device:
            return clone(leaf) if clone else leaf
        # Towards the host a copy must block, or its target would be read before it is written.
        return leaf.to(device, non_blocking=device.type == "cuda")
    if hasattr(leaf, "__array_interface__"):  # NumPy arrays and images keep no count of writes.
        return copy.copy(leaf)
    if hasattr(leaf, "to") and not isinstance(leaf, (nn.Module, type)):  # A graph batch, say.
        return copy.copy(leaf) if device is None else copy.copy(leaf).to(device)
    return leaf


def _feed_ahead(batches: Iterable[W], device: torch.device) -> Iterator[tuple[W, list[Any]]]:
    """Copy the next micro-batch on a side stream while the device computes on this one.

    Targets are allocated on the main stream, and a copy waits for the work queued before it. So
    however far the host runs ahead, the device holds two inputs. The host waits only when it is so
    far ahead that the copies to come would pin too much of its memory.
    """
    main, side = torch.accelerator.current_stream(device), torch.Stream(device)
    ready = None
    queued: deque[tuple[Any, int]] = deque()  # Each copy's event, and the bytes that it pins.
    try:
        for batch in batches:
            while len(queued) > PINNED_COUNT and sum(size for _, size in queued) > PINNED_BYTES:
                queued.popleft()[0].synchronize()
            main.wait_stream(side)  # For `ready`, whose copy is the only one under way.
            upcoming = batch, _start_copy(batch, device, main, side)
            size = sum(leaf.nbytes for leaf in upcoming[1] if _is_plain_tensor(leaf))
            queued.append((side.record_event(), size))
            while queued and queued[0][0].query():
                queued.popleft()
            if ready is not None:
                yield ready
            ready = upcoming
    finally:
        main.wait_stream(side)  # Also before an abandoned target is freed.
    if ready is not None:
        yield ready


def _start_copy(batch: Waiting, device: torch.device, main: Any, side: Any) -> list[Any]:
    leaves = batch.leaves()
    sources = {id(leaf): leaf for leaf in leaves if _is_plain_host_tensor(leaf)}
    others = iter(load([x for x in leaves if id(x) not in sources], device, batch.protect))
    targets = {key: torch.empty_like(leaf, device=device) for key, leaf in sources.items()}
    side.wait_stream(main)
    with side:
        for key, leaf in sources.items():
            # Through `.data`, or the copy would count as a write by the model.
            targets[key].data.copy_(_pinned(leaf), non_blocking=True)
    return [targets[id(leaf)] if id(leaf) in sources else next(others) for leaf in leaves]


def _pinned(tensor: Tensor) -> Tensor:
    """Always a copy: the device reads it later, when the user may have refilled their buffer."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _is_plain_host_tensor(leaf: Any) -> bool:
    return _is_plain_tensor(leaf) and leaf.is_cpu


def _is_plain_tensor(leaf: Any) -> bool:
    return (
        type(leaf) is Tensor
        and leaf.layout == torch.strided
        and not (leaf.requires_grad or leaf.is_nested or leaf.is_quantized)
    )
