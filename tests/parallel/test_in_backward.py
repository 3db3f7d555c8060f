"""Optimizers that torch steps inside the backward pass, in one process."""

import copy

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, split, step, verify
from tests.support.reference import assert_same, coupled, data, mlp


def stepping_in_backward(*middle):
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = mlp(*middle)
    pair = model, copy.deepcopy(model)
    for each in pair:
        _apply_optimizer_in_backward(torch.optim.SGD, each.parameters(), {"lr": 0.1, "momentum": 1})
    return pair


@pytest.mark.parametrize("has_batch_norm", [False, True])
@pytest.mark.parametrize("ours", [step, lambda *arguments: cached_loss(*arguments).backward()])
def test_they_step_once_and_plain_iterations_go_on_working(ours, has_batch_norm):
    model, twin = stepping_in_backward(*[nn.BatchNorm1d(6)] * has_batch_norm)
    for index, x in enumerate(data(3, 8, 4)):
        if index == 1:
            coupled(model(x)).backward()
        else:
            ours(model, split(x, 2), coupled)
        coupled(twin(x)).backward()
        assert_same(model, twin)


def test_neither_a_failed_step_nor_verify_updates_anything():
    (model, twin), calls = stepping_in_backward(), iter(range(99))
    batches = split(data(8, 4), 2)
    with pytest.raises(GradCacheError):
        step(model, batches, coupled, forward=lambda model, x: model(x) + next(calls))
    assert verify(model, batches, coupled).ok
    assert_same(model, twin, 0)
