"""The stash on the toy device, with downloads that arrive as late as real ones may."""

import tempfile
from contextlib import closing
from unittest import mock

import torch

from gradcache._memory import download
from gradcache._memory.stash import Stash
from tests.support.toy_device import DEVICE, meter
from tests.support.toy_streams import downloading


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
