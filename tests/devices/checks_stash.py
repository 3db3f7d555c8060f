"""The stash on the toy device, with downloads that arrive as late as real ones may."""

import tempfile
import weakref
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from gradcache._stash import Stash, download, stash
from tests.devices.backend import DEVICE, meter, on_host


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


def stashes():
    with tempfile.TemporaryDirectory() as directory:
        for offload in ("auto", directory):
            with closing(Stash(offload)) as opened:
                yield opened


def images(count):
    return [torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last) for _ in range(count)]


def assert_loaded(held, originals):
    for stored, x in zip(held, originals, strict=True):
        torch.testing.assert_close(stored.load(), x, rtol=0, atol=0, check_stride=True)


def check_nothing_stays_on_the_device():
    for place in stashes():
        before, originals = meter.live, images(3)
        held = [place.put(x.to(DEVICE)) for x in originals]
        assert meter.live == before
        assert_loaded(held, originals)


def check_pinned_memory_is_bounded_and_the_newest_work_is_not_awaited():
    for place in stashes():
        before, originals, held = meter.live, images(12), []
        with downloading(4 * originals[0].nbytes) as stream:
            for x in originals:
                held.append(place.put(x.to(DEVICE)))
                assert len(stream.pinned) <= 4 and meter.live == before
            assert stream.waits == [4] * 8 and meter.reads == 0
            assert_loaded(held[::-1], originals[::-1])
            assert not stream.pinned


def check_large_tensors_still_overlap():
    for place in stashes():
        with downloading(1) as stream:
            held = [place.put(x.to(DEVICE)) for x in images(5)]
            assert stream.waits == [2] * (len(held) - 2)


def check_finished_dropped_and_closed_downloads_free_pinned_memory():
    for place in stashes():
        with downloading(2**20) as stream:
            held = [place.put(x.to(DEVICE)) for x in images(5)]
            del held[1]
            assert len(stream.pinned) == 4
            stream.run(5)
            held.append(place.put(images(1)[0].to(DEVICE)))
            assert len(stream.pinned) == 1
            place.close()
            assert not stream.pinned and not stream.waits


def check_a_device_that_shares_the_hosts_memory_keeps_its_tensors():
    with mock.patch.object(download, "shares_host_memory", lambda device: device.type == "toy"):
        for place, home in zip(stashes(), ("toy", "cpu"), strict=True):
            (x,) = images(1)
            loaded = place.put(x.to(DEVICE)).load()
            assert loaded.device.type == home and torch.equal(loaded.cpu(), x)
