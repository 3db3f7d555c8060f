"""Exact BatchNorm on the toy device: its results, and what the meter shows."""

import torch

import gradcache
from tests.devices.batchnorm_scenarios import (
    dropout_gets_the_gradient_of_its_masks,
    equals_the_full_batch_on_the_host,
    residual,
)
from tests.support.models import bottlenecks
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
    for way in set(WAYS) - {"wide"}:  # That one is given the device's memory.
        (small, *_), (large, left, _) = measure(way, 32), measure(way, 64)
        assert large < 1.1 * small, (way, small, large)
        assert left == 0, (way, left)


def check_reads_do_not_grow():
    for way in WAYS:
        with downloading(2**30):
            few, many = (measure(way, count)[2] for count in (3, 12))
        assert few == many, (way, few, many)


def traffic(model, x, **options):
    """The bytes that one step sends over the bus, and the most that it holds on the device."""
    model.zero_grad()
    meter.reset()
    before = meter.live
    gradcache.step(model, x.split(2), lambda z: z.square().mean(), check=False, **options)
    return meter.moved, meter.peak - before


def check_with_room_on_the_device_only_inputs_cross_the_bus():
    x = torch.randn(32, 3, 32, 32)
    for is_hooked in (False, True):
        model = bottlenecks().to(DEVICE)
        if is_hooked:
            model[3].register_forward_hook(lambda *_: None)
        moved, peak = traffic(model, x, memory="64MiB")
        assert moved < 2.2 * x.nbytes and peak < 64 * 2**20, (is_hooked, moved / x.nbytes, peak)


def check_with_some_room_cuts_are_computed_again_and_stay_on_the_device():
    model, x = bottlenecks(12).to(DEVICE), torch.randn(32, 3, 32, 32)
    cuts = 12 * 10 * 32 * 8 * 16 * 16 * 4  # Ten narrow activations for each block.
    moved, peak = traffic(model, x, memory=cuts // 2)
    assert moved < 4 * x.nbytes and peak < 1.05 * cuts // 2, (moved / x.nbytes, peak / cuts)


def check_without_room_cheap_cuts_do_not_cross_the_bus():
    model, x = bottlenecks().to(DEVICE), torch.randn(32, 3, 32, 32)
    cuts = 4 * 10 * 32 * 8 * 16 * 16 * 4
    moved, _ = traffic(model, x)
    assert moved < 4.6 * cuts, moved / cuts  # Values cross three times and gradients twice.


def check_a_hook_costs_no_device_memory():
    model, x = bottlenecks().to(DEVICE), torch.randn(32, 3, 32, 32)
    model[3].register_forward_hook(lambda *_: None)
    assert traffic(model, x)[1] <= traffic(model, x, batch_norm="micro")[1]
