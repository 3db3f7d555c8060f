"""CUDA's prefetch path on the toy device, with streams that do the worst that real ones may."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from gradcache._device import transfer
from tests.devices.backend import meter, on_host


class SideStream:
    """Its copies read and write only when the main stream waits for them."""

    def __init__(self):
        self.pending = []
        self.copies = 0
        self.unawaited, self.most_unawaited = [], 0  # Its events, which finish only when awaited.
        self.safe = 0  # Memory allocated later may still be in use by the main stream's past work.

    def wait_stream(self, main):
        self.safe = meter.allocations

    def record_event(self):
        event = SimpleNamespace(query=lambda: False, synchronize=lambda: self.unawaited.pop(0))
        self.unawaited.append(event)
        self.most_unawaited = max(self.most_unawaited, len(self.unawaited))
        return event

    def enqueue(self, source, target, non_blocking):
        assert non_blocking and source.untyped_storage().pinned, "The host would wait."
        assert target.untyped_storage().serial <= self.safe, "The copy may overwrite live memory."
        self.pending.append((source, on_host(target)))
        self.copies += 1

    def __enter__(self):
        meter.stream, self._allocations = self, meter.allocations

    def __exit__(self, *error):
        meter.stream = None
        assert meter.allocations == self._allocations, "Memory would belong to the side stream."


class MainStream:
    def wait_stream(self, side):
        while side.pending:
            source, target = side.pending.pop(0)
            target.copy_(source)


@contextmanager
def prefetching():
    side, empty_like = SideStream(), torch.empty_like

    def pinnable(tensor, pin_memory=False, **options):
        result = empty_like(tensor, **options)
        result.untyped_storage().pinned = pin_memory
        return result

    with (
        mock.patch.object(transfer, "has_copy_stream", lambda device: device.type == "toy"),
        mock.patch.object(torch.accelerator, "current_stream", lambda device: MainStream()),
        mock.patch.object(torch, "Stream", lambda device: side),
        mock.patch.object(torch, "empty_like", pinnable),
    ):
        yield side
    assert not side.pending, "A copy would land in freed memory."
