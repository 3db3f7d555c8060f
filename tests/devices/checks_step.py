"""`step` on the toy device: what its meter shows."""

import copy
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn

import gradcache
from gradcache._inputs import transfer
from gradcache._torch import cudagraphs
from tests.devices import scenarios
from tests.support.auditing import unaudited
from tests.support.reference import Apply, assert_same, coupled, data, mlp
from tests.support.toy_device import DEVICE, meter
from tests.support.toy_streams import MainStream, SideStream, prefetching

WIDTH = 50_000
MICRO_BATCH_BYTES = 2 * WIDTH * 8


def inputs_held(count):
    """The peak in micro-batches, for a model whose graph keeps its input and little else."""
    model = Apply(lambda self, x: self.net(x[:, :4]), net=mlp()).to(DEVICE)
    meter.reset()
    before = meter.live
    gradcache.step(model, gradcache.split(data(2 * count, WIDTH), 2), coupled)
    return (meter.peak - before) / MICRO_BATCH_BYTES


@unaudited()
def reads(count):
    model = mlp(nn.Dropout()).to(DEVICE)
    meter.reset()
    gradcache.step(model, data(2 * count, 4).split(2), coupled)
    return meter.reads


def check_the_device_is_a_device():
    before, host = meter.live, torch.get_rng_state()
    x = torch.rand(100, device=DEVICE)
    assert type(x) is torch.Tensor and torch.equal(host, torch.get_rng_state())
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(100)
    view = x[:2]
    del x
    assert meter.live == before + 400
    assert view[0].item() == view.tolist()[0] and meter.reads == 2
    del view
    assert meter.live == before


def check_one_micro_batch_is_on_the_device():
    assert 1 <= inputs_held(12) < 1.1


def check_two_micro_batches_with_prefetch():
    with prefetching():
        assert 2 <= inputs_held(12) < 2.1


def check_reads_do_not_grow():
    assert reads(3) == reads(24) == 2
    with prefetching():
        assert reads(3) == reads(24) == 2


def check_a_step_leaves_only_gradients():
    model = mlp(nn.Dropout()).to(DEVICE)
    before = meter.live
    gradcache.step(model, data(8, 4).split(2), coupled)
    assert meter.live - before == sum(p.nbytes for p in model.parameters())


@unaudited()
def check_running_out_of_memory_is_undone():
    model, batches = mlp(nn.Dropout()).to(DEVICE), data(8, 4).split(2)
    gradcache.step(model, batches, coupled)
    meter.reset()
    gradcache.step(model, batches, coupled)
    needed = meter.peak - meter.live
    for room in range(0, needed, needed // 25):
        with scenarios.unchanged(DEVICE, model):
            meter.limit = meter.live + room
            with pytest.raises(torch.OutOfMemoryError):
                gradcache.step(model, batches, coupled)
            meter.limit = None
    model.zero_grad()
    scenarios.assert_in_order(DEVICE, model, batches)


@unaudited()
def check_the_next_copy_overlaps_each_forward():
    """Only the last forward of each of the two passes has no next input to copy."""
    under_way = []
    model = mlp().to(DEVICE)
    with prefetching() as side:
        model.register_forward_pre_hook(lambda *_: under_way.append(len(side.pending)))
        gradcache.step(model, data(16, 4).split(2), coupled)
    for one_pass in (under_way[:8], under_way[8:]):
        assert set(one_pass[:-1]) == {1} and one_pass[-1] <= 1
    assert side.copies == len(under_way), "Each forward's input is copied once."


def check_the_host_pins_only_so_much_ahead():
    for limit, expected in ((0, 3), (2**27, 16)):
        with prefetching() as side, mock.patch.object(transfer, "PINNED_BYTES", limit):
            with torch.no_grad():
                gradcache.step(mlp().to(DEVICE), data(32, 4).split(2), coupled)
            assert side.most_unawaited == expected


def check_a_missing_wait_would_show():
    for stream, error in ((MainStream, gradcache.GradCacheError), (SideStream, AssertionError)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
            patch.setattr(stream, "wait_stream", lambda *_: None)
            with prefetching():
                scenarios.dropout_replays(DEVICE)


def check_a_generator_of_device_tensors_does_not_fill_the_device():
    def peak(count, layers, offload):
        twin = Apply(lambda self, x: self.net(x[:, :4]), net=mlp(*layers))
        model, x = copy.deepcopy(twin).to(DEVICE), data(2 * count, WIDTH)
        meter.reset()
        before = meter.live
        gradcache.step(model, (b.to(DEVICE) for b in x.split(2)), coupled, offload=offload)
        held = (meter.peak - before) / MICRO_BATCH_BYTES
        coupled(twin(x)).backward()
        assert_same(scenarios.copy_to_host(model), twin)
        return held

    with tempfile.TemporaryDirectory() as directory:
        for layers in ([], [nn.BatchNorm1d(6)]):
            for offload in ("auto", directory):
                assert peak(24, copy.deepcopy(layers), offload) < 3.1


def check_inputs_that_a_cuda_graph_made_are_copied():
    twin, x = mlp(), data(8, 4)
    model, made = copy.deepcopy(twin).to(DEVICE), x.to(DEVICE)
    with (
        mock.patch.object(cudagraphs, "in_use", lambda: True),
        mock.patch.object(torch.compiler, "cudagraph_mark_step_begin", made.zero_),
    ):
        gradcache.step(model, gradcache.split(made, 2), coupled)
    coupled(twin(x)).backward()
    assert_same(scenarios.copy_to_host(model), twin)


@unaudited()
def check_float32_totals_go_to_the_host_where_the_device_has_no_room():
    model = Apply(lambda m, x: x * m.weight, weight=nn.Parameter(torch.ones(4096).bfloat16()))
    model.to(DEVICE)
    batches = torch.ones(320, 1).bfloat16().split(1)
    meter.reset()
    gradcache.step(model, batches, torch.sum, forward=lambda m, x: m(x)[:, :1])
    assert model.weight.grad[0].item() == 320
    assert meter.reads == 2 + 1 + 1 + len(range(8, 320, 16))


def check_a_large_input_is_not_loaded_ahead():
    """Samples of shape (80, 105, 90) take a large part of a step's memory."""
    twin = Apply(lambda self, x: self.net(x[:, :4]), net=mlp())
    model, x = copy.deepcopy(twin).to(DEVICE), data(8, 2**19)
    with prefetching():
        meter.reset()
        before = meter.live
        gradcache.step(model, gradcache.split(x, 2), coupled)
    assert 1 <= (meter.peak - before) / x[:2].nbytes < 1.01
    coupled(twin(x)).backward()
    assert_same(scenarios.copy_to_host(model), twin)
