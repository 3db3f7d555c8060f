"""Exact BatchNorm on a CUDA device: its results, its memory and its traffic."""

import copy
import gc
from functools import partial

import pytest
import torch
import torchvision
from torch import nn

import gradcache
from tests.support.card import DEVICE, copy_to_host, peak, traffic, waits
from tests.support.measure import MIB, peak_bytes
from tests.support.models import bottlenecks
from tests.support.reference import Apply, assert_close, assert_same, coupled, data
from tests.support.routes import WAYS, taking

pytestmark = pytest.mark.cuda
each_way = pytest.mark.parametrize("way", WAYS)


def residual(width=6, dropout=0.0):
    """Also returns the first columns of its dropout mask. Given a mask, it draws none."""

    def forward(self, x, mask=None):
        skip = self.first(self.stem(x)).relu_()
        if mask is None:
            mask = nn.functional.dropout(torch.ones_like(skip), dropout)
        hidden = self.second(skip * mask).tanh()
        hidden = self.third(hidden) + skip
        return self.head(hidden), mask[:, :6]

    norms = {name: nn.BatchNorm1d(width) for name in ("first", "second", "third")}
    return Apply(forward, stem=nn.Linear(4, width), head=nn.Linear(width, 3), **norms).double()


def loss_fn(z, mask):
    return coupled(z)


@each_way
def test_equals_the_full_batch_on_the_host(way):
    for size in (1, 3):
        twin, x = residual(), data(7, 4)
        model = copy.deepcopy(twin).to(DEVICE)
        with taking(way) as options:
            loss = gradcache.step(model, x.split(size), loss_fn, **options)
        expected = loss_fn(*twin(x))
        expected.backward()
        assert loss.device == DEVICE
        assert_close(loss.cpu(), expected.detach())
        assert_same(copy_to_host(model), twin)


@each_way
def test_dropout_gets_the_gradient_of_its_masks(way):
    twin, x, masks = residual(dropout=0.3), data(9, 4), []
    model = copy.deepcopy(twin).to(DEVICE)

    def noting(z, mask):
        masks.append(mask.detach().cpu())
        return coupled(z)

    with taking(way) as options:
        gradcache.step(model, x.split(3), noting, **options)
    (mask,) = masks
    assert len(mask.view(3, -1).unique(dim=0)) == 3, "Micro-batches would share a mask."
    loss_fn(*twin(x, mask)).backward()
    assert_same(copy_to_host(model), twin)


def step(model, way, count, rows):
    batches = data(rows * count, 4).split(rows)
    with taking(way) as options:
        gradcache.step(model, batches, lambda z, _: z.square().mean(), **options)


@pytest.mark.parametrize("way", [way for way in WAYS if way != "wide"])  # That one has a budget.
def test_memory_is_flat_and_only_gradients_stay(way):
    model = residual(2000, 0.1).to(DEVICE)
    step(model, way, 2, rows=64)  # cuBLAS allocates its workspaces once.
    gc.collect()  # Modules that torch imports on first use leave garbage.
    before = torch.cuda.memory_allocated()
    small, large = (peak_bytes(partial(step, model, way, n, rows=64), DEVICE) for n in (16, 32))
    assert large < 1.1 * small
    assert torch.cuda.memory_allocated() == before


# A micro-batch with a trace of its own is confirmed on its own, which waits for the device.
@pytest.mark.parametrize("way", [way for way in WAYS if way != "own traces"])
def test_synchronisations_do_not_grow(way):
    model = residual(dropout=0.1).to(DEVICE)
    step(model, way, 3, rows=2)  # Warm up.
    few, many = (waits(partial(step, model, way, count, rows=2)) for count in (3, 12))
    assert 0 < few == many


def image_step(model, x, size=2, **options):
    model.zero_grad()
    gradcache.step(model, gradcache.split(x, size), lambda z: z.square().mean(), **options)


def moved(model, x, **options):
    counted = traffic(partial(image_step, model, x, check=False, **options))
    return counted.sent + counted.fetched


@pytest.mark.stand_in
def test_by_default_resnet50_sends_little_more_than_its_inputs_and_seldom_waits():
    model, x = torchvision.models.resnet50().to(DEVICE), torch.randn(16, 3, 64, 64)
    run, counts = partial(image_step, model, x, 4), []
    run()  # This one includes the audit.
    counted = traffic(lambda: counts.append(waits(run)))
    assert counted.sent <= 4 * x.nbytes and counted.fetched < x.nbytes / 100
    assert counts[0] <= 5


@pytest.mark.stand_in
@pytest.mark.parametrize("memory", [None, "64MiB"])
def test_with_a_hook_and_room_only_inputs_cross_the_bus(memory):
    model, x = bottlenecks().to(DEVICE), torch.randn(16, 3, 32, 32)
    model[3].register_forward_hook(lambda *_: None)
    # Once for the trace, once for the forward that the hook sees, and once for the backward pass.
    assert moved(model, x, memory=memory) < 3.25 * x.nbytes


def cut_bytes(blocks, rows):
    """Each block has ten narrow activations' worth of BatchNorm inputs."""
    return blocks * 10 * rows * 8 * 16 * 16 * 4


@pytest.mark.parametrize("towers", [1, 2])
@pytest.mark.parametrize("share", [0.5, 1.5])
def test_a_budget_holds(share, towers):
    model, x = bottlenecks(8).to(DEVICE), torch.randn(32, 3, 32, 32)
    budget = int(share * towers * cut_bytes(8, 32))
    batches = [gradcache.split(x[: 32 // (towers - index)], 2) for index in range(towers)]

    def loss_fn(*outputs):
        return sum(z.square().mean() for z in outputs)

    options = {"memory": budget, "check": False}
    assert peak(lambda: gradcache.step((model,) * towers, batches, loss_fn, **options)) < budget


@pytest.mark.stand_in
def test_with_some_room_cuts_are_computed_again_and_stay_on_the_device():
    model, x = bottlenecks(12).to(DEVICE), torch.randn(32, 3, 32, 32)
    assert moved(model, x, memory=cut_bytes(12, 32) // 2) < 4 * x.nbytes


@pytest.mark.stand_in
def test_without_room_cheap_cuts_do_not_cross_the_bus():
    model, x = bottlenecks().to(DEVICE), torch.randn(16, 3, 32, 32)
    # Values cross three times and gradients twice.
    assert moved(model, x, memory=0) < 4.6 * cut_bytes(4, 16)


@pytest.mark.stand_in
@pytest.mark.parametrize("way", ["trace", "files", "own traces"])
def test_the_store_goes_through_a_bounded_pool_of_pinned_memory(way):
    model = residual(2**14).to(DEVICE)  # A micro-batch's activation takes 8 MiB.
    few, many = (traffic(partial(step, model, way, count, rows=64)) for count in (8, 16))
    assert many.sent > 1024 * MIB and many.pageable < MIB
    assert few.pinned + many.pinned < 512 * MIB and many.pinned < 100 * MIB


def test_a_hook_costs_no_device_memory():
    model, x = bottlenecks().to(DEVICE), torch.randn(16, 3, 32, 32)
    model[3].register_forward_hook(lambda *_: None)
    run = partial(image_step, model, x, check=False)
    assert peak(partial(run, memory=0)) <= peak(partial(run, batch_norm="micro"))
