"""State that the forward moves ends as after one call on the whole batch, or is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from gradcache import split, step, verify
from tests.support.auditing import (
    assert_same_state,
    assert_trains_alike,
    every_way,
    refused,
    two_ways,
)
from tests.support.reference import Apply, assert_in_order, coupled, data, mlp

pytestmark = pytest.mark.filterwarnings("error", "ignore:Exact BatchNorm")


def second_moment(m, x):
    m.square.mul_(0.8).add_(x.detach().square().mean(0), alpha=0.2)
    return x


def scaled_by_the_last_step(m, x):
    out = x / m.scale
    m.scale = 0.7 * m.scale + 0.3 * x.detach().abs().mean(0)
    return out


def totals(m, x):
    m.rows += len(x)
    m.total += x.detach().sum(0)
    return x


def warming_up(m, x):
    m.calls += 1
    return x * (m.calls.double() / 4).tanh()


def largest(m, x):
    m.peak = torch.maximum(m.peak, x.detach().amax(0))
    return x


def logged(m, x):
    m.ring.copy_(torch.cat([m.ring, x.detach()])[-len(m.ring) :])
    return x


def usage_in_a_grad(m, x):
    usage = x.detach().softmax(1).sum(0)
    m.bias.grad = usage if m.bias.grad is None else m.bias.grad + usage
    return x + m.bias


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


EXACT = {
    "running mean": lambda: Apply(second_moment, {"square": zeros(6) + 1}),
    "read, then rebound": lambda: Apply(scaled_by_the_last_step, {"scale": zeros(6) + 1}),
    "totals": lambda: Apply(totals, {"rows": torch.tensor(0), "total": zeros(6)}),
    "call counter": lambda: Apply(warming_up, {"calls": torch.tensor(0)}),
    "maximum": lambda: Apply(largest, {"peak": zeros(6) - 9}),
    "queue": lambda: Apply(logged, {"ring": zeros(16, 6)}),
    "a buffer's grad": lambda: Apply(usage_in_a_grad, {"bias": data(6)}),
    "spectral norm": lambda: spectral_norm(nn.Linear(6, 6)),
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()
    ),
    "BatchNorm of weights": lambda: Apply(
        lambda m, x: x @ m.norm(m.basis), norm=nn.BatchNorm1d(6), basis=nn.Parameter(data(6, 6))
    ),
}


def assert_exact(model, run, cut, batches=None):
    assert_trains_alike(
        model,
        lambda model, x: run(model, cut(x), coupled),
        lambda twin, x: coupled(twin(x)),
        [data(rows, 4) for rows in (11, 9, 10)] if batches is None else batches,
    )


@two_ways
@pytest.mark.parametrize("kind", EXACT)
def test_state_moves_once_for_the_batch(kind, run, cut):
    assert_exact(mlp(EXACT[kind]()), run, cut)


@every_way
@pytest.mark.parametrize("more", [nn.Identity(), nn.BatchNorm1d(6)], ids=["alone", "BatchNorm"])
def test_each_tensor_has_its_own_rule(more, run, cut):
    kinds = "read, then rebound", "totals", "call counter"
    assert_exact(mlp(copy.deepcopy(more), *(EXACT[kind]() for kind in kinds)), run, cut)


UPDATES = {
    "in place": lambda key, query: key.lerp_(query, 0.3),
    "through data": lambda key, query: key.data.mul_(0.7).add_(query.data, alpha=0.3),
    "rebinding data": lambda key, query: setattr(key, "data", key.data * 0.7 + query.data * 0.3),
}


def moco(update, *middle):
    """The key encoder starts as a copy, so the first update changes nothing, or only rounds."""

    def forward(m, x):
        with torch.no_grad():
            for key, query in zip(m.key.parameters(), m.query.parameters(), strict=True):
                UPDATES[update](key, query)
            keys = m.key(x.flip(1))
        return m.query(x) * keys

    query = mlp(*middle)
    return Apply(forward, query=query, key=copy.deepcopy(query).requires_grad_(False))


@two_ways
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_a_momentum_encoder(has_batch_norm, update, run, cut):
    assert_exact(moco(update, *[nn.BatchNorm1d(6)] * has_batch_norm), run, cut)


@pytest.mark.parametrize("update", UPDATES)
def test_a_momentum_encoder_with_an_automatic_size(update):
    assert_exact(moco(update), step, lambda x: split(x, "auto"))


@two_ways
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("place", ["loss", "backward"])
def test_an_error_takes_moved_weights_back(place, update, run, cut):
    def fail(*_):
        raise ZeroDivisionError

    def failing(z):
        fail() if place == "loss" else z.register_hook(fail)
        return coupled(z)

    model = moco(update)
    for key in model.key.parameters():
        key.add_(0.1)
    before = copy.deepcopy(model)
    with pytest.raises(ZeroDivisionError):
        run(model, cut(data(9, 4)), failing)
    if run is step or place == "loss":  # A cached loss's forward is over once it has returned.
        assert_same_state(model, before)
    assert_exact(model, run, cut)


def outliers(m, x):
    if (is_far := x.detach().abs().amax(1) > 50).any():
        m.outliers += is_far.sum()
    return x.clamp(-3, 3)


@every_way
@pytest.mark.parametrize("quiet_steps", [0, 2])
def test_state_that_only_a_late_micro_batch_moves(quiet_steps, run, cut):
    model = nn.Sequential(Apply(outliers, {"outliers": torch.tensor(0)}), mlp())
    batches = data(quiet_steps + 2, 18, 4)
    batches[quiet_steps:, [10, 14]] = 100
    assert_exact(model, run, cut, batches)
    assert model[0].outliers == 4


@two_ways
def test_late_state_that_no_rule_fits_is_refused(run, cut):
    def shrinking(m, x):
        if x.abs().max() > 50:
            m.scale.mul_(x.detach().std() / 100)
        return x.clamp(-3, 3)

    model, x = nn.Sequential(Apply(shrinking, {"scale": zeros() + 1}), mlp()), data(18, 4)
    x[[10, 14]] = 100
    with refused(model, "0.scale"):
        run(model, cut(x), coupled)


def competitive(m, x):
    """Online k-means, in which each centre moves towards the mean of its own rows."""
    nearest = (x.detach()[:, None] - m.moved).square().sum(2).argmin(1)
    out = x + m.moved[nearest]
    for index in nearest.unique():
        m.moved[index] += 0.3 * (x.detach()[nearest == index].mean(0) - m.moved[index])
    return out


def running_deviation(m, x):
    m.moved.lerp_(x.detach().std(0, correction=0), 0.2)
    return x


def updated_before_it_is_read(m, x):
    m.moved.lerp_(x.detach().mean(0), 0.2)
    return x - m.moved.mean(0)


NO_RULE = [competitive, running_deviation, updated_before_it_is_read]


@two_ways
@pytest.mark.parametrize("layer", NO_RULE)
def test_state_that_no_rule_fits_is_refused_by_name(layer, run, cut):
    model = mlp(Apply(layer, {"moved": data(3, 6) / 3}))
    with refused(model, r'(?s)1\.moved.*state="micro"'):
        run(model, cut(data(12, 4)), coupled)


@pytest.mark.parametrize("options", [{"state": "micro"}, {"check": False}], ids=str)
@pytest.mark.parametrize("layer", NO_RULE)
def test_the_remedy_advances_it_for_each_micro_batch(layer, options):
    model = mlp(Apply(layer, {"moved": data(3, 6) / 3}), EXACT["spectral norm"]())
    assert_in_order(model, data(12, 4), 3, **options)


@pytest.mark.parametrize("kind", [*EXACT, "momentum encoder"])
def test_verify_is_conclusive(kind):
    model = mlp(EXACT[kind]()) if kind in EXACT else moco("in place")
    for key in () if kind in EXACT else model.key.parameters():
        key.add_(0.1)
    before, batches = copy.deepcopy(model), split(data(11, 4), 3)
    report = verify(model, batches, coupled)
    assert report.ok and report.conclusive, report
    assert_same_state(model, before)


def test_verify_shows_what_advancing_for_each_micro_batch_changes():
    report = verify(mlp(EXACT["running mean"]()), split(data(9, 4), 3), coupled, state="micro")
    assert report.conclusive and report.faults == ["1.square"]
