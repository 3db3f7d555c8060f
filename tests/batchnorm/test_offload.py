"""What exact BatchNorm holds in memory and on disk."""

import copy
import errno
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision

from gradcache import GradCacheError, split, step
from tests.support.measure import peak_bytes
from tests.support.models import block, bottlenecks
from tests.support.reference import assert_same, coupled, data, mlp


@pytest.mark.slow
@pytest.mark.parametrize(("hooked", "counts"), [(False, (8, 64)), (True, (12,))])
def test_with_files_a_resnet_takes_the_memory_of_two_samples(hooked, counts, tmp_path):
    model = torchvision.models.resnet18(num_classes=16)
    if hooked:
        model.layer2.register_forward_hook(lambda *_: None)

    def peak(run):
        model.zero_grad()
        return peak_bytes(run)

    def cached(rows):
        batches = (torch.randn(2, 3, 128, 128) for _ in range(rows // 2))
        return peak(lambda: step(model, batches, coupled, offload=tmp_path))

    plain = peak(lambda: coupled(model(torch.randn(2, 3, 128, 128))).backward())
    assert max(map(cached, counts)) <= 1.25 * plain


def test_with_files_the_peak_is_flat_once_the_pieces_have_stopped_widening(tmp_path):
    model = bottlenecks(2).append(torch.nn.Linear(32, 1))  # So that the cache is next to nothing.

    def peak(rows):
        batches = (torch.randn(2, 3, 32, 32) for _ in range(rows // 2))
        model.zero_grad()
        return peak_bytes(
            lambda: step(model, batches, lambda z: z.square().sum(), offload=tmp_path)
        )

    peak(4)  # The first step includes the audit.
    assert peak(64) <= 1.001 * peak(32)


RESIDENT = """
import resource, sys, torch, gradcache
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(*(m for _ in range(4) for m in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))))
for rows, offload in ((32, sys.argv[1]), (320, sys.argv[1]), (320, "auto")):
    batches = (torch.randn(2, 8, 128, 128) for _ in range(rows // 2))
    forward = lambda model, x: model(x).mean((2, 3))
    gradcache.step(model, batches, lambda z: z.square().sum(), forward=forward, offload=offload)
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_bears_that_out(tmp_path):
    """How the heap fragments differs between processes, so the best of three counts."""
    command, root = [sys.executable, "-c", RESIDENT, str(tmp_path)], Path(__file__).parents[2]
    for _ in range(3):
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=root)
        small, large, in_memory = map(float, done.stdout.split())
        if large - small < 20:
            break
    assert large - small < 20  # MiB
    assert in_memory - small > 600


def test_a_full_disk_names_the_size_and_is_undone(tmp_path, monkeypatch):
    from gradcache._memory.files import Files

    model, write, writes = mlp(block(), block()), Files.allocate, iter(range(3))
    before = copy.deepcopy(model)

    def filling(*args):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*args)

    monkeypatch.setattr(Files, "allocate", filling)
    with pytest.raises(GradCacheError, match=r"needs .*\d") as caught:
        step(model, split(data(8, 4), 2), coupled, offload=tmp_path)
    assert str(tmp_path) in str(caught.value)
    assert_same(model, before, 0)
    assert list(tmp_path.iterdir()) == []


def test_a_generators_inputs_wait_in_files_without_batch_norm_too(tmp_path):
    model = torch.nn.Linear(4096, 2)

    def peak(count):
        batches = (torch.randn(16, 4096) for _ in range(count))
        model.zero_grad()
        return peak_bytes(
            lambda: step(model, batches, lambda z: z.square().sum(), offload=tmp_path)
        )

    peak(4)  # The first step includes the audit.
    assert peak(40) < 1.1 * peak(4)
