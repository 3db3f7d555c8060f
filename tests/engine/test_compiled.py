"""Models under `torch.compile`, with and without CUDA graphs."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from gradcache import _cudagraphs, split, step
from tests.support.auditing import unaudited
from tests.support.reference import (
    Apply,
    Calls,
    assert_close,
    assert_same,
    coupled,
    data,
    mlp,
)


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
@unaudited()
def test_results_that_cuda_graphs_would_overwrite(memory, monkeypatch):
    monkeypatch.setattr(_cudagraphs, "in_use", lambda: True)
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
@pytest.mark.card
def test_reduce_overhead_on_a_gpu():
    model = mlp().float().cuda()
    twin, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(16, 4)
        step(compiled, split(x, 2), coupled)
        coupled(twin(x.cuda())).backward()
    assert_same(model, twin, 1e-4)
