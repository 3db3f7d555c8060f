"""Every kind of BatchNorm and wiring against the full batch, on each route."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from gradcache import split, step, verify
from tests.support.auditing import unaudited
from tests.support.models import (
    LAYERS,
    block,
    norm,
    residual,
)
from tests.support.reference import (
    Apply,
    Calls,
    assert_close,
    assert_full_batch,
    assert_matches,
    assert_same,
    coupled,
    data,
    mlp,
    seed,
)


@pytest.mark.parametrize("name", LAYERS)
def test_two_steps_equal_the_full_batch(name, options):
    model = mlp(LAYERS[name]())
    twin = copy.deepcopy(model)
    for size in (3, 2):  # Each leaves a last micro-batch of 1.
        assert_full_batch(model, data(7, 4), size, twin=twin, check=size == 2, **options)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("size", [1, 2])
def test_convolutions(dims, size, options):
    conv, kind = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    layers = (
        norm(2, kind),
        conv(2, 3, 2),
        norm(3, kind),
        nn.ReLU(True),
        conv(3, 3, 2),
        norm(3, kind),
    )
    model, x = nn.Sequential(*layers).double(), data(5, 2, *[4] * dims)
    if dims > 1:
        layout = torch.channels_last if dims == 2 else torch.channels_last_3d
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    assert_full_batch(model, x, size, loss_fn=lambda z: coupled(z.tanh() / 3), **options)


@pytest.mark.parametrize("case", range(3))
def test_random_stacks_and_splits(case, options):
    rng = random.Random(case)
    seed(case)
    names = rng.choices(sorted(set(LAYERS) - {"instance norm trick"}), k=3)
    model, x = mlp(*(LAYERS[name]() for name in names)), data(9, 4)
    batches = iter(x.tensor_split(sorted(rng.sample(range(1, 9), rng.randint(1, 8)))))
    assert_matches(model, batches, coupled, lambda twin: coupled(twin(x)), 1e-9, **options)


def test_a_mean_far_from_zero_costs_no_precision(options):
    assert_full_batch(nn.Sequential(norm(4), mlp()), data(8, 4) + 1e5, tolerance=1e-9, **options)


def test_views_labels_a_scale_and_inputs_with_gradients(options):
    model = Apply(None, net=mlp(block(), block()), scale=nn.Parameter(data(())))
    a, b, y = data(7, 4).requires_grad_(), data(7, 4), torch.randint(3, (7,))
    a_twin = a.detach().requires_grad_()

    def forward(model, batch):
        a, b, y = batch
        return {
            "scale": model.scale.exp(),
            "u": model.net(a),
            "v": model.net(b.mul_(2)),
            "y": y,
            "a": a,
        }

    def loss(scale, u, v, y, a):
        return F.cross_entropy(scale * u * v, y) * coupled(a)

    def plain(twin):
        return loss(**forward(twin, (a_twin, b.clone(), y)))

    assert_matches(model, split((a, b, y), 2), loss, plain, forward=forward, **options)
    assert_close(a.grad, a_twin.grad)


@pytest.mark.parametrize("second", ["same", "frozen", "plain"])
def test_towers(second, options):
    first, a, b = mlp(block(), block()), data(7, 4), data(7, 4)
    others = {"same": first, "frozen": mlp(block()).requires_grad_(False), "plain": mlp()}
    towers = nn.ModuleList([first, others[second]])
    twins = copy.deepcopy(towers)
    step(list(towers), (split(a, 2), split(b, 3)), lambda u, v: coupled(u * v), **options)
    coupled(twins[0](a) * twins[1](b)).backward()
    assert_same(towers, twins)


def test_inputs_made_inside_forward(options):
    def make(index):
        return torch.randn(
            2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(index)
        )

    assert_matches(
        mlp(block()),
        split(range(4), 1, collate=list),
        coupled,
        lambda twin: coupled(twin(torch.cat([make(index) for index in range(4)]))),
        forward=lambda model, indices: model(torch.cat([make(index) for index in indices])),
        **options,
    )


def test_pruned_weights_and_a_compiled_model(options):
    def make():
        seed()
        return mlp(block(), prune.l1_unstructured(nn.Linear(6, 6).double(), "weight", 0.3), block())

    assert_full_batch(torch.compile(make()), data(7, 4), twin=make(), **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, options):
    model, x = mlp(Apply(residual, a=block(), b=block())), data(7, 4)
    twin = copy.deepcopy(model)
    with mode():
        assert_close(step(model, split(x.clone(), 2), coupled, **options), coupled(twin(x)))
    assert_same(model, twin)


def test_random_layers_get_the_gradient_of_the_masks_that_were_drawn(options):
    from torchvision.ops import StochasticDepth

    layers = (
        nn.Dropout(0.3),
        norm(),
        nn.Tanh(),
        StochasticDepth(0.3, "row"),
        norm(),
        nn.Dropout(0.3),
    )
    model, batches = mlp(*layers, nn.Linear(6, 6), norm()), split(data(9, 4), 2)

    def loss():
        seed()
        return step(model, batches, coupled, **options)

    loss()
    after = torch.rand(())
    direction = [torch.randn_like(p) for p in model.parameters()]
    slope = sum((p.grad * d).sum() for p, d in zip(model.parameters(), direction, strict=True))
    values = []
    with torch.no_grad():
        for distance in (1e-6, -2e-6):
            torch._foreach_add_(list(model.parameters()), direction, alpha=distance)
            values.append(loss())
    assert_close((values[0] - values[1]) / 2e-6, slope, 1e-7)
    seed()
    for batch in batches:
        nn.Sequential(*(m for m in model if not isinstance(m, nn.BatchNorm1d)))(batch)
    assert torch.rand(()) == after


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_accurate_as_the_full_batch(dtype, options):
    def float_layer(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.a(x.float())

    smooth = [nn.Linear(6, 6), norm(), nn.Tanh(), Apply(float_layer, a=nn.Linear(6, 6)), norm()]
    exact, x = mlp(*smooth).float(), torch.randn(32, 4)
    ours, full = copy.deepcopy(exact), copy.deepcopy(exact)
    coupled(exact(x)).backward()
    with torch.autocast("cpu", dtype):
        step(ours, split(x, 2), coupled, **options)
        loss = coupled(full(x).float())
    loss.backward()

    def error(model):
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        return torch.cat([(p.grad - q.grad).flatten() for p, q in pairs]).norm()

    assert 0 < error(ours) < 2 * error(full)
    assert_close(ours[2].running_var, full[2].running_var, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [nn.Identity(), nn.Dropout(0.3), Apply(lambda m, x: x * random.random())]
)
def test_verify(layer):
    report = verify(mlp(block(), layer, block()).float(), split(torch.randn(7, 4), 2), coupled)
    assert report.ok, report
    assert report.conclusive and "1.1.running_var" in str(report)


@unaudited()
def test_models_without_batch_statistics_pay_nothing():
    model = mlp(norm().eval(), nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2), nn.Flatten())
    calls = Calls(model)
    step(model, split(data(8, 4), 2), coupled)
    assert calls.count == 7


def test_one_micro_batch_is_one_plain_pass():
    model = mlp(norm())
    calls = Calls(model)
    for _ in range(2):  # The first step also finds out what the forward writes to.
        calls.count = 0
        model.zero_grad()
        assert_full_batch(model, data(4, 4), size=4)
    assert calls.count == 1
