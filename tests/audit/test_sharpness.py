"""Faults that show only at the real size, in one branch, below 16-bit rounding, or late."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gradcache import GradCacheError, split, step
from tests.support.auditing import assert_trains_alike, refused, two_ways
from tests.support.reference import (
    Apply,
    Calls,
    assert_full_batch,
    assert_in_order,
    coupled,
    data,
    mlp,
)

pytestmark = pytest.mark.filterwarnings("error")


def keeps_the_strongest_rows(m, x):
    strength = x.detach().norm(dim=1, keepdim=True)
    return x * (strength >= strength.topk(min(len(x), 10), dim=0).values[-1])


BY_SIZE = {
    "top rows": keeps_the_strongest_rows,
    "a capacity": lambda m, x: x * ((x > 0).cumsum(0) <= 8),
    "large calls only": lambda m, x: x / x.std(0) if len(x) >= 12 else x,
    "groups of six": lambda m, x: x + x.roll(6, 0) if len(x) > 6 else 2 * x,
}


@two_ways
@pytest.mark.parametrize("kind", BY_SIZE)
def test_a_fault_that_a_few_samples_do_not_show(kind, run, cut):
    model = mlp(Apply(BY_SIZE[kind]))
    with refused(model):
        run(model, cut(data(32, 4), 8), coupled)


@two_ways
def test_a_larger_micro_batch_is_audited_anew(run, cut):
    model = mlp(Apply(BY_SIZE["large calls only"]))
    run(model, cut(data(8, 4), 2), coupled)
    model.zero_grad()
    with refused(model):
        run(model, cut(data(32, 4), 8), coupled)


@two_ways
def test_a_model_that_needs_many_rows_but_treats_each_alone(run, cut):
    def picky(m, x):
        assert len(x) >= 6
        return x

    assert_trains_alike(
        mlp(Apply(picky)),
        lambda model, x: run(model, cut(x, 8), coupled),
        lambda twin, x: coupled(twin(x)),
        data(2, 24, 4),
    )


COINS = {
    "torch": lambda: torch.rand(1).item(),
    "numpy": lambda: np.random.uniform(),
    "python": lambda: random.random(),
}


@pytest.mark.parametrize("is_taken", [lambda p: p < 0.2, lambda p: p > 0.8], ids=["low", "high"])
@pytest.mark.parametrize("coin", COINS)
@two_ways
def test_a_random_branch_that_mixes_the_samples(coin, is_taken, run, cut):
    model = mlp(Apply(lambda m, x: x.lerp(x.roll(1, 0), 0.4) if is_taken(COINS[coin]()) else x))
    with refused(model):
        run(model, cut(data(12, 4)), coupled)


@pytest.mark.parametrize("coin", COINS)
def test_a_random_branch_that_does_not(coin):
    layer = Apply(lambda m, x: x + m.inner(x) if COINS[coin]() < 0.5 else x, inner=nn.Linear(6, 6))
    assert_in_order(mlp(layer), data(18, 4), 3)


NOISES = {
    "torch": lambda x: torch.rand_like(x),
    "numpy": lambda x: torch.as_tensor(np.random.normal(size=x.shape)),
    "python": lambda x: x.new_tensor([[random.gauss(0, 1)] for _ in x]),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_neither_hides_a_fault_nor_makes_one(noise):
    assert_in_order(mlp(Apply(lambda m, x: x + NOISES[noise](x))), data(12, 4), 3)
    model = mlp(Apply(lambda m, x: x * (1 + 0.02 * len(x)) + NOISES[noise](x)))
    with refused(model):
        step(model, split(data(12, 4), 3), coupled)


SLIGHT = {
    "none": lambda m, x: x,
    "scale": lambda m, x: x * 1.05 ** np.log2(len(x)),
    "mixing": lambda m, x: x + 0.05 * x.roll(1, 0),
}


@pytest.mark.parametrize("kind", SLIGHT)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_autocast", [True, False], ids=["autocast", "weights"])
def test_five_percent_in_16_bits(is_autocast, dtype, kind):
    stored = torch.float32 if is_autocast else dtype
    model = nn.Sequential(mlp(width=32), Apply(SLIGHT[kind])).to(stored)
    batches = split(data(16, 4).to(stored), 4)
    with torch.autocast("cpu", dtype, enabled=is_autocast):
        if kind == "none":
            expected = coupled(model(torch.cat(batches)).float()).item()
            loss = step(model, batches, lambda z: coupled(z.float()))
            assert loss.item() == pytest.approx(expected, rel=1e-2)
        else:
            with refused(model):
                step(model, batches, lambda z: coupled(z.float()))
    assert {weight.dtype for weight in model.parameters()} == {stored}


def gated():
    """It mixes the samples once its gate is opened, which no switch or type gives away."""
    layer = Apply(lambda m, x: x + m.gate * x.mean(0), {"gate": torch.zeros(())})
    return nn.Sequential(nn.Linear(4, 3), layer).double()


def test_a_fault_that_starts_at_step_50_is_caught():
    model, batches = gated(), split(data(16, 4), 2)
    for _ in range(50):
        step(model, batches, coupled)
    model[1].gate.fill_(0.5)
    with pytest.raises(GradCacheError, match="mixes the samples"):
        for _ in range(500):
            step(model, batches, coupled)


@pytest.mark.slow
def test_the_audit_makes_under_one_percent_of_the_calls_of_1000_steps():
    model, batches = gated(), split(data(8, 4), 2)
    calls, counts = Calls(model), []
    for _ in range(1000):
        before = calls.count
        step(model, batches, torch.sum)
        counts.append(calls.count - before)
    extra = [count - min(counts) for count in counts]
    assert sum(map(bool, extra[11:])) >= 2
    assert sum(extra) < 0.01 * sum(counts)


ZEROS = {
    "a new bias": lambda m, z: m.bias,
    "a logarithm of one": lambda m, z: m.scale.log(),
    "a sum of terms that are zero": lambda m, z: (z * m.bias).sum()[None],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ZEROS)
def test_the_gradient_tells_whether_an_output_of_zero_is_a_sum_or_a_constant(name, size, dtype):
    def forward(model, x):
        return SimpleNamespace(rows=(z := 100 * model.inner(x)), zero=ZEROS[name](model, z))

    weights = {"bias": nn.Parameter(torch.zeros(1)), "scale": nn.Parameter(torch.ones(1))}
    model, x = Apply(forward, inner=mlp(), **weights).to(dtype), data(6, 4).to(dtype)
    loss_fn = lambda z: (z.rows / 100 + z.zero).square().mean()  # noqa: E731
    tolerance = 1e-10 if dtype == torch.float64 else 1e-5
    assert_full_batch(model, x, size, loss_fn, tolerance=tolerance)


def quantized(count=None):
    """LSQ (Esser et al., 2020) scales its step's gradient by the number of elements."""

    def quantize(m, x):
        scale = (7 * (count or x.numel())) ** -0.5
        size = (m.size * (1 - scale)).detach() + m.size * scale
        steps = (x / size).clamp(-8, 7)
        return ((steps.round() - steps).detach() + steps) * size

    return mlp(Apply(quantize, size=nn.Parameter(torch.tensor(0.1))))


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_in_one_small_gradient_among_large_ones(seed):
    torch.manual_seed(seed)
    model, x = quantized().float(), data(32, 4)
    with refused(model, "full batch's count"):
        step(model, split(x.float(), 4), coupled)
    assert_full_batch(quantized(count=32 * 6), x, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_faulty_backward_pass_with_16_bit_weights(dtype):
    def attach(m, x):
        x.register_hook(lambda grad: grad / len(grad))
        return x.clone()

    model = mlp(Apply(attach)).to(dtype)
    with refused(model, "backward pass"):
        step(model, split(data(16, 4).to(dtype), 4), coupled)


def test_a_choice_is_tried_on_more_than_one_pair():
    def with_capacity(m, x):
        choice = nn.functional.one_hot(x.argmax(1), 4)
        return m.expert(x) * ((choice.cumsum(0) * choice).sum(1, keepdim=True) <= 2)

    model = Apply(with_capacity, expert=mlp())
    with refused(model):  # The first two micro-batches leave each expert room.
        step(model, split(torch.eye(4).double()[[0, 1, 2, 3, 2, 2]], 2), coupled)
