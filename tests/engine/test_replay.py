"""Models whose second run could differ from their first."""

import copy
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, split, step
from gradcache import _random as generators
from tests.support.auditing import unaudited
from tests.support.models import update_in_place
from tests.support.reference import (
    Apply,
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


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.gauss(0, 1),
        lambda: np.random.rand(),
        lambda: np.random.randn(),  # Every second value is a spare, which moves no words.
        lambda: torch.rand(()).item() + random.random() + np.random.randn(),
    ],
)
@pytest.mark.parametrize("rows", [8, 9])
def test_global_generators(draw, rows):
    assert_in_order(mlp(Apply(lambda m, x: x * draw())), data(rows, 4))


GENERATORS = [
    (lambda: torch.Generator().manual_seed(3), lambda g: torch.rand((), generator=g).item()),
    (lambda: random.Random(3), lambda g: g.random()),
    (lambda: np.random.default_rng(3), lambda g: g.normal()),
    (lambda: np.random.Generator(np.random.Philox(3)), lambda g: g.random()),
    (lambda: np.random.RandomState(3), lambda g: g.randn()),
]


@pytest.mark.parametrize(("make", "draw"), GENERATORS)
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda g: g, lambda g: g),
        (lambda g: {"noise": [g]}, lambda held: held["noise"][0]),
        (lambda g: SimpleNamespace(rng=g), lambda held: held.rng),
    ],
)
def test_generators_that_modules_own(make, draw, wrap, unwrap):
    model = mlp(Apply(lambda m, x: x * draw(unwrap(m.held)), held=wrap(make())))
    twin = copy.deepcopy(model)
    assert_in_order(model, data(9, 4), twin=twin)
    assert draw(unwrap(model[1].held)) == draw(unwrap(twin[1].held))


@pytest.mark.parametrize(("make", "draw"), GENERATORS)
def test_generators_that_forward_closes_over(make, draw):
    ours, theirs, x = make(), make(), data(6, 4)
    assert_matches(
        mlp(),
        split(x, 2),
        coupled,
        lambda twin: coupled(torch.cat([twin(piece * draw(theirs)) for piece in x.split(2)])),
        forward=lambda model, piece: model(piece * draw(ours)),
    )
    assert draw(ours) == draw(theirs)


def test_a_loss_that_draws_random_numbers():
    model = mlp(nn.Dropout(0.5))
    assert_in_order(model, data(6, 4), loss_fn=lambda z: coupled(F.dropout(z)) * random.random())


@unaudited()
def test_draws_in_the_backward_pass_are_not_reused():
    seen = []

    def layer(m, x):
        x.register_hook(lambda grad: seen.append(random.random()))
        return x * random.random()

    assert_in_order(mlp(Apply(layer)), data(8, 4))
    assert len(seen) == 8 and seen[:4] == seen[4:]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mul_(2),
        lambda x: x[:, :2].add_(1),
        lambda x: x.mul_(2) if random.random() > 0.5 else None,  # Not in the first micro-batch.
    ],
)
def test_inputs_changed_in_place(change):
    model = Apply(lambda m, x: (change(x), m.net(x))[1], net=mlp())
    x = data(12, 4)
    original = x.clone()
    assert_in_order(model, x)
    assert torch.equal(x, original)


def test_arrays_changed_in_place():
    def forward(model, x):
        x *= 2
        return model(torch.from_numpy(x))

    x = data(6, 4)
    batches = split(x.numpy(), 2)
    assert_matches(mlp(), batches, coupled, lambda twin: coupled(twin(2 * x)), forward=forward)


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_inputs_that_are_rebound(kind):
    def forward(model, batch):
        held = batch if kind is dict else vars(batch)
        held["x"] = model(held.pop("x"))
        return held["x"]

    x = data(6, 4)
    batches = [kind(x=piece) for piece in x.split(2)]
    assert_matches(mlp(), batches, coupled, lambda twin: coupled(twin(x)), forward=forward)


def test_a_loss_that_changes_the_latents_in_place():
    assert_full_batch(mlp(), data(6, 4), loss_fn=lambda z: coupled(z.mul_(2).relu_()))


def test_an_output_that_the_next_call_overwrites():
    def reuse(m, x):
        return m.out[0].detach()[: len(x)].copy_(m.net(x))

    model, x = Apply(reuse, net=mlp(), out=[data(6, 3)]), data(6, 4)
    assert_matches(model, split(x, 2), coupled, lambda twin: coupled(twin.net(x)))


def update_data(m, x):
    m.mean.data += x.data.mean(0)
    return x - m.mean


def rebind(m, x):
    m.mean = 0.7 * m.mean + x.detach().mean(0)
    return x * m.mean


def rebind_with_graph(m, x):
    m.mean = (m.mean + x.mean(0)).tanh()
    return x * m.mean


def grow(m, x):
    m.mean = torch.cat([m.mean, x.detach().flatten()])
    return x - m.mean.mean()


@pytest.mark.parametrize("update", [update_in_place, update_data, rebind, rebind_with_graph, grow])
def test_stateful_buffers_advance_once_for_each_micro_batch(update):
    assert_in_order(mlp(Apply(update, {"mean": data(6)})), data(9, 4), state="micro")


def test_stateful_buffers_shared_by_towers_and_the_loss():
    model, a, b = mlp(Apply(update_in_place, {"mean": data(6)})), data(6, 4), data(6, 4)
    twin = copy.deepcopy(model)
    streams = [split(x, 2) for x in (a, b, a)]
    step([model] * 3, streams, lambda u, _, v: coupled(u * v * model(b)), state="micro")
    u, _, v = (torch.cat([twin(piece) for piece in x.split(2)]) for x in (a, b, a))
    coupled(u * v * twin(b)).backward()
    assert_same(model, twin)


@unaudited()
def test_a_table_that_grows_with_its_attributes():
    def rotary(m, x):
        if len(x) > m.length:
            m.length = len(x)
            m.register_buffer("table", torch.linspace(1, 2, len(x))[:, None], persistent=False)
        return x * m.table[: len(x)]

    batches = data(9, 4).split([2, 3, 4])
    assert_matches(
        mlp(Apply(rotary, length=0)),
        batches,
        coupled,
        lambda twin: coupled(torch.cat([twin(x) for x in batches])),
    )


def test_a_frozen_parameter_that_the_forward_updates_advances_once():
    def track(m, x):
        with torch.no_grad():
            m.average.lerp_(x.mean(0), 0.1)
        return x

    assert_full_batch(mlp(Apply(track, average=nn.Parameter(data(6), False))), data(6, 4))


@pytest.mark.parametrize("apply", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_equals_the_full_batch(apply):
    model = mlp(apply(nn.Linear(6, 6)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()  # So that the power iteration is far from its fixed point.
    assert_full_batch(model, data(7, 4))


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.3)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "apply",
    [parametrizations.weight_norm, parametrizations.orthogonal, nn.utils.weight_norm, pruned],
)
def test_parametrized_weights_that_the_loss_also_reads(apply):
    def make():
        seed()
        return mlp(apply(nn.Linear(6, 6).double()))

    model, twin, x = make(), make(), data(7, 4)
    assert_matches(
        model,
        split(x, 2),
        lambda z: coupled(z) + model[1].weight.sin().sum(),
        lambda twin: coupled(twin(x)) + twin[1].weight.sin().sum(),
        twin=twin,
    )


def test_cached_parametrizations():
    model, x = mlp(parametrizations.orthogonal(nn.Linear(6, 6))), data(7, 4)
    twin = copy.deepcopy(model)
    with nn.utils.parametrize.cached():
        step(model, split(x, 2), coupled)
    coupled(twin(x)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_fast_path_that_depends_on_grad_mode(frozen):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Apply(
        lambda m, x: m.head(m.encoder(x, src_key_padding_mask=x[..., 0] == 0)),
        encoder=nn.TransformerEncoder(layer, 2).double().eval().requires_grad_(not frozen),
        head=mlp(),
    )
    x = data(6, 5, 4)
    x[::2, 3:] = 0
    assert_full_batch(model, x)


@pytest.mark.parametrize("towers", [1, 2])
def test_a_cache_derived_from_a_parameter(towers):
    def cached(m, x):
        if m.cache is None:
            m.cache = m.weight.exp().sin()
        return x * m.cache

    model, x = mlp(Apply(cached, weight=nn.Parameter(data(6)), cache=None)), data(7, 4)
    twin = copy.deepcopy(model)
    step([model] * towers, [split(x, 2)] * towers, lambda *z: coupled(sum(z)))
    coupled(towers * twin(x)).backward()
    assert_same(model, twin)
    # A cache that outlives its step is an error in plain PyTorch, and is not hidden here.
    with pytest.raises(RuntimeError, match="second time"):
        step(model, split(x, 2), coupled)


def test_a_tensor_computed_before_the_step():
    model, x = Apply(None, net=mlp(), prompt=nn.Parameter(data(4))), data(7, 4)
    prompt = model.prompt.exp()
    assert_matches(
        model,
        split(x, 2),
        lambda z: coupled(z) * prompt.sum(),
        lambda twin: coupled(twin.net(x * twin.prompt.exp())) * twin.prompt.exp().sum(),
        forward=lambda model, x: model.net(x * prompt),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_the_model_and_the_loss(reentrant):
    block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3))
    model = mlp(Apply(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block))
    assert_in_order(
        model, data(7, 4), loss_fn=lambda z: checkpoint(coupled, z, use_reentrant=reentrant)
    )


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_of_the_first_block_is_as_in_plain_pytorch():
    first = Apply(lambda m, x: checkpoint(m.block, x, use_reentrant=True), block=nn.Linear(4, 4))
    model = nn.Sequential(first, mlp()).double()
    assert_full_batch(model, data(7, 4))
    assert first.block.weight.grad is None


def test_gradients_taken_inside_the_model_and_the_loss():
    def force(m, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.energy(x).sum(), x, create_graph=True)[0]

    def penalised(z):
        loss = coupled(z)
        return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()

    assert_full_batch(Apply(force, energy=mlp()), data(7, 4), loss_fn=penalised)


@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings_sparse_or_tied(sparse):
    table = nn.Embedding(9, 4, sparse=sparse).double()
    model = nn.Sequential(table, nn.Linear(4, 9).double())
    if not sparse:
        model[1].weight = table.weight
    assert_full_batch(model, torch.randint(9, (7, 3)))


def test_complex_outputs():
    model = nn.Linear(4, 3, dtype=torch.complex128)
    assert_full_batch(model, data(7, 4) * 1j, loss_fn=lambda z: coupled(z.abs() + z.real))


def test_lazy_modules():
    model, x = nn.Sequential(nn.LazyLinear(4, dtype=torch.float64), mlp()), data(7, 4)
    assert_full_batch(model, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model():
    twin = mlp(nn.Dropout(0.5), nn.BatchNorm1d(6))
    model = torch.jit.script(copy.deepcopy(twin))
    assert_in_order(model, data(8, 4), batch_norm="micro", twin=twin)


@pytest.mark.parametrize("in_place", [False, True])
def test_inputs_that_require_gradients(in_place):
    model, x = Apply(None, stem=nn.Linear(4, 4).double(), net=mlp()), data(7, 4).requires_grad_()
    x_twin, hidden, calls = x.detach().requires_grad_(), model.stem(x).sin(), []
    hidden.register_hook(calls.append)

    def plain(twin):
        hidden = twin.stem(x_twin).sin()
        return coupled(twin.net(2 * hidden)) + hidden.sum()

    assert_matches(
        model,
        split(hidden, 2),
        lambda z: coupled(z) + hidden.sum(),
        plain,
        forward=lambda model, h: model.net(h.mul_(2) if in_place else 2 * h),
    )
    assert_close(x.grad, x_twin.grad)
    assert len(calls) == 2  # Once from the loss, and once for all micro-batches together.


def test_hooks_on_parameters_see_the_whole_gradient_once():
    model, x = mlp(), data(7, 4)
    twin = copy.deepcopy(model)

    def descend(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    for net in (model, twin):
        net(x).sum().backward()
        net[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        net[2].weight.register_post_accumulate_grad_hook(descend)
    for _ in range(2):
        assert_full_batch(model, x, twin=twin)


def test_a_loss_that_reads_a_side_channel_is_refused():
    model, seen = mlp(), {}
    model[1].register_forward_hook(lambda module, args, output: seen.update(hidden=output))
    with pytest.raises(GradCacheError, match="last micro-batch's value only"):
        step(model, split(data(6, 4), 2), lambda z: coupled(z) + seen["hidden"].mean())


def test_an_activation_shaped_like_a_weight_is_still_a_side_channel():
    model = nn.Linear(4, 4).double()
    model.register_forward_hook(lambda module, args, output: setattr(module, "out", output))
    with pytest.raises(GradCacheError, match="last micro-batch's value only"):
        step(model, split(data(8, 4), 4), lambda z: coupled(z) + model.out.mean())


def test_a_gradient_between_two_outputs_is_refused():
    def forward(model, x):
        return (hidden := model(x)), hidden.tanh()

    def penalty(hidden, z):
        loss = coupled(z + hidden)
        return torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()

    with pytest.raises(GradCacheError, match=r"with respect to output\[0\]"):
        step(mlp(), split(data(6, 4), 2), penalty, forward=forward)


def test_a_shared_tensor_that_only_late_micro_batches_use():
    model, x = Apply(None, net=mlp(), prompt=nn.Parameter(data(4))), data(6, 2, 4)

    def encode(model, index, prompt):
        return model.net(x[index] * prompt if index in (3, 4) else x[index])

    prompt = model.prompt.exp()
    assert_matches(
        model,
        range(6),
        coupled,
        lambda twin: coupled(torch.cat([encode(twin, i, twin.prompt.exp()) for i in range(6)])),
        forward=lambda model, index: encode(model, index, prompt),
        check=False,
    )


@pytest.mark.parametrize("memory", [None, "1GiB"])
@unaudited()
def test_a_large_input_that_the_model_keeps_is_not_overwritten(memory):
    kept, x = [], data(8, 2**16, 4)

    def forward(model, x):
        if len(kept) < 2:
            kept.append(x.numpy())
        return model(x.mul_(2)[:, 0])

    assert_full_batch(mlp(), x, forward=forward, memory=memory)
    assert np.array_equal(np.concatenate(kept), 2 * x[:4].numpy())


@unaudited()
def test_a_state_that_is_seeded_whenever_the_generator_is_set(monkeypatch):
    """As cuDNN's recurrent layers have for dropout."""
    hidden, factors, restore = [None], [], generators._torch_source

    def noticing(get, set_):
        return restore(get, lambda state: (set_(state), hidden.__setitem__(0, None)))

    def dropout(m, x):
        hidden[0] = hidden[0] or random.Random(torch.randint(2**30, ()).item())
        factors.append(hidden[0].random())
        return x * factors[-1]

    monkeypatch.setattr(generators, "_torch_source", noticing)
    with pytest.raises(GradCacheError, match="did not repeat"):
        step(mlp(Apply(dropout)), split(data(8, 4), 2), coupled)
    monkeypatch.setattr("gradcache._random._draws_in_cudnn", lambda module: True)
    model, x = mlp(Apply(dropout)), data(8, 4)
    twin = copy.deepcopy(model)
    factors.clear()
    loss = step(model, split(x, 2), coupled)
    drawn = torch.tensor(factors[:4], dtype=torch.float64).repeat_interleave(2)[:, None]
    expected = coupled(twin[2:](twin[0](x) * drawn))
    expected.backward()
    assert_close(loss, expected.detach())
    assert_same(model, twin)


def test_a_generator_that_only_late_micro_batches_draw_from():
    def forward(model, x):
        z = model(x)
        if x[0, 0] == 3:
            z.register_hook(lambda grad: grad + 0 * random.random())
        return z * random.random() if x[0, 0] in (4, 5) else z

    model, batches = mlp(), [torch.full((2, 4), float(index)).double() for index in range(8)]
    twin = copy.deepcopy(model)
    seed()
    step(model, batches, coupled, forward=forward)
    seed()
    coupled(torch.cat([forward(twin, x) for x in batches])).backward()
    assert_same(model, twin)


def test_a_backward_pass_in_the_forward_is_refused_for_a_weight_that_only_the_graph_shows():
    weight = nn.Parameter(data(3))
    hidden = weakref.ref(weight)

    def forward(model, x):
        hidden().square().sum().backward()
        return model(x) * hidden()

    with pytest.raises(GradCacheError, match="calls backward"):
        step(mlp(), split(data(8, 4), 2), coupled, forward=forward)
