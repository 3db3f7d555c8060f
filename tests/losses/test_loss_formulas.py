"""Each loss, on each route, against its dense float64 formula."""

import random

import pytest
import torch

from tests.support.dense_losses import assert_same
from tests.support.loss_cases import NAMES, ROUTES, VECTORS, Case, build

every_loss = pytest.mark.parametrize("name", NAMES)
every_route = pytest.mark.parametrize("route", ROUTES)


def both(case, loss, scale):
    """The library's value, the formula's, and everything that they depend on."""
    scale = torch.tensor(scale, dtype=torch.float64, requires_grad=True)
    bias = torch.tensor(-2.0, dtype=torch.float64, requires_grad=True)
    given = {"logit_scale": scale} | ({"logit_bias": bias} if case.name == "siglip" else {})
    return case.actual(loss, **given), case.expected(scale, bias), [*case.inputs, *given.values()]


def check(case, route, scale=7.0, **options):
    assert_same(*both(case, build(case.name, route, normalize=case.normalize, **options), scale))


def flat_gradient(value, inputs, weight=1.0):
    grads = torch.autograd.grad(value, inputs, value.new_tensor(weight), retain_graph=True)
    return torch.cat([grad.double().flatten() for grad in grads]) / weight


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@every_loss
@every_route
@pytest.mark.parametrize("rows", [1, 2, 11])
@pytest.mark.parametrize("distinct_ids", [None, 1, 4])
def test_values_and_gradients(name, route, rows, distinct_ids):
    ids = distinct_ids and torch.randint(distinct_ids, (rows,))
    check(Case(name, rows, ids=ids), route, tile_size=1 if route != "dense" and rows < 3 else None)


@every_loss
@every_route
def test_own_temperature_and_bias(name, route):
    case = Case(name, 8)
    assert_same(
        case.actual(build(name, route, temperature=0.3)), case.expected(1 / 0.3, -10), case.inputs
    )
    loss = build(name, route, temperature=0.3, learnable=True).double()
    log_scale, *bias = loss.parameters()
    expected = case.expected(log_scale.exp(), *bias)
    assert_same(case.actual(loss), expected, [*case.inputs, log_scale, *bias])


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = rng.randint(1, 20)
    ids = rng.choice([None, torch.randint(rng.randint(1, rows), (rows,))])
    case = Case(rng.choice(NAMES), rows, rng.randint(4, 9), ids=ids, normalize=rng.random() < 0.7)
    check(case, "fused", 10 ** rng.uniform(-1, 2.3), tile_size=rng.randint(2, 12))


@every_route
@pytest.mark.parametrize("name", ["supcon", "supcon-2"])
@pytest.mark.parametrize("labels", [torch.arange(7), torch.zeros(7, dtype=torch.int32)])
def test_all_labels_distinct_or_equal(name, route, labels):
    case = Case(name, 7)
    case.labels = labels
    check(case, route)


@every_route
@pytest.mark.parametrize("name", VECTORS)
def test_zero_vectors(name, route):
    case = Case(name, 7)
    case.inputs[0].detach()[1] = 0
    case.inputs[-1].detach()[4] = 0
    check(case, route)


@every_loss
@every_route
def test_large_norms(name, route):
    case = Case(name, 8, normalize=False)
    for x in case.inputs:
        x.detach().mul_(30)
    check(case, route, 1.0)


@every_loss
@every_route
@pytest.mark.parametrize("scale", [100.0, 111.0, 1000.0])
def test_large_scales(name, route, scale):
    check(Case(name, 8), route, scale)


def with_a_far_row(dtype):
    """Row 0's cosines are all near -1, so at a scale of 100 it lies 150 below the shift."""
    case = Case("clip", 9, dtype=dtype)
    for x in case.inputs:
        x.detach()[:, 0] += 10
    case.inputs[0].detach()[0, 0] = -10
    return case


@pytest.mark.parametrize(
    ("far", "scale", "careful"),
    [(False, 20.0, 0), (False, 100.0, 0), (False, 500.0, 1), (True, 100.0, 1)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_quick_and_the_careful_route(monkeypatch, far, scale, careful, dtype):
    calls, original = [], softmax._careful_logsumexps
    monkeypatch.setattr(softmax, "_careful_logsumexps", lambda b: calls.append(b) or original(b))
    case = with_a_far_row(dtype) if far else Case("clip", 40, dtype=dtype)
    actual, expected, inputs = both(case, build("clip", tile_size=7), scale)
    assert len(calls) == careful
    (assert_same if dtype == torch.float64 else assert_float32_close)(actual, expected, inputs)


def assert_float32_close(actual, expected, inputs, weight=1.0):
    """At a scale of 100, rounding alone moves a float32 logit by 1e-5."""
    assert actual.dtype == torch.float32
    assert relative_error(actual, expected) < 2e-6
    for x in inputs:
        assert (
            relative_error(flat_gradient(actual, [x], weight), flat_gradient(expected, [x])) < 5e-5
        )


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize(("scale", "ids"), [(14.0, None), (100.0, torch.arange(601) % 400)])
def test_float32_with_the_default_tiles(name, scale, ids):
    assert_float32_close(*both(Case(name, 601, 40, torch.float32, ids), build(name), scale))


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize("weight", [1e-28, 1e30])
@pytest.mark.parametrize("scale", [1.0, 100.0])
@pytest.mark.parametrize("tile_size", [8, None])
def test_tiny_and_huge_upstream_gradients(name, weight, scale, tile_size):
    case = Case(name, 20, dtype=torch.float32)
    assert_float32_close(*both(case, build(name, tile_size=tile_size), scale), weight)


@every_loss
def test_a_zero_upstream_gradient(name):
    actual, _, inputs = both(Case(name, 7), build(name, "fused"), 7.0)
    assert not flat_gradient(actual * 0, inputs).any()


@every_loss
@every_route
@pytest.mark.parametrize("ids", [None, torch.arange(5) % 3, torch.zeros(5, dtype=torch.long)])
def test_second_derivatives(name, route, ids):
    actual, expected, inputs = both(Case(name, 5, ids=ids), build(name, route), 3.0)

    def penalty(value):
        grads = torch.autograd.grad(value.square() + value, inputs, create_graph=True)
        return sum(grad.square().sum() + grad.sum() for grad in grads)

    assert_same(penalty(actual), penalty(expected), inputs)


@every_loss
@every_route
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(name, route, mode):
    case, loss = Case(name, 7), build(name, route)
    with mode():
        actual, expected, _ = both(case, loss, 7.0)
    assert not actual.requires_grad and abs(actual - expected) < 1e-10


@every_loss
def test_frozen_embeddings_on_one_side_and_repeated_backward(name):
    case = Case(name, 7)
    case.inputs[0].requires_grad_(False)
    actual, expected, inputs = both(case, build(name, "fused"), 7.0)
    for _ in range(2):
        assert_same(actual, expected, inputs[1:])


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize("tile_size", [3, None])
def test_nan_reaches_the_loss(name, tile_size):
    case = Case(name, 7)
    case.inputs[0].detach()[0] = torch.nan
    assert case.actual(build(name, tile_size=tile_size)).isnan()


@every_loss
@every_route
def test_bfloat16_is_no_worse_than_eager(name, route):
    case = Case(name, 40, 16, torch.bfloat16)
    loss = build(name, route, tile_size=None if route == "dense" else 16)
    with torch.autocast("cpu", torch.bfloat16):
        ours = case.actual(loss, logit_scale=100.0)
    eager, truth = case.expected(100.0, dtype=torch.bfloat16), case.expected(100.0)
    assert abs(ours - truth) <= abs(eager - truth)
    ours, eager, truth = (flat_gradient(x, case.inputs) for x in (ours, eager, truth))
    assert relative_error(ours, truth) <= relative_error(eager, truth)


@every_route
def test_maxsim_ignores_whatever_is_in_the_padding(route):
    case = Case("maxsim", 7)
    case.masks[0][2] = case.masks[1][3] = False
    padded = [
        x.where(m[..., None], torch.nan) for x, m in zip(case.inputs, case.masks, strict=True)
    ]
    actual = build("maxsim", route)(*case.arguments(padded))
    assert_same(actual, case.expected(1.0), case.inputs)
