"""CUDA's prefetch path on the toy device, with streams that do the worst that real ones may."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from gradcache._inputs import transfer
from gradcache._memory import download, stash
from tests.support.toy_device import meter, on_host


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


class LateStream:
    """Pinned memory holds NaN until the stream has run as far as its copy."""

    def __init__(self):
        self.queue = []
        self.finished = 0
        self.waits = []  # For each wait, how many copies were queued after the awaited one.
        self.pinned = weakref.WeakSet()

    def empty_like(self, tensor, pin_memory, empty_like=torch.empty_like, **options):
        result = empty_like(tensor, **options).fill_(torch.nan)
        assert pin_memory and result.stride() == tensor.stride()
        self.pinned.add(result.untyped_storage())
        return result

    def copy(self, target, source, non_blocking=False, copy=torch.Tensor.copy_):
        if source.is_cpu or not target.is_cpu:
            return copy(target, source, non_blocking)
        assert non_blocking, "The host would wait."
        self.queue.append((weakref.ref(target), on_host(source).clone()))

    def run(self, count):
        for target, values in self.queue[self.finished : count]:
            if target() is not None:
                target()[...] = values
        self.finished = max(self.finished, count)

    def record_event(self):
        count = len(self.queue)

        def synchronize():
            if self.finished < count:
                self.waits.append(len(self.queue) - count)
                self.run(count)

        return SimpleNamespace(query=lambda: self.finished >= count, synchronize=synchronize)


@contextmanager
def downloading(pinned_bytes):
    stream = LateStream()
    with (
        mock.patch.object(download, "can_download", lambda device: device.type == "toy"),
        mock.patch.object(stash, "PINNED_BYTES", pinned_bytes),
        mock.patch.object(torch.accelerator, "current_stream", lambda device: stream),
        mock.patch.object(torch, "empty_like", stream.empty_like),
        mock.patch.object(torch.Tensor, "copy_", lambda *args, **kw: stream.copy(*args, **kw)),
    ):
        yield stream
