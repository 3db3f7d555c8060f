"""Steps beside other threads: other steps, and prefetchers that draw random numbers."""

import random
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch._dynamo
from torch import nn

from gradcache import split, step, verify
from gradcache.losses import ContrastiveLoss
from tests.support.models import block
from tests.support.paths import ROOT
from tests.support.reference import Apply, assert_in_order, assert_matches, coupled, data, mlp

DRAWS = {
    "python": random.random,
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
}


def test_overlapping_steps_leave_torch_as_it_was():
    first_is_in, second_is_in, first_is_done = (threading.Event() for _ in range(3))
    forward_of_sync_batch_norm, losses = nn.SyncBatchNorm.forward, []

    def work(mine, other, afterwards):
        def forward(model, x):
            mine.set()
            assert other.wait(30)
            return model(x)

        losses.append(
            step(mlp(nn.SyncBatchNorm(6)), split(data(8, 4), 2), coupled, forward=forward)
        )
        afterwards.set()

    first = threading.Thread(target=work, args=(first_is_in, second_is_in, first_is_done))
    second = threading.Thread(target=work, args=(second_is_in, first_is_done, threading.Event()))
    first.start()
    assert first_is_in.wait(30)
    second.start()
    first.join(60), second.join(60)
    assert len(losses) == 2 and torch._dynamo.eval_frame._stance.stance == "default"
    assert nn.SyncBatchNorm.forward is forward_of_sync_batch_norm
    assert torch._C._functorch._is_vmap_fallback_enabled()


@contextmanager
def prefetching(draw):
    drawn, stop = [], threading.Event()

    def prefetch():
        while not stop.wait(0.0002):
            drawn.append(draw())

    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()


class Custom(ContrastiveLoss):
    def anchor_loss(self, scores, pairs):
        time.sleep(0.001)
        return scores.logsumexp(1)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("layers", ["plain", "recorded", "hooked"])
def test_a_generator_that_only_another_thread_draws_from_is_never_rewound(kind, layers):
    slow = Apply(lambda m, x: (time.sleep(0.001), x)[1])
    model, loss = mlp(slow, *[block()] * (layers != "plain")), Custom(tile_size=4)
    if layers == "hooked":
        model[0].register_forward_hook(lambda *_: None)
    batches = split(data(12, 4), 2)
    with prefetching(DRAWS[kind]) as drawn:
        for _ in range(3):
            step(model, batches, lambda z: loss(z, z))
    assert len(set(drawn)) == len(drawn) > 10 and sys.getprofile() is None


@pytest.mark.parametrize("kind", [*DRAWS, "dropout"])
@pytest.mark.parametrize("has_norm", [False, True])
@prefetching(lambda: sum(range(1000)))
def test_the_models_own_draws_are_replayed_however_busy_other_threads_are(kind, has_norm):
    layer = nn.Dropout(0.3) if kind == "dropout" else Apply(lambda m, x: x * DRAWS[kind]())
    if not has_norm:
        return assert_in_order(mlp(layer), data(12, 4))
    model, x = mlp(layer, block()), data(12, 4)

    def plain(twin):
        return coupled(twin[2:](torch.cat([twin[:2](piece) for piece in x.split(2)])))

    assert_matches(model, split(x, 2), coupled, plain)


@prefetching(lambda: sum(range(1000)))
def test_verify_repeats_the_draws_however_busy_other_threads_are():
    assert verify(mlp(nn.Dropout(0.3)), split(data(8, 4), 2), coupled).ok


MANY = """
import random, sys, torch, gradcache
def resident():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
model, x = torch.nn.Linear(2, 2), torch.randn(int(sys.argv[1]), 2)
def run(x):
    batches = gradcache.split(x, 2)
    for stream in (batches, iter(batches)):
        forward = lambda model, x: model(x) * random.random()
        gradcache.step(model, stream, lambda z: z.square().mean(), forward=forward)
run(x[:16])
before = resident()
run(x)
print(resident() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_random_states_take_little_memory():
    """The aim is 150 MiB for 65,536 samples. An eighth of them takes an eighth of that."""
    command = [sys.executable, "-c", MANY, "8192"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert float(done.stdout) < 150 / 8
