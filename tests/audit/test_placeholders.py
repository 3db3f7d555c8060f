"""An output that cannot be joined matters only if the loss reads it."""

import copy

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, split, step, verify
from tests.support.reference import assert_close, data

FAULTS = {
    "pairwise": lambda z: z @ z.T,
    "mean": lambda z: z.square().mean(),
    "mixed": lambda z: z - z.mean(0),
    "numbered": lambda z: torch.arange(len(z)),
}
READINGS = {
    "method": lambda extra: extra.sum(),
    "operator": lambda extra: (1 + extra).sum(),
    "in a list": lambda extra: torch.stack([extra, extra]).sum(),
    "keyword": lambda extra: torch.sum(input=extra),
    "length": lambda extra: len(extra),
    "shape": lambda extra: sum(extra.shape),
    "python": lambda extra: extra.tolist()[0],
}


class WithExtras(nn.Module):
    def __init__(self, *faults):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh()).double()
        self.faults = faults

    def forward(self, x):
        z = self.body(x)
        return {**{fault: FAULTS[fault](z) for fault in self.faults}, "z": z}


def on_latents(z, **_):
    return (z @ z.T).logsumexp(1).mean()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("faults", [*zip(FAULTS), tuple(FAULTS)], ids="+".join)
def test_a_loss_that_ignores_it_is_exact(faults, size):
    model, x = WithExtras(*faults), data(8, 4)
    twin = copy.deepcopy(model)
    step(model, split(x, size), on_latents)
    cached_loss(model, split(x, size), on_latents).backward()  # From the remembered verdict.
    for _ in range(2):
        on_latents(**twin(x)).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-10, atol=1e-12)
    for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_loss_that_reads_it_is_refused_even_after_one_that_did_not(fault, reading):
    model, batches = WithExtras(fault), split(data(8, 4), 2)
    step(model, batches, on_latents)
    model.zero_grad()
    with pytest.raises(GradCacheError, match=rf"output\['{fault}'\]"):
        step(model, batches, lambda **out: on_latents(**out) + READINGS[reading](out[fault]))
    assert all(weight.grad is None for weight in model.parameters())


def test_verify_names_it_only_if_it_is_read():
    model, batches = WithExtras("mixed"), split(data(8, 4), 2)
    assert verify(model, batches, on_latents).ok
    report = verify(model, batches, lambda z, mixed: on_latents(mixed))
    assert not report.ok and "mixes the samples" in str(report)
