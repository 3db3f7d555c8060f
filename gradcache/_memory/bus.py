"""Copies between the host and a device that neither waits for. They go through pinned memory."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from gradcache._tensors import is_plain

PINNED_BYTES = 2**25  # With more under way in one direction, the host waits for the oldest copies.
PINNED_COUNT = 2  # This many of the newest copies may be under way, whatever their size.


def has_pinned_copies(device: torch.device) -> bool:
    return device.type == "cuda"


def shares_host_memory(device: torch.device) -> bool:
    """Whether a copy to the host would free nothing."""
    return device.type == "mps"


class Download:
    """A copy into pinned memory, queued behind the work that computes the tensor.

    It is on the stream of that work, so the source may be freed at once.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._pinned = torch.empty_like(tensor, device="cpu", pin_memory=True)
        # With equal strides on both sides, it is one plain transfer.
        is_alike = self._pinned.stride() == tensor.stride()
        source = tensor.resolve_conj().resolve_neg() if is_alike else tensor.clone()
        self._pinned.copy_(source, non_blocking=True)
        self._event = torch.accelerator.current_stream(tensor.device).record_event()
        self.nbytes = source.nbytes

    def done(self) -> bool:
        return self._event.query()

    def wait(self) -> Tensor:
        self._event.synchronize()
        return self._pinned


class Uploads:
    """Copies to a device, on its current stream.

    The host waits only when it is so far ahead that they pin too much memory, and then only for
    the oldest. So the device always has work queued.
    """

    def __init__(self) -> None:
        self._queued: deque[tuple[Any, int]] = deque()  # Each copy's event and bytes.
        self._pinned = 0

    def to(self, device: torch.device, tensor: Tensor) -> Tensor:
        """As `tensor.to(device)`."""
        if not (has_pinned_copies(device) and can_upload(tensor)):
            return tensor.to(device)
        target = torch.empty_like(tensor, device=device)
        self.copy(target, tensor)
        return target

    def copy(self, target: Tensor, source: Tensor) -> None:
        while self._queued and (self._is_crowded or self._queued[0][0].query()):
            event, size = self._queued.popleft()
            event.synchronize()
            self._pinned -= size
        # Even pinned memory is copied: the device reads it later, when it may have been refilled.
        pinned = torch.empty_like(source, pin_memory=True).copy_(source)
        target.data.copy_(pinned, non_blocking=True)  # Without `.data`, it would count as a write.
        event = torch.accelerator.current_stream(target.device).record_event()
        self._queued.append((event, source.nbytes))
        self._pinned += source.nbytes

    @property
    def _is_crowded(self) -> bool:
        return self._pinned > PINNED_BYTES and len(self._queued) > PINNED_COUNT


def can_upload(item: Any) -> bool:
    return is_plain(item) and item.is_cpu and not item.requires_grad
