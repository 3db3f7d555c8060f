"""`memory=`, and the other ways in which a step saves work."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from examples._measure import peak_bytes
from gradcache import GradCacheError, split, step
from gradcache._batchnorm import segments
from gradcache._device import cudagraphs
from tests.batchnorm.test_layers import LAYERS, block
from tests.reference import (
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
)
from tests.test_replay import update_in_place


def deep():
    layers = (layer for _ in range(6) for layer in (nn.Conv1d(4, 4, 1), nn.GELU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1))


def test_half_the_memory_saves_half_the_replays():
    model, x = deep(), torch.randn(128, 4, 512)
    budget = peak_bytes(lambda: coupled(model(x.clone()))) // 2
    calls = Calls(model)
    peak = peak_bytes(lambda: step(model, split(x, 2), coupled, memory=budget))
    assert calls.count <= 1.55 * 64
    assert 0.9 * budget <= peak <= 1.1 * budget


@pytest.mark.parametrize("memory", [2**30, 1e9, "1GiB", "1.5 gb", "auto"])
def test_with_room_for_all_nothing_is_replayed(memory):
    model, x = mlp(), data(9, 4)
    calls = Calls(model)
    step(
        (model, model), (split(x, 2), iter(split(x, 3))), lambda a, b: coupled(a * b), memory=memory
    )
    assert calls.count == 5 + 3


def test_slices_of_the_users_data_do_not_count_as_all_of_it():
    model, x = mlp(), data(100_000, 4)
    calls = Calls(model)
    step(model, range(8), coupled, forward=lambda m, i: m(x[2 * i : 2 * i + 2]), memory="100kB")
    assert calls.count == 8


@pytest.mark.parametrize(("memory", "most"), [("6MiB", 33), ("4MiB", 36), ("2MiB", 63)])
def test_autocasts_copies_of_the_weights_count_once(memory, most):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
    calls, batches = Calls(model), split(torch.randn(64, 512), 2)
    with torch.autocast("cpu", torch.bfloat16):
        step(model, batches, coupled, memory=memory)
    assert 32 <= calls.count <= most
    assert (calls.count > 40) == (memory == "2MiB")  # The copies are not free either.


def test_graphs_made_on_another_thread_are_counted():
    """As those of nn.DataParallel's replicas are."""
    counts = []
    for call in (lambda m, x: m(x), lambda m, x: ThreadPoolExecutor(1).submit(m, x).result()):
        model = deep()
        calls = Calls(model)
        step(model, split(torch.randn(32, 4, 512), 2), coupled, forward=call, memory="1MiB")
        counts.append(calls.count)
    assert 16 < counts[0] == counts[1]


@pytest.mark.parametrize("memory", [0, 500, 1000, 1500, 10**6])
def test_any_budget_is_exact_with_randomness_and_state(memory):
    model = mlp(nn.Dropout(0.3), Apply(update_in_place, {"mean": data(6)}))
    assert_in_order(model, data(11, 4), memory=memory)


@pytest.mark.parametrize("memory", [0, 2000, 10**6])
@pytest.mark.parametrize("name", ["residual", "dense", "onto the shortcut", "dead end"])
def test_any_budget_is_exact_with_batch_norm(memory, name):
    assert_full_batch(mlp(block(), LAYERS[name]()), data(9, 4), memory=memory)


def test_batch_norms_segments_are_kept_too(monkeypatch):
    runs, run_segment = [], segments.run_segment
    monkeypatch.setattr(segments, "run_segment", lambda *a: runs.append(1) or run_segment(*a))
    step(mlp(block(), block()), split(data(8, 4), 2), coupled, memory="1MiB")
    assert len(runs) == 3 * 4


@pytest.mark.parametrize("memory", [-1, 0.5, True, "lots", "6 parsecs", [1]])
def test_a_bad_budget_is_explained(memory):
    with pytest.raises(GradCacheError, match='"6GiB"'):
        step(mlp(), [data(2, 4)], coupled, memory=memory)


def test_an_automatic_size_on_the_host():
    model, x = mlp(nn.Dropout(0.3), nn.BatchNorm1d(6)), data(9, 4)
    assert_matches(model, split(x, "auto"), coupled, lambda twin: coupled(twin(x)))
    with pytest.raises(GradCacheError, match="as it is"):
        list(split(x, "auto"))


def test_an_automatic_size_respects_the_hosts_free_memory(monkeypatch):
    monkeypatch.setattr("gradcache._device.budget.memory_room", lambda: 2**21)
    model, x = deep(), torch.randn(64, 4, 512)
    assert 2**19 < peak_bytes(lambda: step(model, split(x, "auto"), coupled)) < 2**21


def rows_seen(monkeypatch):
    rows, linear = [], nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda x, *a: rows.append(len(x)) or linear(x, *a))
    return rows


def deep_mlp(*extra):
    return mlp(*(m for _ in range(24) for m in (nn.Linear(6, 6), nn.LayerNorm(6))), *extra)


def test_a_deep_plain_model_takes_its_first_pass_in_larger_pieces(monkeypatch):
    model, x, rows = deep_mlp(), data(41, 4), rows_seen(monkeypatch)
    step(copy.deepcopy(model), split(x, 2), coupled)
    assert max(rows) > 8
    assert_full_batch(model, x)


def test_larger_pieces_take_no_more_memory():
    def peak(**options):
        model = nn.Sequential(*(deep()[:-1] for _ in range(4)), nn.AdaptiveAvgPool1d(1))
        batches = split(torch.randn(32, 4, 512), 2)
        return peak_bytes(lambda: step(model, batches, coupled, **options))

    assert peak() <= peak(forward=nn.Module.__call__)


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.Softmax(0), Apply(lambda m, x: x)])
def test_any_other_layer_rules_that_out(layer, monkeypatch):
    rows = rows_seen(monkeypatch)
    step(deep_mlp(layer), split(data(41, 4), 2), coupled)
    assert max(rows) == 2


def test_a_compiled_model_compiles_once_for_both_passes():
    torch.compiler.reset()
    counter = CompileCounter()
    model = torch.compile(mlp(nn.Dropout(0.1)), backend=counter)
    for _ in range(3):
        step(model, split(data(8, 4), 2), coupled)
    assert counter.frame_count == 1


class Overwriting(torch.autograd.Function):
    """A linear layer as CUDA graphs run it: its results are spoilt when a new step is marked."""

    results = []  # noqa: RUF012

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return Overwriting.lend(x @ weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return Overwriting.lend(grad @ weight.T), Overwriting.lend(x.T @ grad)

    @staticmethod
    def lend(tensor):
        Overwriting.results.append(tensor.data)
        return tensor

    @staticmethod
    def begin_step():
        while Overwriting.results:
            Overwriting.results.pop().fill_(torch.nan)


@pytest.mark.parametrize("memory", [None, 400])
def test_results_that_cuda_graphs_would_overwrite(memory, monkeypatch):
    monkeypatch.setattr(cudagraphs, "in_use", lambda: True)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", Overwriting.begin_step)
    model = Apply(lambda m, x: Overwriting.apply(x, m.weight), weight=nn.Parameter(data(4, 3)))
    twin, x, mixer = copy.deepcopy(model), data(8, 4).requires_grad_(), data(3, 3)
    calls = Calls(model)
    step(model, split(x, 2), lambda z: coupled(Overwriting.apply(z, mixer)), memory=memory)
    assert calls.count == 7  # Only the last graph is kept, whatever the budget.
    ours, x.grad = x.grad, None
    coupled(x @ twin.weight @ mixer).backward()
    assert_same(model, twin)
    assert_close(ours, x.grad)


@pytest.mark.cuda
def test_reduce_overhead_on_a_gpu():
    model = mlp().float().cuda()
    twin, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(16, 4)
        step(compiled, split(x, 2), coupled)
        coupled(twin(x.cuda())).backward()
    assert_same(model, twin, 1e-4)
