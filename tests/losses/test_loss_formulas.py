"""Each loss, on each route, against its dense float64 formula."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.dense_losses import assert_same, leaves
from tests.support.loss_cases import NAMES, ROUTES, Case, build, max_sim

every_loss = pytest.mark.parametrize("name", NAMES)
every_route = pytest.mark.parametrize("route", ROUTES)
FAMILIES = ["clip", "siglip", "infonce-negatives", "ntxent-3", "dcl", "supcon"]
every_family = pytest.mark.parametrize("name", [*FAMILIES, "maxsim"])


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
@pytest.mark.parametrize(("rows", "distinct_ids"), [(1, None), (2, 1), (11, None), (11, 4)])
def test_values_and_gradients(name, route, rows, distinct_ids):
    ids = distinct_ids and torch.randint(distinct_ids, (rows,))
    check(Case(name, rows, ids=ids), route, tile_size=1 if route != "dense" and rows < 3 else None)


@every_family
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


@pytest.mark.parametrize("seed", range(40))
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
@pytest.mark.parametrize("name", FAMILIES)
def test_zero_vectors(name, route):
    case = Case(name, 7)
    case.inputs[0].detach()[1] = 0
    case.inputs[-1].detach()[4] = 0
    check(case, route)


@every_family
@every_route
def test_large_norms(name, route):
    case = Case(name, 8, normalize=False)
    for x in case.inputs:
        x.detach().mul_(30)
    check(case, route, 1.0)


@every_loss
@pytest.mark.parametrize("scale", [111.0, 1000.0])
def test_large_scales(name, scale):
    check(Case(name, 8), "fused", scale)


def with_a_far_row(dtype):
    """Row 0's cosines are all near -1, so at a scale of 100 it lies 150 below the shift."""
    case = Case("clip", 9, dtype=dtype)
    for x in case.inputs:
        x.detach()[:, 0] += 10
    case.inputs[0].detach()[0, 0] = -10
    return case


@pytest.mark.parametrize(("far", "scale"), [(False, 100.0), (False, 500.0), (True, 100.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logits_that_lie_far_apart(far, scale, dtype):
    case = with_a_far_row(dtype) if far else Case("clip", 40, dtype=dtype)
    actual, expected, inputs = both(case, build("clip", tile_size=7), scale)
    (assert_same if dtype == torch.float64 else assert_float32_close)(actual, expected, inputs)


def assert_float32_close(actual, expected, inputs, weight=1.0):
    """At a scale of 100, rounding alone moves a float32 logit by 1e-5."""
    assert actual.dtype == torch.float32
    assert relative_error(actual, expected) < 2e-6
    for x in inputs:
        assert (
            relative_error(flat_gradient(actual, [x], weight), flat_gradient(expected, [x])) < 5e-5
        )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("scale", "ids"), [(14.0, None), (100.0, torch.arange(601) % 400)])
def test_float32_with_the_default_tiles(name, scale, ids):
    assert_float32_close(*both(Case(name, 601, 40, torch.float32, ids), build(name), scale))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("weight", [1e-28, 1e30])
@pytest.mark.parametrize(("scale", "tile_size"), [(1.0, 8), (100.0, 8), (100.0, None)])
def test_tiny_and_huge_upstream_gradients(name, weight, scale, tile_size):
    case = Case(name, 20, dtype=torch.float32)
    assert_float32_close(*both(case, build(name, tile_size=tile_size), scale), weight)


@pytest.mark.parametrize("weight", [1e-28, 1e28])
def test_tiny_and_huge_weights(weight):
    case = Case("clip", 20, dtype=torch.float32)
    weights = torch.full([20], weight)
    actual = case.actual(build("clip", "fused"), logit_scale=100.0, weights=weights)
    found = flat_gradient(actual, case.inputs) / weight
    assert relative_error(found, flat_gradient(case.expected(100.0), case.inputs)) < 5e-5


@every_family
def test_a_zero_upstream_gradient(name):
    actual, _, inputs = both(Case(name, 7), build(name, "fused"), 7.0)
    assert not flat_gradient(actual * 0, inputs).any()


@every_family
@pytest.mark.parametrize(
    ("route", "ids"),
    [
        *((x, None) for x in ROUTES),
        ("fused", torch.arange(5) % 3),
        ("fused", torch.zeros(5).long()),
    ],
)
def test_second_derivatives(name, route, ids):
    actual, expected, inputs = both(Case(name, 5, ids=ids), build(name, route), 3.0)

    def penalty(value):
        grads = torch.autograd.grad(value.square() + value, inputs, create_graph=True)
        return sum(grad.square().sum() + grad.sum() for grad in grads)

    assert_same(penalty(actual), penalty(expected), inputs)


@every_family
@pytest.mark.parametrize(
    ("route", "mode"), [("fused", torch.no_grad), *((x, torch.inference_mode) for x in ROUTES)]
)
def test_without_gradients(name, route, mode):
    case, loss = Case(name, 7), build(name, route)
    with mode():
        actual, expected, _ = both(case, loss, 7.0)
    assert not actual.requires_grad and abs(actual - expected) < 1e-10


@every_family
@pytest.mark.parametrize("frozen", [0, -1])
def test_frozen_embeddings_on_one_side_and_repeated_backward(name, frozen):
    case = Case(name, 7)
    case.inputs[frozen].requires_grad_(False)
    actual, expected, inputs = both(case, build(name, "fused"), 7.0)
    for _ in range(2):
        assert_same(actual, expected, [x for x in inputs if x.requires_grad])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tile_size", [3, None])
def test_nan_reaches_the_loss(name, tile_size):
    case = Case(name, 7)
    case.inputs[0].detach()[0] = torch.nan
    assert case.actual(build(name, tile_size=tile_size)).isnan()


@every_family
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


@pytest.mark.parametrize("route", ["fused", "chunks"])
def test_maxsim_with_ties_and_empty_rows(route):
    """A tie gives the gradient to the first of the tied tokens, as `torch.max` does."""
    case = Case("maxsim-negatives", 7, ids=torch.arange(7) % 4, normalize=False)
    for x in case.inputs:
        x.detach().round_()  # Products of whole numbers are exact, so they tie exactly.
    case.inputs[1].detach()[:, 2] = case.inputs[1].detach()[:, 0]
    case.masks[0][2] = case.masks[1][3] = case.masks[2][0] = False
    check(case, route, 0.5)


def test_maxsim_in_several_blocks_of_documents():
    queries, documents = leaves((40, 32, 16), (40, 50, 16))
    masks = torch.rand(40, 32) < 0.8, torch.rand(40, 50) < 0.8
    scores = max_sim(F.normalize(queries, dim=2), masks[0], F.normalize(documents, dim=2), masks[1])
    actual = build("maxsim")((queries, masks[0]), (documents, masks[1]))
    assert_same(actual, F.cross_entropy(scores, torch.arange(40)), [queries, documents])


def test_second_derivatives_where_one_input_is_computed_from_another():
    def loss(a):
        return build("clip", "fused", normalize=False)(a, a.roll(1, 1), a.square().mean())

    (a,) = leaves((5, 3))
    plain, with_graph = (torch.autograd.grad(loss(a), a, create_graph=x) for x in (False, True))
    torch.testing.assert_close(with_graph, plain, rtol=1e-10, atol=1e-10)
    assert torch.autograd.gradgradcheck(loss, [a])
