"""The replay check, and values that are not finite."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, split, step, verify
from tests.support.auditing import unaudited
from tests.support.reference import (
    Apply,
    Calls,
    assert_in_order,
    assert_matches,
    coupled,
    data,
    mlp,
)


def counting(strength):
    def layer(m, x):
        m.calls += 1
        return x * (1 + strength * m.calls)

    return Apply(layer, calls=0)


@pytest.mark.parametrize(
    ("dtype", "strength"),
    [(torch.float64, 1e-8), (torch.float32, 1e-3), (torch.float16, 0.01), (torch.bfloat16, 0.1)],
)
def test_hidden_python_state_is_caught(dtype, strength):
    model = mlp(counting(strength)).to(dtype)
    with pytest.raises(GradCacheError) as caught:
        step(
            model,
            split(data(8, 4).to(dtype), 2),
            lambda z: coupled(z),
            forward=lambda m, x: {"z": m(x)},
        )
    for part in ("did not repeat", "call counter", "registered buffer"):
        assert part in str(caught.value)
    assert all(p.grad is None for p in model.parameters())


def test_the_check_can_be_switched_off():
    model = mlp(counting(0.1))
    step(model, split(data(8, 4), 2), coupled, check=False)
    assert all(p.grad is not None for p in model.parameters())


def test_dynamic_rotary_scaling_in_attributes_is_caught():
    def layer(m, x):
        m.longest = max(m.longest, len(x))
        return x / m.longest

    with pytest.raises(GradCacheError, match=r"did not repeat|number of rows"):
        step(mlp(Apply(layer, longest=0)), data(7, 4).split([2, 3, 2]), coupled)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda z: z * random.SystemRandom().uniform(2, 3), "differs by"),
        (lambda z: z * float("nan"), "differs by 1 of"),
        (lambda z: z[:1], r"has shape \(1, 3\)"),
        (lambda z: (z,), "the structure is a tuple"),
    ],
)
@unaudited()
def test_the_faulty_micro_batch_is_named(fault, message):
    calls = itertools.count()
    with pytest.raises(GradCacheError, match=f"micro-batch 2 .*{message}"):
        step(
            mlp(),
            split(data(8, 4), 2),
            coupled,
            forward=lambda m, x: fault(m(x)) if next(calls) == 6 else m(x),
        )


@pytest.mark.parametrize("layers", [[], [nn.BatchNorm1d(6)]])
def test_a_loader_that_reuses_its_tensor_is_caught(layers):
    reused = data(2, 4)
    with pytest.raises(GradCacheError, match="reuses one tensor"):
        step(mlp(*layers), (reused.normal_()[:] for _ in range(3)), coupled)


@pytest.mark.parametrize("call", [step, verify])
@pytest.mark.parametrize("buffers", [1, 2])
@pytest.mark.parametrize("wrap", [torch.from_numpy, lambda array: array])
def test_a_loader_that_refills_arrays_is_caught(call, buffers, wrap):
    def loader(arrays):
        for index in range(4):
            arrays[index % buffers][:] = data(2, 4).numpy()
            yield wrap(arrays[index % buffers])

    arrays, model = [data(2, 4).numpy() for _ in range(buffers)], mlp(nn.BatchNorm1d(6))
    with pytest.raises(GradCacheError, match="reuses one tensor or array"):
        call(model, loader(arrays), coupled, forward=lambda m, x: m(torch.as_tensor(x)))


def test_a_loader_may_repeat_a_constant_and_reuse_freed_memory(tmp_path):
    shift = data(1, 4).numpy()
    x = data(18, 4)
    batches = ((torch.from_numpy(piece.numpy().copy()), shift) for piece in x.split(2))
    forward = lambda m, b: m(b[0] + torch.from_numpy(b[1]))  # noqa: E731
    plain = lambda twin: coupled(forward(twin, (x, shift)))  # noqa: E731
    assert_matches(mlp(), batches, coupled, plain, forward=forward, offload=tmp_path)


def test_empty_tensors_and_views_of_one_array_are_no_refills():
    squares = data(3, 4, 4)

    def loader():
        for index in range(3):
            square = squares[index].numpy().copy()
            boxes = torch.zeros(0, 4).neg_() if index else torch.zeros(0, 4)
            yield torch.from_numpy(square), torch.from_numpy(square.T), boxes

    def plain(twin):
        return coupled(twin((squares + squares.mT).flatten(0, 1)))

    assert_matches(mlp(), loader(), coupled, plain, forward=lambda m, b: m(b[0] + b[1]))


@unaudited()
def test_a_retry_finds_a_graph_from_outside_the_step_whole():
    model, outside, calls = mlp(), nn.Linear(3, 3).double(), iter(range(99))
    mixer, x = outside.weight.tanh(), data(8, 4)

    def forward(model, x):
        return model(x) @ mixer * (1 + (next(calls) == 5))

    with pytest.raises(GradCacheError, match="did not repeat"):
        step(model, split(x, 2), coupled, forward=forward)
    step(model, split(x, 2), coupled, forward=forward)
    (expected,) = torch.autograd.grad(coupled(model(x) @ outside.weight.tanh()), outside.weight)
    torch.testing.assert_close(outside.weight.grad, expected, rtol=0, atol=1e-10)


def test_a_loader_may_fill_one_tensor_part_by_part():
    whole, x = data(6, 4), data(6, 4)
    batches = map(torch.Tensor.copy_, whole.split(2), x.split(2))
    assert_matches(mlp(), batches, coupled, lambda twin: coupled(twin(x)))


def test_rounding_noise_is_no_alarm():
    noise = random.SystemRandom()
    model = mlp(Apply(lambda m, x: x * (1 + 1e-6 * noise.random()))).float()
    assert_in_order(model, torch.randn(8, 4), tolerance=1e-5)


@pytest.mark.slow
def test_a_compiler_that_gives_up_between_the_passes_is_caught():
    model = torch.compile(mlp(nn.Dropout(0.5)).float())

    def loss(z):
        torch.compiler.set_stance("force_eager")  # What reaching the recompile limit does.
        return coupled(z)

    try:
        with pytest.raises(GradCacheError, match="recompile_limit"):
            step(model, split(torch.randn(8, 4), 2), loss)
    finally:
        torch.compiler.set_stance("default")


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@unaudited()
def test_a_bad_latent_is_located_before_the_replay(value):
    model, x = nn.Linear(4, 3).double(), data(8, 4)
    x[5, 0], calls = value, Calls(model)
    with pytest.raises(GradCacheError, match="output is NaN or infinite in micro-batch 2, row 1"):
        step(model, split(x, 2), lambda z: coupled(z.nan_to_num_(0, 0, 0)))
    assert calls.count == 4


def test_a_bad_latent_of_a_frozen_tower_is_located():
    x = data(4, 4)
    bad = x.index_fill(0, torch.tensor(2), float("nan"))
    towers = mlp(), mlp().requires_grad_(False)
    with pytest.raises(GradCacheError, match=r"tower 1 output .* micro-batch 1, row 0"):
        step(towers, (split(x, 2), split(bad, 2)), lambda a, b: coupled(a * b))


def test_a_bad_loss_raises():
    with pytest.raises(GradCacheError, match="loss is nan, although the latents are finite"):
        step(mlp(), split(data(4, 4), 2), lambda z: (-z.square().sum()).log())


def test_infinities_in_a_mask_are_no_fault():
    x, mask = data(4, 4), torch.tensor([0, 0, -torch.inf]).repeat(4, 1)
    assert_matches(
        mlp(),
        split((x, mask), 2),
        lambda z, m: (z + m).logsumexp(1).sum(),
        lambda twin: (twin(x) + mask).logsumexp(1).sum(),
        forward=lambda net, b: (net(b[0]), b[1]),
    )


@pytest.mark.parametrize(("scale", "size"), [(2.0**40, 1.0), (2.0, 1e6)])
def test_overflow_reaches_the_scaler_which_skips_the_update(scale, size):
    model = nn.Linear(4, 3)
    before, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.autocast("cpu", torch.float16):
        step(model, split(size * torch.randn(8, 4), 2), coupled, scaler=scaler)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == scale / 2
    assert torch.equal(model.weight, before.weight)


def test_a_disabled_scaler_does_not_hide_a_nan():
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    with pytest.raises(GradCacheError, match="NaN"):
        step(mlp(), [data(2, 4) * torch.nan], coupled, scaler=scaler)


def test_cached_gradients_are_float32_under_autocast():
    seen = []

    def loss(z):
        z.register_hook(lambda grad: seen.append(grad.dtype))
        return coupled(z)

    with torch.autocast("cpu", torch.float16):
        step(mlp().float(), split(torch.randn(4, 4), 2), loss)
    assert seen == [torch.float32]


def test_an_infinity_under_a_scaler_does_not_blind_the_check():
    mask = torch.tensor([0, 0, -torch.inf])
    with pytest.raises(GradCacheError, match="differs by"):
        step(
            mlp(counting(0.1)),
            split(data(8, 4), 2),
            lambda z: z.logsumexp(1).sum(),
            forward=lambda model, x: model(x) + mask,
            scaler=torch.amp.GradScaler("cpu"),
        )
