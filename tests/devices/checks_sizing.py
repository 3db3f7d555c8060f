"""`split(batch, "auto")` on a device that raises at a set number of bytes."""

import copy
from contextlib import contextmanager

import pytest
import torch

from gradcache import GradCacheError, split, step
from tests.devices.backend import DEVICE, meter
from tests.devices.scenarios import copy_to_host, unchanged
from tests.reference import Apply, assert_same, coupled, data, mlp


@contextmanager
def limited(extra):
    before, meter.limit = meter.limit, meter.live + extra
    try:
        yield
    finally:
        meter.limit = before


def make():
    sizes = []
    host = Apply(lambda m, x: (sizes.append(len(x)), m.net(x).mean(1))[1], net=mlp(width=16))
    return copy.deepcopy(host).to(DEVICE), host, sizes


def fits(model, batches):
    try:
        step(model, batches, coupled)
    except torch.OutOfMemoryError:
        return False
    return True


def check_the_largest_size_is_found_and_remembered():
    (model, host, sizes), x = make(), data(24, 64, 4)
    with limited(300_000):
        step(model, split(x, "auto"), coupled)
        coupled(host(x)).backward()
        assert_same(copy_to_host(model), host)
        model.zero_grad()
        sizes.clear()
        step(model, split(x, "auto"), coupled)
        size, count = max(sizes), -(-24 // max(sizes))
        assert 2 < size < 24 and len(sizes) == 2 * count - 1
        model.zero_grad()
        assert not fits(model, split(x, size + 1))


def check_it_shrinks_when_memory_does_or_samples_grow():
    model, host, sizes = make()
    for limit, length in ((300_000, 64), (120_000, 64), (120_000, 128)):
        x = data(24, length, 4)
        with limited(limit):
            step(model, split(x, "auto"), coupled)
        coupled(host(x)).backward()
        assert_same(copy_to_host(model), host)
    assert sizes[-2] < 3


def check_towers_beside_a_generator():
    (model, host, _), x = make(), data(24, 64, 4)
    for limit in (300_000, 120_000):
        with limited(limit):
            step(
                (model, model), (iter(split(x, 1)), split(-x, "auto")), lambda a, b: coupled(a * b)
            )
        coupled(host(x) * host(-x)).backward()
        assert_same(copy_to_host(model), host)


def check_one_sample_that_does_not_fit():
    model, x = make()[0], data(8, 64, 4)
    with (
        unchanged(DEVICE, model),
        limited(10_000),
        pytest.raises(GradCacheError, match="one sample"),
    ):
        step(model, split(x, "auto"), coupled)


def check_a_loss_that_does_not_fit():
    model, x = make()[0], data(8, 64, 4)
    with (
        unchanged(DEVICE, model),
        limited(300_000),
        pytest.raises(GradCacheError, match="the loss"),
    ):
        step(model, split(x, "auto"), lambda z: z.repeat(10_000, 1).sum())
