"""Exact BatchNorm on the toy device: its results, and what the meter shows."""

import gradcache
from tests.devices.batchnorm_scenarios import (
    dropout_gets_the_gradient_of_its_masks,
    equals_the_full_batch_on_the_host,
    residual,
)
from tests.support.reference import data
from tests.support.routes import WAYS, taking
from tests.support.toy_device import DEVICE, meter
from tests.support.toy_streams import downloading, prefetching

WIDTH, ROWS = 500, 16


def measure(way, count):
    """The peak, what stays beside the gradients, and the host's reads."""
    model, batches = residual(WIDTH, 0.1).to(DEVICE), data(ROWS * count, 4).split(ROWS)
    meter.reset()
    before = meter.live
    with taking(way) as options:
        gradcache.step(model, batches, lambda z, _: z.square().mean(), **options)
    left = meter.live - before - sum(p.nbytes for p in model.parameters())
    return meter.peak - before, left, meter.reads


def check_every_way_equals_the_full_batch():
    for way in WAYS:
        equals_the_full_batch_on_the_host(DEVICE, way)


def check_every_way_equals_the_full_batch_with_prefetch():
    for way in WAYS:
        with prefetching() as side:
            equals_the_full_batch_on_the_host(DEVICE, way)
        assert side.copies


def check_dropout():
    for way in WAYS:
        dropout_gets_the_gradient_of_its_masks(DEVICE, way)


def check_dropout_with_prefetch():
    for way in WAYS:
        with prefetching():
            dropout_gets_the_gradient_of_its_masks(DEVICE, way)


def check_memory_is_flat_and_only_gradients_stay():
    for way in WAYS:
        (small, *_), (large, left, _) = measure(way, 32), measure(way, 64)
        assert large < 1.1 * small, (way, small, large)
        assert left == 0, (way, left)


def check_reads_do_not_grow():
    for way in WAYS:
        with downloading(2**30):
            few, many = (measure(way, count)[2] for count in (3, 12))
        assert few == many, (way, few, many)
