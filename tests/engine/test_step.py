import copy
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gradcache
from gradcache import split, step
from tests.support.auditing import unaudited
from tests.support.reference import (
    Apply,
    Calls,
    assert_close,
    assert_full_batch,
    assert_in_order,
    assert_matches,
    assert_same,
    coupled,
    data,
    mlp,
    seed,
)

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    first: torch.Tensor
    rest: object


def random_model(rng):
    layers = [
        lambda: nn.Linear(6, 6),
        lambda: nn.LayerNorm(6),
        lambda: nn.GroupNorm(2, 6),
        lambda: nn.BatchNorm1d(6).eval(),
        lambda: nn.PReLU(),
        lambda: nn.Linear(6, 6).requires_grad_(False),
        lambda: Apply(lambda m, x: x + m.inner(x).sin(), inner=nn.Linear(6, 6)),
    ]
    return mlp(*(rng.choice(layers)() for _ in range(rng.randrange(5))))


# A way to nest two tensors, and a loss signature that takes them out again.
STRUCTURES = [
    (lambda a, b: (a, b), lambda a, b: (a, b)),
    (lambda a, b: [a, None, "tag", b], lambda a, none, tag, b: (a, b)),
    (lambda a, b: {"b": b, "a": a}, lambda a, b: (a, b)),
    (lambda a, b: OrderedDict(x=[a, {"deep": (b, 3)}]), lambda x: (x[0], x[1]["deep"][0])),
    (Pair, lambda pair: (pair.left, pair.right)),
    (lambda a, b: Record(a, {"b": b}), lambda record: (record.first, record.rest["b"])),
]


@pytest.mark.parametrize("case", range(60))
def test_random_models_structures_and_splits(case):
    rng = random.Random(case)
    seed(case)
    model, x = random_model(rng), data(rng.randint(1, 13), 4)
    nest, unnest = STRUCTURES[case % len(STRUCTURES)]
    cuts = [row for row in range(1, len(x)) if case < 12 or rng.random() < 0.4]

    def forward(model, x):
        z = model(x)
        return nest(z[:, :2], z.exp())

    def loss(a, b):
        return coupled(a) * coupled(b.log1p())

    assert_matches(
        model,
        iter(x.tensor_split(cuts)),
        lambda *args, **kwargs: loss(*unnest(*args, **kwargs)),
        lambda twin: loss(twin(x)[:, :2], twin(x).exp()),
        forward=forward,
    )


@pytest.mark.parametrize(
    ("pack", "take"),
    [
        (lambda a, b: (a, b), lambda m, a, b: m.net(a - b)),
        (lambda a, b: [a, b], lambda m, a, b: m.net(a - b)),
        (lambda a, b: {"b": b, "a": a}, lambda m, a, b: m.net(a - b)),
        (Pair, lambda m, pair: m.net(pair.left - pair.right)),
        (Record, lambda m, record: m.net(record.first - record.rest)),
    ],
)
def test_call_rule(pack, take):
    a, b = data(5, 4), data(5, 4)
    model = Apply(take, net=mlp())
    assert_matches(model, split(pack(a, b), 2), coupled, lambda twin: coupled(twin.net(a - b)))


def test_labels_ride_along_from_a_dataloader():
    x, y = data(11, 4), torch.randint(3, (11,))
    assert_matches(
        mlp(),
        DataLoader(TensorDataset(x, y), batch_size=3, generator=torch.Generator()),
        F.cross_entropy,
        lambda twin: F.cross_entropy(twin(x), y),
        forward=lambda model, b: (model(b[0]), b[1]),
    )


def test_gradients_add_up_over_steps():
    model, x = mlp(), data(6, 4)
    twin = copy.deepcopy(model)
    for _ in range(2):
        step(model, split(x, 2), coupled)
        coupled(twin(x)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("derive", [lambda s: s, torch.exp, lambda s: s.exp().clamp(max=100)])
def test_a_scale_returned_by_the_model_gets_its_gradient_once(size, shape, derive):
    scale = nn.Parameter(torch.full(shape, 0.7, dtype=torch.float64))
    model = Apply(lambda m, x: (m.net(x), derive(m.scale)), net=mlp(), scale=scale)
    x = data(7, 4)

    def loss(z, scale):
        assert scale.shape == shape
        return coupled(z * scale)

    assert_matches(model, split(x, size), loss, lambda twin: loss(*twin(x)))


@pytest.mark.parametrize("rows", [1, 5])
def test_constants_that_look_like_rows_reach_the_loss_once(rows):
    model = Apply(
        lambda m, x: (m.net(x), F.normalize(2 * m.prototypes)),
        net=mlp(),
        prototypes=nn.Parameter(data(rows, 3)),
    )
    x = data(7, 4)

    def loss(z, prototypes):
        return coupled(z @ prototypes.T)

    assert_matches(model, split(x, 2), loss, lambda twin: loss(*twin(x)))


def test_equal_rows_are_still_rows():
    x = data(1, 4).expand(6, 4)
    assert_matches(
        mlp(),
        split((x, torch.zeros(6, dtype=torch.long)), 1),
        lambda z, y: F.cross_entropy(z, y.repeat(2), reduction="sum"),
        lambda twin: 12 * F.cross_entropy(twin(x[:1]), torch.tensor([0])),
        forward=lambda model, b: (model(b[0].repeat(2, 1)), b[1]),
    )


def test_parameters_of_the_loss_get_their_gradient_once():
    model, x = mlp(), data(7, 4)
    loss = Apply(lambda m, z: coupled(m.head(z)), head=nn.Linear(3, 2).double())
    free = data(1).requires_grad_()
    loss_twin, free_twin = copy.deepcopy((loss, free))
    assert_matches(
        model,
        split(x, 2),
        lambda z: loss(z * free) + model[0].weight.square().sum(),
        lambda twin: loss_twin(twin(x) * free_twin) + twin[0].weight.square().sum(),
    )
    assert_same(loss, loss_twin)
    assert_close(free.grad, free_twin.grad)


@pytest.mark.parametrize("same", [False, True])
def test_towers_have_streams_of_their_own(same):
    towers = nn.ModuleList([mlp()] * 2 if same else [mlp(), mlp()])
    twins, a, b = copy.deepcopy(towers), data(7, 4), data(7, 4)
    loss = gradcache.losses.CLIPLoss()
    value = step(tuple(towers), (split(a, 2), iter(split(b, 5))), loss)
    expected = loss(twins[0](a), twins[1](b))
    expected.backward()
    assert_close(value, expected.detach())
    assert_same(towers, twins)


def test_each_tower_can_have_its_own_forward():
    model, x = mlp(), data(5, 4)
    twin = copy.deepcopy(model)
    step(
        [model] * 2,
        [split(x, 2)] * 2,
        lambda a, b: coupled(a * b),
        forward=[None, lambda m, x: m(-x)],
    )
    coupled(twin(x) * twin(-x)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("reason", ["frozen", "unused"])
@unaudited()
def test_idle_towers_and_the_last_micro_batch_are_not_replayed(idle, reason):
    towers, x = nn.ModuleList([mlp(), mlp()]), data(8, 4)
    towers[idle].requires_grad_(reason != "frozen")
    twins, calls = copy.deepcopy(towers), [Calls(tower) for tower in towers]

    def loss(*z):
        return coupled(z[1 - idle] * (z[idle] if reason == "frozen" else 1))

    step(list(towers), [split(x, 2)] * 2, loss)
    loss(twins[0](x), twins[1](x)).backward()
    assert_same(towers, twins)
    assert [c.count for c in calls] == ([4, 7] if idle == 0 else [8, 4])


def test_an_unused_output_leaves_its_head_without_a_gradient():
    model, x = Apply(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp()), data(5, 4)
    assert_matches(model, split(x, 2), lambda a, b: coupled(a), lambda twin: coupled(twin.a(x)))
    assert model.b[0].weight.grad is None


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float64])
def test_token_outputs_are_padded_beside_their_mask(dtype):
    x, lengths = data(6, 5, 4), torch.tensor([2, 1, 5, 3, 4, 4])
    mask = (torch.arange(5) < lengths[:, None]).to(dtype)
    batches = [(x[i : i + 2, :n], mask[i : i + 2, :n]) for i, n in [(0, 2), (2, 5), (4, 4)]]

    def loss(tokens, mask):
        return coupled(tokens * mask[..., None])

    assert_matches(
        mlp(), batches, loss, lambda twin: loss(twin(x), mask), forward=lambda m, b: (m(b[0]), b[1])
    )


def test_dropout_is_replayed():
    assert_in_order(mlp(nn.Dropout(0.5)), data(9, 4))


def test_a_generator_may_draw_random_numbers_between_micro_batches():
    def batches():
        return (data(2, 4) for _ in range(4))

    assert_matches(
        mlp(nn.Dropout(0.5)),
        batches(),
        coupled,
        lambda twin: coupled(torch.cat([twin(x) for x in batches()])),
    )


def test_micro_batch_norm_moves_its_statistics_once_for_each():
    model = mlp(nn.BatchNorm1d(6))
    assert_in_order(model, data(9, 4), size=3, batch_norm="micro")
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@unaudited()
def test_one_pass_when_gradients_are_off(mode):
    model, x = mlp(), data(7, 4)
    expected, calls = coupled(model(x)).detach(), Calls(model)
    with mode():
        assert_close(step(model, split(x, 2), coupled), expected)
    assert calls.count == 4
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@unaudited()  # The audit computes in float32.
def test_autocast_covers_both_passes_and_not_the_backward(dtype):
    seen = []

    def float_layer(m, x):
        seen.append(x.dtype)
        with torch.autocast("cpu", enabled=False):
            return m.linear(x.float())

    model = mlp(Apply(float_layer, linear=nn.Linear(6, 6))).float()
    twin, x = copy.deepcopy(model), torch.randn(8, 4)
    with torch.autocast("cpu", dtype):
        with torch.no_grad():
            model(x)  # Fills autocast's cache of cast weights.
        step(model, split(x, 2), coupled)
    # Without the cache, each micro-batch's weight gradient is summed in float32.
    with torch.autocast("cpu", dtype, cache_enabled=False):
        loss = coupled(torch.cat([twin(piece) for piece in x.split(2)]).float())
    loss.backward()
    assert set(seen) == {dtype}
    assert_same(model, twin, 1e-6)


def test_a_scaler_scales_every_gradient_and_not_the_returned_loss():
    model, x = mlp(), data(7, 4)
    loss = Apply(lambda m, z: coupled(z * m.scale), scale=nn.Parameter(data(1)))
    both = nn.ModuleList([model, loss])
    twins = copy.deepcopy(both)
    value = step(model, split(x, 2), loss, scaler=torch.amp.GradScaler("cpu", init_scale=1024))
    expected = twins[1](twins[0](x))
    (1024 * expected).backward()
    assert_close(value, expected.detach())
    assert_same(both, twins)


def test_progress_shows_both_passes(capsys):
    assert_full_batch(mlp(), data(6, 4), progress=True)
    shown = capsys.readouterr().err
    assert "encode" in shown and "0/3" in shown and "replay" in shown


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize(
    "constant",
    [
        lambda m: m.queue,
        lambda m: F.normalize(m.prototypes),
        lambda m: 1 / m.scale.exp(),
        lambda m: m.queue[:3].clone(),
    ],
)
def test_constants_whose_rows_may_number_as_many_as_a_micro_batch(size, constant):
    parameters = {"prototypes": nn.Parameter(data(2, 3)), "scale": nn.Parameter(data(1))}
    model = Apply(
        lambda m, x: (m.net(x), constant(m)), {"queue": data(5, 3)}, net=mlp(), **parameters
    )
    x = data(10, 4)

    def loss(z, constant):
        return coupled(z) * constant.square().sum()

    assert_matches(model, split(x, size), loss, lambda twin: loss(*twin(x)))


def test_rows_that_repeat_in_every_micro_batch_are_still_rows():
    model = Apply(
        lambda m, x, y: (m.net(x), m.table(y)), net=mlp(), table=nn.Embedding(2, 3).double()
    )
    x, y = data(6, 4), torch.arange(6) % 2
    assert_matches(
        model,
        split((x, y), 2),
        lambda a, b: coupled(a * b),
        lambda twin: coupled(torch.mul(*twin(x, y))),
    )


@pytest.mark.parametrize("size", [1, 2])
def test_equal_weights_beside_an_output_with_more_rows_stay_one_for_each_sample(size):
    def forward(model, batch):
        return model(batch[0]), model(batch[1].flatten(0, 1)), batch[2]

    def loss(queries, passages, weights):
        losses = F.cross_entropy(queries @ passages.T, 3 * torch.arange(8), reduction="none")
        return (losses * weights).sum() / weights.sum()

    batches = [(data(size, 4), data(3 * size, 1, 4), torch.ones(size)) for _ in range(8 // size)]
    whole = [torch.cat(column) for column in zip(*batches, strict=True)]
    assert_matches(mlp(), batches, loss, lambda twin: loss(*forward(twin, whole)), forward=forward)


def test_a_stale_view_of_a_weight_in_an_attribute_does_no_harm():
    model = mlp()
    twin = copy.deepcopy(model)
    model.halves = model[0].weight.chunk(2)
    with torch.no_grad():
        model[0].weight.mul_(1)
    assert_full_batch(model, data(6, 4), twin=twin)


def test_a_time_major_model_whose_output_is_transposed():
    def forward(model, x):
        return model(x)[0].transpose(0, 1)

    x = data(5, 6, 4)
    plain = lambda twin: coupled(forward(twin, x))  # noqa: E731
    assert_matches(nn.GRU(4, 3).double(), x.split(2, dim=1), coupled, plain, forward=forward)
