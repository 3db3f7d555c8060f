"""When the audit runs, what it costs, and that it leaves no trace."""

import copy
import gc
import random
import weakref
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

from gradcache import GradCacheError, split, step
from tests.support.auditing import deferred
from tests.support.measure import peak_bytes
from tests.support.reference import (
    Apply,
    Calls,
    assert_matches,
    assert_same,
    coupled,
    data,
    draws,
    mlp,
    seed,
)

pytestmark = pytest.mark.filterwarnings("ignore:Exact BatchNorm")


def centred(m, x):
    m.mean.lerp_(x.detach().mean(0), 0.3)
    return x - m.mean


def momentum(m, x):
    m.key.data = 0.9 * m.key.data + 0.1
    return x


LAYERS = {
    "dropout": lambda: nn.Dropout(0.3),
    "python's draws": lambda: Apply(lambda m, x: x * data(1) * random.random()),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3)),
    "a buffer": lambda: Apply(centred, {"mean": data(6)}),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "a moving weight": lambda: Apply(momentum, key=nn.Parameter(data(6), requires_grad=False)),
}
STREAMS = {
    "split": lambda x: split(x, 2),
    "one row": lambda x: split(x, 1),
    "a loader that draws": lambda x: (piece + data(1) for piece in x.split(4)),
}


@pytest.mark.parametrize(
    ("stream", "run", "memory"),
    [("split", step, 1500), ("one row", deferred, None), ("a loader that draws", step, None)],
)
@pytest.mark.parametrize("layer", LAYERS)
def test_results_are_bit_for_bit_those_without_it(layer, stream, run, memory):
    model, x, outcomes = mlp(LAYERS[layer]()), data(12, 4), []
    twin = copy.deepcopy(model)
    for net, check in ((model, True), (twin, False)):
        seed()
        net[0].bias.grad = torch.ones(6, dtype=torch.float64)
        net[0].weight.register_hook(torch.tanh)
        loss = run(net, STREAMS[stream](x), coupled, check=check, memory=memory, state="micro")
        outcomes.append((loss.item(), draws()))
    assert outcomes[0] == outcomes[1]
    assert_same(model, twin, 0)


def test_a_list_in_which_a_hook_collects_features_gains_nothing():
    model, features, x = mlp(), [], data(8, 4)
    twin = copy.deepcopy(model)
    model[1].register_forward_hook(lambda module, args, output: features.append(output))
    assert_matches(
        model,
        split(x, 2),
        lambda z: coupled(z) + torch.cat(features).square().sum(),
        lambda twin: coupled(twin(x)) + twin[:2](x).square().sum(),
        twin=twin,
    )


@pytest.mark.parametrize(("run", "size"), [(step, 1), (deferred, 2), (torch.no_grad()(step), 5)])
@pytest.mark.parametrize("stream", [split, DataLoader])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_mixing_is_refused_on_every_entry_and_every_try(run, size, stream, dtype):
    model, x = mlp(Apply(lambda m, x: x + 0.2 * x.mean(0))).to(dtype), data(10, 4).to(dtype)
    for _ in range(2):
        with pytest.raises(GradCacheError, match="mixes the samples"):
            run(model, stream(x, size), coupled)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_single_micro_batch_may_mix():
    model, x = mlp(nn.Softmax(0)), data(4, 4)
    assert_matches(model, iter([x]), coupled, lambda twin: coupled(twin(x)))


def extra_calls(model, calls, rows=8, **options):
    calls.count = 0
    step(model, split(data(rows, 4), 2), coupled, forward=lambda m, x: m(x), **options)
    return calls.count - (rows - 1)


def test_it_is_remembered_and_comes_back_at_step_10():
    calls = Calls(model := mlp())
    assert [index for index in range(30) if extra_calls(model, calls)] == [0, 10]
    assert extra_calls(model, calls, rows=12) == 0
    assert extra_calls(mlp(), calls, check=False) == -7


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: model[0].requires_grad_(False),
        lambda model: model.insert(1, nn.Tanh()),
        lambda model: setattr(model, "stacks_views", True),
    ],
)
def test_it_is_renewed_when_the_model_changes(change):
    calls = Calls(model := mlp())
    assert extra_calls(model, calls) and not extra_calls(model, calls)
    change(model)
    assert extra_calls(model, calls) and not extra_calls(model, calls)


def test_it_is_renewed_for_other_code_and_other_batches():
    model, x = mlp(), data(8, 4)

    def mixing_if_given_two(model, batch):
        return model(batch[0] - batch[1].mean(0) if isinstance(batch, tuple) else batch)

    step(model, split(x, 2), coupled, forward=mixing_if_given_two)
    for batches, forward in [((x, -x), mixing_if_given_two), (x, lambda m, x: m(x).softmax(0))]:
        with pytest.raises(GradCacheError, match="mixes the samples"):
            step(model, split(batches, 2), coupled, forward=forward)


def test_an_output_that_changes_its_form_unseen_is_audited_again():
    model, x = (
        Apply(lambda m, x: m.net(x) if m.phase < 1 else m.net(x)[None], net=mlp()),
        data(8, 4),
    )
    for model.phase in (0, 1):
        model.zero_grad()
        loss_fn = lambda z: coupled(z.reshape(8, 3) if z.shape[-2] == 8 else None)  # noqa: E731
        assert_matches(model, split(x, 2), loss_fn, lambda twin: coupled(twin.net(x)))


def test_what_it_remembers_is_bounded_and_goes_with_the_model():
    def is_audited(index):
        calls.count, batch = 0, {f"key {index}": data(4, 4)}
        step(model, split(batch, 2), coupled, forward=lambda m, b: m(*b.values()))
        return calls.count > 3

    calls = Calls(model := mlp())
    assert all(map(is_audited, range(64)))
    assert not is_audited(63) and is_audited(0)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_it_costs_at_most_the_work_of_eight_micro_batches(size, dtype):
    def work(check):
        rows = Counter()

        def forward(model, x):
            rows["forward"] += len(x)
            if (z := model(x)).requires_grad:
                z.register_hook(lambda grad: rows.update(backward=len(grad)))
            return z

        with torch.autocast("cpu", dtype) if dtype else nullcontext():
            batches = split(torch.randn(32, 4), size)
            step(mlp(nn.Dropout()).float(), batches, coupled, forward=forward, check=check)
        return rows["forward"] + 2 * rows["backward"]

    assert 0 < work(True) - work(False) <= 8 * (2 + 2) * size


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_it_takes_no_more_memory_than_the_step(size, has_gradients):
    def peak(check):
        layers = (layer for _ in range(6) for layer in (nn.Conv1d(32, 32, 1), nn.GELU()))
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1))
        if has_gradients:
            model(torch.randn(1, 32, 1)).sum().backward()
        batches = split(torch.randn(16, 32, 1024), size)
        return peak_bytes(lambda: step(model, batches, coupled, check=check))

    joined = 2 * 32 * 1024 * 4 * (size == 1)  # Two inputs of one row are put together on the host.
    assert peak(True) <= 1.05 * peak(False) + joined


def test_a_compiled_model_is_audited_without_compiling_again():
    torch.compiler.reset()
    counter = CompileCounter()
    step(torch.compile(mlp(), backend=counter), split(data(8, 4), 2), coupled)
    assert counter.frame_count == 1
    with pytest.raises(GradCacheError, match="mixes the samples"):
        step(torch.compile(mlp(nn.Softmax(0)), backend="eager"), split(data(8, 4), 2), coupled)


def test_where_it_cannot_run_the_step_is_refused_unless_it_is_switched_off():
    def forward(model, index):
        return model(x[2 * index : 2 * index + 2])

    model, x = mlp(), data(8, 4)
    for _ in range(2):
        with pytest.raises(GradCacheError, match=r"could not be audited.*collate=.*check=False"):
            step(model, range(4), coupled, forward=forward)
    plain = lambda twin: coupled(twin(x))  # noqa: E731
    assert_matches(model, range(4), coupled, plain, forward=forward, check=False)


@pytest.mark.filterwarnings("error")
def test_a_model_that_squeezes_a_single_row_away_is_no_false_alarm():
    model, x = mlp(), data(8, 4)
    plain = lambda twin: coupled(twin(x))  # noqa: E731
    assert_matches(model, split(x, 2), coupled, plain, forward=lambda m, x: m(x).squeeze())


def test_a_list_of_samples_that_was_cut_as_views_is_refused():
    sequences = list(data(3, 20, 4))
    with pytest.raises(GradCacheError, match="could be"):
        step(
            mlp(),
            split(sequences, 2),
            coupled,
            forward=lambda model, b: torch.stack([model(each).mean(0) for each in b]),
        )


def test_on_a_cpu_the_replay_check_is_strict_in_any_precision():
    model, calls = mlp().float(), iter(range(99))

    def forward(model, x):
        return model(x).float() * (1 + 1e-3 * (next(calls) > 12))

    with torch.autocast("cpu", torch.bfloat16), pytest.raises(GradCacheError, match="1e-04"):
        step(model, split(torch.randn(12, 4), 2), coupled, forward=forward)


def test_one_model_as_several_towers_is_not_audited_in_every_step():
    model, streams = mlp(), [split(data(8, 4), size) for size in (2, 4)]
    calls = Calls(model)
    for _ in range(2):
        calls.count = 0
        step((model, model), streams, lambda a, b: coupled(a * b))
    assert calls.count == 2 * (4 + 2) - 1
