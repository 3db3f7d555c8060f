"""`split(batch, "auto")` on a device that raises at a set number of bytes."""

import copy
from contextlib import contextmanager

import pytest
import torch

from gradcache import GradCacheError, split, step
from tests.devices.scenarios import copy_to_host, unchanged
from tests.support.reference import Apply, assert_same, coupled, data, mlp
from tests.support.toy_device import DEVICE, meter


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


def check_a_size_near_the_largest_is_found_and_remembered():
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
        assert fits(model, split(x, size + 1)), "There is no headroom."
        model.zero_grad()
        assert not fits(model, split(x, size * 3 // 2))


def check_the_search_grows_from_small_sizes():
    (model, _, sizes), x = make(), data(512, 64, 4)
    with limited(600_000):
        step(model, split(x, "auto"), lambda z: z.square().mean())
    assert sizes[0] == 2 and max(sizes) <= 5 * sizes[-2] and meter.emptied == 1


def check_a_device_that_would_swap_is_not_filled():
    """It reports its free memory, and raises no error beyond it."""
    (model, _, sizes), x = make(), data(128, 64, 4)
    reports = {"mem_get_info": (300_000, 0), "memory_reserved": 0, "memory_allocated": 0}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in reports.items():
            patch.setattr(torch.toy, name, lambda _, value=value: value, raising=False)
        step(model, split(x, "auto"), coupled)
    graph = 64 * (4 + 16) * 8  # For each sample.
    assert 0.6 * 300_000 < max(sizes) * graph <= 0.85 * 300_000


def check_other_errors_that_mean_too_large():
    for message in (
        "FIND was unable to find an engine to execute this computation",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a ...",
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
        "Invalid buffer size: 18.00 GB",
    ):

        def forward(model, x, message=message):
            if len(x) > 5:
                raise RuntimeError(message)
            return model(x)

        (model, host, sizes), x = make(), data(24, 8, 4)
        step(model, split(x, "auto"), coupled, forward=forward)
        assert sizes[-1] == 4
        coupled(host(x)).backward()
        assert_same(copy_to_host(model), host)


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


def check_a_loss_that_does_not_fit_is_tried_twice():
    def in_its_backward(z):
        return z.sum().expand(10**6)[0]

    for loss_fn in (lambda z: z.repeat(10_000, 1).sum(), in_its_backward):
        model, x, tries = make()[0], data(64, 64, 4), []
        with (
            unchanged(DEVICE, model),
            limited(300_000),
            pytest.raises(GradCacheError, match="no room for the loss"),
        ):
            step(model, split(x, "auto"), lambda z, f=loss_fn, t=tries: t.append(1) or f(z))
        assert len(tries) == 2


def check_a_loss_that_fits_only_without_a_graph_beside_it():
    (model, host, sizes), x = make(), data(8, 64, 4)

    def loss_fn(z):
        z.new_empty(35_000)
        return coupled(z)

    with limited(300_000):
        for _ in range(2):
            model.zero_grad()
            sizes.clear()
            step(model, split(x, "auto"), loss_fn)
    assert sizes == [8, 8]
    coupled(host(x)).backward()
    assert_same(copy_to_host(model), host)
