"""Exact BatchNorm on a real GPU."""

import warnings

import pytest
import torch

import gradcache
from tests.devices.batchnorm_scenarios import SCENARIOS, residual
from tests.support.reference import data
from tests.support.routes import WAYS, taking

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("way", WAYS)]
DEVICE = torch.device("cuda", 0)


def step(model, way, count, rows):
    batches = data(rows * count, 4).split(rows)
    with taking(way) as options:
        gradcache.step(model, batches, lambda z, _: z.square().mean(), **options)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda f: f.__name__)
def test_scenario(scenario, way):
    scenario(DEVICE, way)


def test_memory_is_flat(way):
    model = residual(2000, 0.1).to(DEVICE)

    def peak(count):
        torch.cuda.reset_peak_memory_stats(DEVICE)
        before = torch.cuda.memory_allocated(DEVICE)
        step(model, way, count, rows=64)
        return torch.cuda.max_memory_allocated(DEVICE) - before

    peak(2)  # cuBLAS allocates its workspaces once.
    assert peak(64) < 1.1 * peak(32)


def test_synchronisations_do_not_grow(way):
    model = residual(dropout=0.1).to(DEVICE)

    def synchronisations(count):
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step(model, way, count, rows=2)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return sum("called a synchronizing" in str(each.message) for each in caught)

    synchronisations(3)  # Warm up.
    assert 0 < synchronisations(3) == synchronisations(12)
