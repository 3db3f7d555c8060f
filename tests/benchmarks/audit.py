"""What the audit adds to a run of 1,000 steps."""

import time
from unittest import mock

import torch
from torch import nn

import gradcache
from gradcache._audit import Audit
from tests.benchmarks.harness import DEVICE, markdown
from tests.support.measure import seconds

ROWS, MICRO_BATCH = 64, 4


def cost(rounds):
    """The audit is timed from inside, since its share is smaller than the noise between runs."""
    layers = (layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU(), nn.Dropout()))
    model, x = nn.Sequential(*layers).to(DEVICE), torch.randn(ROWS, 8, 256)
    examine, audits, steps = Audit._examine, [], []

    def timed(*arguments, **options):
        start = time.perf_counter()
        examine(*arguments, **options)
        audits[-1] += time.perf_counter() - start

    def take_step(check=True):
        batches = gradcache.split(x, MICRO_BATCH)
        gradcache.step(model, batches, lambda z: z.square().mean(), check=check)

    seconds(lambda: take_step(check=False), DEVICE)
    with mock.patch.object(Audit, "_examine", timed):
        for _ in range(rounds):
            audits.append(0.0)
            steps.append(seconds(take_step, DEVICE))
    own = sum(steps) - sum(audits)
    cells = [
        f"{1e3 * own / rounds:.1f}",
        f"{1e3 * audits[0]:.1f}",
        f"{audits[0] / (own / rounds) * ROWS / MICRO_BATCH:.1f}",
        f"{sum(audits) / own:.2%}",
    ]
    header = ["Steps", "One step (ms)", "First audit (ms)", "In micro-batches", "Added to the run"]
    return markdown(header, [[f"{rounds:,}", *cells]])
