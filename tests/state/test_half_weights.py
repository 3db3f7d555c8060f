"""The gradients of 16-bit weights, which are added up in float32."""

import copy

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, split, step
from gradcache._state import sums
from tests.support.auditing import deferred, unaudited
from tests.support.measure import peak_bytes
from tests.support.reference import Apply, assert_same

pytestmark = pytest.mark.slow


def loss_fn(z):
    z = nn.functional.normalize(z.to(torch.promote_types(z.dtype, torch.float32)))
    left, right = z.unflatten(0, (-1, 2)).unbind(1)
    return nn.functional.cross_entropy(10 * left @ right.T, torch.arange(len(left)))


def errors(run, rows, dtype=torch.bfloat16, norm=nn.LayerNorm):
    """The distances from float64 of `run`'s gradient, and of plain training's in `dtype`."""
    ours = nn.Sequential(nn.Linear(32, 32), nn.GELU(), norm(32), nn.Linear(32, 16)).to(dtype)
    plain, exact = copy.deepcopy(ours), copy.deepcopy(ours).double()
    x = (torch.randn(rows // 2, 1, 32) + torch.randn(rows // 2, 2, 32)).flatten(0, 1).to(dtype)
    run(ours, split(x, 1), loss_fn)
    loss_fn(plain(x)).backward()
    loss_fn(exact(x.double())).backward()
    assert all(parameter.grad.dtype == dtype for parameter in ours.parameters())
    *found, expected = (
        torch.cat([p.grad.flatten().double() for p in net.parameters()])
        for net in (ours, plain, exact)
    )
    return [float((gradient - expected).norm() / expected.norm()) for gradient in found]


@pytest.mark.parametrize(
    ("run", "rows", "options"),
    [
        (step, 4096, {}),
        (step, 8, {}),
        (step, 512, {"dtype": torch.float16}),
        (step, 512, {"norm": nn.BatchNorm1d}),
        (deferred, 512, {}),
        (lambda *arguments: step(*arguments, memory="1GiB"), 512, {}),
    ],
)
def test_the_error_is_that_of_plain_training(run, rows, options):
    ours, plain = errors(run, rows, **options)
    assert ours <= 1.5 * plain


def test_without_room_on_the_device_the_totals_are_on_the_host(monkeypatch):
    monkeypatch.setattr(sums, "unreserved_bytes", lambda device: 0)
    ours, plain = errors(step, 1024)
    assert ours <= 1.5 * plain


def test_without_room_anywhere_the_step_is_refused(monkeypatch):
    monkeypatch.setattr(sums, "unreserved_bytes", lambda device: 0)
    monkeypatch.setattr(sums, "memory_budget", lambda: 0)
    with pytest.raises(GradCacheError, match=r"no room.*float32"):
        errors(step, 64)
    ours, plain = errors(step, 8)  # A short sum needs no total.
    assert ours <= 1.5 * plain


def test_a_short_sum_takes_no_copy():
    def peak(count):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).bfloat16()
        return peak_bytes(
            lambda: step(model, split(torch.randn(count, 256).bfloat16(), 1), loss_fn)
        )

    gradients = 8 * 256 * 256 * 2
    assert peak(8) < 1.25 * gradients
    assert 3 * gradients < peak(16) < 3.5 * gradients


@unaudited()
def test_earlier_gradients_are_added_to_and_survive_an_error():
    model = Apply(lambda m, x: x * m.weight, weight=nn.Parameter(torch.ones(1).bfloat16()))
    model.weight.grad = earlier = torch.full((1,), 24.0).bfloat16()
    batches = split(torch.ones(1000, 1).bfloat16(), 1)
    before, calls = copy.deepcopy(model), iter(range(1500))
    before.weight.grad = earlier.clone()
    with pytest.raises(StopIteration):
        step(model, batches, torch.sum, forward=lambda m, x: (next(calls), m(x))[1])
    assert_same(model, before, 0)
    step(model, batches, torch.sum)  # A sum of ones in bfloat16 would stall at 256.
    assert model.weight.grad is earlier and earlier.item() == 1024
