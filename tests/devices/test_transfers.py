"""Copies between the host and a CUDA device: their order, their memory and the waits for them."""

import copy
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import gradcache
from gradcache._memory import bus
from gradcache._memory.store import OffloadStore
from gradcache._state import sums
from tests.support.card import DEVICE, assert_in_order, copy_to_host, peak, traffic, waits
from tests.support.measure import MIB
from tests.support.reference import Apply, assert_same, coupled, data, mlp

pytestmark = pytest.mark.cuda


def narrow(*middle):
    """Its graph keeps its input and little else."""
    return Apply(lambda self, x: self.net(x[:, :4]), net=mlp(*middle))


@pytest.mark.parametrize("pinned", [False, True])
def test_prefetch_while_the_host_runs_ahead(pinned):
    def forward(self, x):
        torch.cuda._sleep(5_000_000)
        return self.net(x.unflatten(1, (4, -1)).mean(2) * 100)

    x = data(32, 200_000)
    batches = (x.pin_memory() if pinned else x).split(2)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        assert_in_order(Apply(forward, net=mlp()).to(DEVICE), batches)


@pytest.mark.stand_in
def test_copies_wait_for_earlier_kernels_and_a_missing_wait_would_show():
    run = partial(assert_in_order, mlp().to(DEVICE), data(16, 4).split(2))
    assert traffic(run).unordered == 0

    class Hasty(torch.Stream):
        def wait_stream(self, other):
            pass

    for owner, name in (torch, "Stream"), (torch.accelerator, "current_stream"):
        failing = pytest.raises((AssertionError, gradcache.GradCacheError))
        with mock.patch.object(owner, name, Hasty), failing:
            run()


@pytest.mark.parametrize("width, held", [(2**16, 2), (2**20, 1)])
def test_only_a_small_input_is_loaded_ahead(width, held):
    model, batches = narrow().to(DEVICE), data(24, width).split(2)
    found = peak(lambda: gradcache.step(model, batches, coupled)) / batches[0].nbytes
    assert held <= found < held + 0.1


@pytest.mark.stand_in
def test_each_input_is_sent_once_for_each_forward_through_bounded_pinned_memory():
    model, batches = narrow().to(DEVICE), [data(2, 2**19)] * 64
    counted = traffic(lambda: gradcache.step(model, batches, coupled, check=False))
    assert counted.sent // batches[0].nbytes == 2 * 64 - 1
    assert counted.pageable < MIB and counted.pinned <= 160 * MIB


def test_synchronisations_do_not_grow():
    model = mlp(nn.Dropout()).to(DEVICE)

    def step(count):
        gradcache.step(model, data(2 * count, 4).split(2), coupled)

    step(3)  # Warm up.
    assert waits(partial(step, 3)) == waits(partial(step, 24)) == 3  # NaN, zeros, replay check.


def test_a_step_leaves_only_gradients():
    model = mlp(nn.Dropout()).to(DEVICE)
    gradcache.step(model, data(8, 4).split(2), coupled)
    before = torch.cuda.memory_allocated()
    gradcache.step(model, data(8, 4).split(2), coupled)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("has_batch_norm", [False, True])
@pytest.mark.parametrize("in_files", [False, True])
def test_a_generator_of_device_tensors_does_not_fill_the_device(has_batch_norm, in_files, tmp_path):
    twin, x = narrow(*[nn.BatchNorm1d(6)] * has_batch_norm), data(48, 2**16)
    model = copy.deepcopy(twin).to(DEVICE)
    options = {"memory": 0, "offload": tmp_path if in_files else "auto"}

    def run():
        gradcache.step(model, (piece.to(DEVICE) for piece in x.split(2)), coupled, **options)

    assert peak(run) < 3.1 * x[:2].nbytes
    for _ in range(2):
        coupled(twin(x)).backward()
    assert_same(copy_to_host(model), twin)


def test_float32_totals_go_to_the_host_where_the_device_has_no_room():
    weight = nn.Parameter(torch.ones(4096, device=DEVICE).bfloat16())
    model = Apply(lambda m, x: (x * m.weight)[:, :1], weight=weight)
    batches = torch.ones(320, 1).bfloat16().split(1)
    with mock.patch.object(sums, "unreserved_bytes", lambda device: 0):
        count = waits(lambda: gradcache.step(model, batches, torch.sum, check=False))
    assert model.weight.grad[0].item() == 320
    assert 320 // 16 <= count < 320 // 16 + 8


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    with closing(OffloadStore("auto" if request.param == "memory" else tmp_path)) as opened:
        yield opened


def test_the_store_while_the_host_runs_ahead(store):
    x = torch.randn(2, 8, 64, 64).to(memory_format=torch.channels_last)
    with torch.cuda.stream(torch.cuda.Stream()):
        on_device, held, back = x.cuda(), [], []

        def there_and_back():
            before = torch.cuda.memory_allocated()
            for factor in range(20):
                torch.cuda._sleep(5_000_000)
                held.append(store.put((on_device * factor)[:, :5]))
            assert torch.cuda.memory_allocated() == before
            for stored in held:
                torch.cuda._sleep(5_000_000)
                back.append(stored.load_to(DEVICE))

        assert waits(there_and_back) == 0
        for factor, (stored, returned) in enumerate(zip(held, back, strict=True)):
            assert torch.equal(returned.cpu(), (x * factor)[:, :5])
            assert returned.is_contiguous(memory_format=torch.channels_last)
            assert not stored.load().is_pinned()


def test_a_device_that_shares_the_hosts_memory_keeps_its_tensors(store):
    x = torch.randn(5)
    with mock.patch.multiple(bus, shares_host_memory=bool, has_pinned_copies=lambda _: False):
        loaded = store.put(x.to(DEVICE)).load()
    assert loaded.is_cuda == store.is_automatic and torch.equal(loaded.cpu(), x)
