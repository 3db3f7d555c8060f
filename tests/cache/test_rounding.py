"""The replay check on devices that do not repeat their own rounding."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradcache import GradCacheError, split, step
from gradcache import _precision as rounding
from tests.support.auditing import unaudited
from tests.support.reference import Apply, assert_in_order, coupled, data, mlp

NOISE = random.SystemRandom()  # A step cannot rewind it, as it cannot rewind the order of atomics.


@pytest.fixture
def cudnn_defaults(monkeypatch):
    """The host passes for a GPU under torch's default flags."""
    uses_tf32 = rounding.uses_tf32
    monkeypatch.setattr(rounding, "uses_tf32", lambda _, op: uses_tf32(torch.device("cuda"), op))


def jitter(size, dtype=torch.float32):
    """Like real rounding, it goes away where the audit computes in a wider type."""

    def layer(m, x):
        noise = size * NOISE.choice([-1, 1]) * NOISE.uniform(0.5, 1)
        return x * (1 + noise * (x.dtype == dtype))

    return Apply(layer)


CONVOLUTIONS = {
    "module": lambda: nn.Conv1d(2, 2, 1),
    "frozen": lambda: nn.Conv1d(2, 2, 1).requires_grad_(False),
    "function": lambda: Apply(lambda m, x: F.conv1d(x, m.w), w=nn.Parameter(torch.randn(2, 2, 1))),
    "recurrent": lambda: Apply(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 4, batch_first=True)),
}


@pytest.mark.usefixtures("cudnn_defaults")
@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.BatchNorm1d(2)])
@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.filterwarnings("error")
def test_tf32_convolutions_raise_no_false_alarm(kind, norm):
    model = nn.Sequential(CONVOLUTIONS[kind](), norm(), nn.Linear(4, 4), jitter(5e-4))
    x = torch.randn(32, 2, 4)
    loss = step(model, split(x, 2), coupled)
    torch.testing.assert_close(loss, coupled(model(x)).detach(), rtol=5e-3, atol=0)


@pytest.mark.usefixtures("cudnn_defaults")
@unaudited()
def test_a_model_without_them_keeps_the_tolerance_of_float32():
    with pytest.raises(GradCacheError, match="at most 1e-04"):
        step(mlp(jitter(5e-3)).float(), split(torch.randn(32, 4), 2), coupled)


@pytest.mark.usefixtures("cudnn_defaults")
@unaudited()
def test_so_does_one_that_has_switched_tf32_off(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "conv", SimpleNamespace(fp32_precision="ieee"))
    model = nn.Sequential(nn.Conv1d(2, 2, 1), jitter(5e-4))
    with pytest.raises(GradCacheError, match="at most 1e-04"):
        step(model, split(torch.randn(32, 2, 4), 2), coupled)


def flipping(calls_with_a_flip, noise):
    """In those calls the first row takes another expert."""
    calls = itertools.count()

    def route(m, x):
        return torch.cat([-x[:1], x[1:]]) if next(calls) in calls_with_a_flip else x

    return mlp(Apply(route), jitter(noise, torch.float64))


@pytest.mark.parametrize(("flips", "noise"), [({20}, 1e-12), ({20, 22}, 1e-12), ({20}, 0)])
@unaudited()
def test_a_flipped_choice_is_an_error(flips, noise):
    with pytest.raises(GradCacheError, match=r"micro-batch 4 .* differs by"):
        step(flipping(flips, noise), split(data(32, 4), 2), coupled)


@pytest.mark.filterwarnings("error")
def test_rounding_alone_is_none():
    assert_in_order(flipping((), noise=1e-12), data(32, 4))
