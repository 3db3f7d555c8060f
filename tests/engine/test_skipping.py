"""A micro-batch whose gradient is exactly zero is not replayed, and nothing else changes."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gradcache import split, step
from tests.support.auditing import every_way
from tests.support.reference import (
    Apply,
    Calls,
    assert_full_batch,
    assert_in_order,
    assert_matches,
    assert_same,
    data,
    mlp,
)


def reading(*rows):
    return lambda z: z[list(rows)].square().sum() + z[rows[0]] @ z[rows[-1]]


def calls_of_a_later_step(model, batches, loss_fn, run=step, **options):
    calls = Calls(model)
    for _ in range(3):
        calls.count = 0
        model.zero_grad()
        run(model, batches(), loss_fn, **options)
    return calls.count


@every_way
def test_only_the_rows_that_the_loss_reads_are_replayed(run, cut):
    model, x, loss_fn = mlp(), data(128, 4), reading(5, 70)
    twin = copy.deepcopy(model)
    assert calls_of_a_later_step(model, lambda: cut(x, 2), loss_fn, run) == 64 + 2
    loss_fn(twin(x)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize("memory", [None, "1MiB"])
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda z: (z @ z.T).triu(1).amax(),  # Rows that are repeated tie.
        lambda z: F.relu(z.sum(1) - 100).mean(),  # Every margin is met.
        lambda z: z[:, 0].topk(3).values.mean(),
        lambda z: (z * (torch.arange(len(z)) % 7 == 0)[:, None]).square().sum(),
        lambda z: z[:0].sum(),
    ],
)
def test_ties_masks_and_empty_selections_are_exact(loss_fn, memory):
    assert_full_batch(mlp(), data(8, 4).repeat(2, 1), loss_fn=loss_fn, memory=memory)


def python_noise(_, x):
    return x * (1 + random.random())


def rare_noise(_, x):
    return torch.stack([row * (1 + random.random()) if row[0] > 0.8 else row for row in x])


@pytest.mark.parametrize("layer", [nn.Dropout(0.3), Apply(python_noise), Apply(rare_noise)])
def test_each_replay_repeats_its_own_draws(layer):
    assert_in_order(mlp(layer), data(40, 4), loss_fn=reading(9, 30, 35))


def test_dropout_does_not_prevent_skipping():
    x = data(40, 4)
    assert calls_of_a_later_step(mlp(nn.Dropout()), lambda: split(x, 2), reading(9, 30)) == 22


def test_state_that_advances_in_order_is_seen_as_the_first_pass_saw_it():
    layer = Apply(lambda m, x: x * m.count.add_(1).clone(), {"count": data(1)})
    assert_in_order(mlp(layer), data(20, 4), loss_fn=reading(7, 15), state="micro")


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(6), nn.utils.spectral_norm(nn.Linear(6, 6))])
def test_other_state_ends_as_for_the_full_batch(layer):
    assert_full_batch(mlp(layer), data(20, 4), loss_fn=reading(7, 15))


def routed(model, x):
    """Each row goes through the expert that its first number names."""
    return torch.stack([model.experts[int(row[0])](row) for row in x])


def test_a_weight_that_only_skipped_rows_reach_gets_zeros_and_an_unused_one_none():
    model = Apply(routed, experts=nn.ModuleList(mlp() for _ in range(3)))
    x = data(20, 4).index_fill(1, torch.tensor(0), 0)
    x[10, 0] = 1
    for _ in range(2):
        model.zero_grad()
        assert_full_batch(model, x, loss_fn=reading(0, 3))
    assert not model.experts[1][0].weight.grad.any() and model.experts[2][0].weight.grad is None
    assert calls_of_a_later_step(model, lambda: split(x, 2), reading(0, 3)) == 10 + 2 + 1


def test_weights_inside_a_reentrant_checkpoint_get_their_zeros_too():
    def forward(model, x):
        return checkpoint(partial(routed, model), x.requires_grad_(), use_reentrant=True)

    model = Apply(forward, experts=nn.ModuleList(mlp() for _ in range(3)))
    x = data(20, 4).index_fill(1, torch.tensor(0), 0)
    x[10, 0] = 1
    for _ in range(2):
        model.zero_grad()
        assert_full_batch(model, x, loss_fn=reading(0, 3))


def test_inputs_that_require_a_gradient_get_zeros():
    ours = [data(2, 4).requires_grad_() for _ in range(5)]
    theirs, loss_fn = copy.deepcopy(ours), reading(0, 3)
    assert_matches(mlp(), ours, loss_fn, lambda twin: loss_fn(twin(torch.cat(theirs))))
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])


def test_a_sparse_gradient_lists_the_rows_of_skipped_samples():
    model, ids = nn.Embedding(20, 3, sparse=True).double(), torch.arange(20)
    assert_full_batch(model, ids, loss_fn=reading(0, 3))
    assert model.weight.grad.coalesce().indices().numel() == 20


class Penalised(torch.autograd.Function):
    """Adds the gradient of an L1 penalty on the way back."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.1 * ctx.saved_tensors[0].sign()


@pytest.mark.parametrize("check", [True, False])
def test_a_penalty_that_the_backward_pass_adds_is_not_lost(check):
    model = mlp(Apply(lambda _, x: Penalised.apply(x)))
    assert_full_batch(model, data(20, 4), loss_fn=reading(0, 3), check=check)
