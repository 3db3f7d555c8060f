import copy
import random

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, split, verify
from gradcache.losses import CLIPLoss
from tests.support.reference import Apply, assert_same, coupled, data, draws, mlp, seed


def centred(m, x):
    out = x - m.mean
    m.mean.lerp_(x.detach().mean(0), 0.3)
    return out


def hand_written_norm(m, x):
    m.mean.lerp_(x.detach().mean(0), 0.3)
    return x - x.mean(0)


def counter(m, x):
    m.calls += 1
    return x * m.calls


def normalised_gradient(m, x):
    x.register_hook(lambda grad: grad / grad.norm())
    return x


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "layer",
    [
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.BatchNorm1d(6).eval(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
        Apply(lambda m, x: x * random.random()),
        Apply(centred, {"mean": torch.zeros(6)}),
    ],
)
def test_exact_models_pass_and_are_left_untouched(layer, dtype):
    model, x = mlp(copy.deepcopy(layer)).to(dtype), data(7, 4).to(dtype)
    twin = copy.deepcopy(model)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    twin[0].weight.grad = torch.ones_like(model[0].weight)
    seed()
    report = verify(model, iter(split(x, 2)), coupled)
    after = draws()
    seed()
    assert report.ok and report.conclusive, report
    assert "OK: step equals" in str(report) and "0.weight.grad" in str(report)
    assert after == draws()
    assert_same(model, twin, 0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    "layer",
    [
        Apply(lambda m, x: x - 0.5 * x.mean(0)),
        Apply(lambda m, x: x + x.detach().std(0, correction=0)),
        Apply(lambda m, x: (x @ x.T).softmax(1) @ x),
        Apply(hand_written_norm, {"mean": torch.zeros(6)}),
    ],
)
def test_mixing_is_noticed(layer, dropout, size):
    model = mlp(nn.Dropout(dropout), copy.deepcopy(layer)).float()
    report = verify(model, split(torch.randn(8, 4), size), coupled)
    assert not report.ok and not report
    assert "mixes the samples" in " ".join(str(report).split())


def test_a_fault_smaller_than_rounding_is_still_found():
    model = mlp(Apply(lambda m, x: x + 1e-3 * x.mean(0))).bfloat16()
    assert not verify(model, split(data(8, 4).bfloat16(), 2), coupled).ok


def test_rounding_under_autocast_is_no_fault():
    scaler = torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        report = verify(mlp().float(), split(torch.randn(16, 4), 2), coupled, scaler=scaler)
    assert report.ok and "in float64" in str(report)
    assert max(report.as_given.values()) > 1e-4


def test_a_model_that_cannot_run_in_float64():
    report = verify(
        mlp(Apply(lambda m, x: x.float())).float(), split(torch.randn(8, 4), 2), coupled
    )
    assert report.ok and "does not run in float64" in str(report)


@pytest.mark.parametrize(
    ("layer", "options", "cause"),
    [
        (nn.BatchNorm1d(6), {"batch_norm": "micro"}, 'batch_norm="micro"'),
        (Apply(counter, calls=0), {}, "call counter"),
        (Apply(counter, calls=0), {"check": False}, "call counter"),
        (Apply(normalised_gradient), {}, "not a sum over micro-batches"),
    ],
)
def test_the_cause_is_named(layer, options, cause):
    report = verify(mlp(layer), split(data(8, 4), 2), coupled, **options)
    assert not report.ok
    assert cause in " ".join(str(report).split())
    assert getattr(layer, "calls", 0) == 0


def test_only_the_parameters_behind_a_fault_are_marked():
    lines = str(verify(mlp(Apply(normalised_gradient)), split(data(8, 4), 2), coupled)).splitlines()
    assert [line.split()[0] for line in lines if line.endswith("differs")] == [
        "0.weight.grad",
        "0.bias.grad",
    ]


def test_towers_and_the_losss_parameters():
    x, loss = data(6, 4), CLIPLoss(learnable=True).double()
    report = verify((mlp(), mlp()), (split(x, 2), split(x, 4)), loss)
    assert report.ok
    assert "tower 1: 0.weight.grad" in str(report) and "loss: log_scale.grad" in str(report)


def test_nested_batches_are_joined():
    batch = {"x": data(5, 4), "names": list("abcde"), "shift": data(1, 4), "mode": "train"}
    report = verify(
        mlp(),
        split(batch, 2),
        coupled,
        forward=lambda m, b: m(b["x"] + b["shift"])[: len(b["names"])],
    )
    assert report.ok and "the full batch" in str(report)


def test_micro_batches_that_cannot_be_joined():
    batches = [data(2, length, 4) for length in (3, 5, 2)]
    report = verify(mlp(), batches, coupled, forward=lambda m, x: m(x).mean(1))
    assert report.ok and not report.conclusive


def test_bad_arguments_raise():
    with pytest.raises(GradCacheError, match="split"):
        verify(mlp(), data(4, 4), coupled)
    with pytest.raises(GradCacheError, match="no micro-batches"):
        verify(mlp(), [], coupled)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: m(x) * torch.arange(len(x))[:, None], "their place"),
        (lambda m, x: m(x) / len(x), "number of rows"),
        (lambda m, x: normalised_gradient(m, m(x)), "not a sum over micro-batches"),
    ],
)
def test_dropout_hides_no_fault(forward, cause):
    report = verify(mlp(nn.Dropout(0.3)), split(data(8, 4), 2), coupled, forward=forward)
    assert not report.ok and cause in " ".join(str(report).split())


def test_graphs_made_before_the_call_survive_it():
    model, x = mlp(), data(6, 4).requires_grad_()
    scale, hidden = model[0].bias.exp().sum(), x.sin()
    report = verify(model, split(hidden, 2), coupled, forward=lambda m, h: m(h) * scale)
    assert report.ok and "shape [2, 4].grad" in str(report)
    (scale + hidden.sum()).backward()
    assert torch.equal(x.grad, x.cos())


DRAWS = [
    torch.randn_like,
    torch.rand_like,
    lambda x: torch.randn(x.shape, dtype=x.dtype),
    lambda x: torch.randint(1, 3, x.shape),
    lambda x: torch.empty_like(x).uniform_(-1),
    lambda x: torch.empty_like(x).normal_(0, 2),
    lambda x: torch.bernoulli(x.sigmoid().detach()),
    lambda x: nn.functional.dropout(x),
]


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("middle", [[], [nn.BatchNorm1d(6)]])
def test_draws_outside_eval_modes_reach_neither_hide_a_fault_nor_make_one(draw, middle):
    def stacked(model, x):
        return model(torch.cat([x + draw(x), x.flip(1)]))

    def stopped(model, x):
        z = model(x + draw(x))
        return z * z.detach()

    model, batches = mlp(*copy.deepcopy(middle)), split(data(8, 4), 2)
    assert not verify(model, batches, coupled, forward=stacked, check=False).ok
    assert verify(model, batches, coupled, forward=stacked).ok
    assert verify(model, batches, coupled, forward=stopped).ok


def test_a_counter_does_not_hide_mixing():
    layer = Apply(lambda m, x: x - x.mean(0).detach() + 0 * m.calls.add_(1), {"calls": data(())})
    assert "mixes the samples" in verify(mlp(layer), split(data(8, 4), 2), coupled).cause


def redrawn(m, x):
    while (draw := torch.rand(())) < 0.7:
        pass
    return x * draw


@pytest.mark.slow
@pytest.mark.parametrize("function", [redrawn, lambda m, x: x @ data(6, 6).inverse()])
def test_a_model_that_cannot_run_on_constant_draws(function):
    assert verify(mlp(Apply(function)), split(data(8, 4), 2), coupled).ok


def test_without_the_full_batch_it_is_inconclusive_until_it_is_given_that():
    def pooled(model, x):
        return (model(x) * (x != 0).any(2, keepdim=True)).sum(1)

    batches = [data(2, length, 4) for length in (3, 5, 2)]
    report = verify(mlp(), batches, coupled, forward=pooled)
    assert report.ok and not report.conclusive
    assert str(report).startswith("INCONCLUSIVE") and "whole=" in str(report)
    whole = torch.cat([nn.functional.pad(x, (0, 0, 0, 5 - x.shape[1])) for x in batches])
    report = verify(mlp(), batches, coupled, forward=pooled, whole=whole)
    assert report.ok and report.conclusive and str(report).startswith("OK")
    report = verify(mlp(), batches[::-1], coupled, forward=pooled, whole=whole)
    assert not report.ok and "order" in report.cause


def test_towers_need_a_whole_batch_each():
    x, model = data(6, 4), mlp()
    arguments = (model, model), (split(x, 2), split(-x, 3)), CLIPLoss()
    assert verify(*arguments, whole=(x, -x)).conclusive
    with pytest.raises(GradCacheError, match="full batch of each"):
        verify(*arguments, whole=x)
