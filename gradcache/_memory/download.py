"""Copies from a device that the host does not wait for."""

import torch
from torch import Tensor

from gradcache._torch.tensors import packed

PINNED_BYTES = 2**27  # With more under way in one direction, the host waits for the oldest copies.
PINNED_COUNT = 2  # This many of the newest copies may be under way, whatever their size.


def can_download(device: torch.device) -> bool:
    return device.type == "cuda"


def shares_host_memory(device: torch.device) -> bool:
    """Whether a copy to the host would free nothing."""
    return device.type == "mps"


class Download:
    """A copy into pinned memory, queued behind the work that computes the tensor.

    It is on the stream of that work, so the source may be freed at once.
    """

    def __init__(self, tensor: Tensor) -> None:
        source = packed(tensor)  # With equal strides on both sides, it is one plain transfer.
        self._pinned = torch.empty_like(source, device="cpu", pin_memory=True)
        self._pinned.copy_(source, non_blocking=True)
        self._event = torch.accelerator.current_stream(tensor.device).record_event()
        self.nbytes = source.nbytes

    def done(self) -> bool:
        return self._event.query()

    def wait(self) -> Tensor:
        self._event.synchronize()
        return self._pinned
