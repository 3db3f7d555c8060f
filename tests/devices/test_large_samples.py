"""The main job on a CUDA device: 128 samples of shape (80, 105, 90) under the CLIP loss."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradcache
from tests.benchmarks.harness import distance, gradient, tf32
from tests.benchmarks.peers import dense_clip
from tests.support.card import DEVICE, copy_to_host, peak, room, unchanged
from tests.support.measure import MIB, peak_bytes

pytestmark = pytest.mark.cuda
NORMS = {"GroupNorm": lambda width: nn.GroupNorm(4, width), "BatchNorm": nn.BatchNorm2d}
LIMITS = {"GroupNorm": 1.1, "BatchNorm": 1.25}  # Of the peak, over that of two samples.


@pytest.fixture(scope="module", params=NORMS)
def job(request):
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs), nn.GELU()

    torch.manual_seed(0)
    norm, head = NORMS[request.param], (nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 700))
    host = nn.Sequential(*block(80, 32, 1), *block(32, 32, 1), *block(32, 32, 2), *head)
    x, y = torch.randn(128, 80, 105, 90).add_(torch.randn(128, 80, 1, 1)), torch.randn(128, 700)
    model, targets = copy.deepcopy(host).to(DEVICE), y.to(DEVICE)
    clip = gradcache.losses.CLIPLoss(temperature=0.1)

    def plain(rows):
        clip(copy.deepcopy(model)(x[:rows].to(DEVICE)), targets[:rows]).backward()

    def step(size):
        gradcache.step(model, gradcache.split(x, size), lambda z: clip(z, targets))

    with tf32(False):
        two = peak(lambda: plain(2))
        dense_clip(host.double()(x.double()), y.double(), 10).backward()
        start = copy.deepcopy(model.state_dict())
        yield SimpleNamespace(**locals(), limit=LIMITS[request.param])


def assert_exact(job):
    assert distance(gradient(job.model.parameters()), gradient(job.host.parameters())) < 1e-4
    for ours, theirs in zip(copy_to_host(job.model).buffers(), job.host.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs, check_dtype=False)


@pytest.fixture
def small_card(job):
    """It has room for two samples, and for the allocator's rounding to blocks of 20 MiB."""
    job.model.zero_grad()
    job.model.load_state_dict(job.start)
    with room(job.two + 24 * MIB):
        yield


def test_all_samples_take_the_memory_of_two(job, small_card):
    with pytest.raises(torch.OutOfMemoryError):
        job.plain(128)
    assert peak_bytes(lambda: job.step(2), DEVICE) <= job.limit * job.two
    assert_exact(job)


def test_a_step_that_runs_out_is_undone_and_a_size_is_found(job, small_card):
    with unchanged(job.model), pytest.raises(torch.OutOfMemoryError):
        job.step(16)
    job.step("auto")
    assert_exact(job)
