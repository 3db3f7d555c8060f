"""Forwards that write to weights or to their gradients."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradcache import GradCacheError, cached_loss, split, step
from tests.support.reference import Apply, assert_full_batch, assert_in_order, coupled, data, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Exact BatchNorm")

WRITES = {
    "in place": lambda weight: weight.mul_(0.9),
    "through data": lambda weight: weight.data.mul_(0.9),
    "rebinding data": lambda weight: setattr(weight, "data", weight.data * 0.9),
}


def with_momentum_encoder(write):
    def forward(m, x):
        with torch.no_grad():
            for weight in m.key.parameters():
                WRITES[write](weight)
            keys = m.key(x)
        return torch.cat([m.query(x), keys], 1)

    return Apply(forward, query=mlp(), key=mlp())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("options", [{"state": "micro"}, {"check": False}], ids=str)
def test_a_momentum_update_runs_once_for_each_micro_batch_if_that_is_asked_for(options, write):
    assert_in_order(with_momentum_encoder(write), data(8, 4), **options)


@pytest.mark.parametrize("memory", [None, "1GiB"])
@pytest.mark.parametrize("trainable", [False, True])
def test_prototypes_that_each_forward_normalises(memory, trainable):
    def scores(m, x):
        with torch.no_grad():
            m.prototypes.copy_(F.normalize(m.prototypes))
        return x @ m.prototypes.T

    model = mlp(Apply(scores, prototypes=nn.Parameter(data(6, 6), trainable)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_full_batch(model, data(8, 4), memory=memory)


def with_an_inner_backward(zeroes, after):
    def adversarial(m, x):
        m.net(probe := x.detach().requires_grad_()).sum().backward()
        if zeroes:
            m.zero_grad()
        return m.after(m.net(x + probe.grad.sign()))

    return Apply(adversarial, net=mlp(), after=after.double())


@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("after", [nn.Identity(), nn.BatchNorm1d(3)])
def test_a_backward_pass_inside_the_forward_is_refused(zeroes, after):
    model = with_an_inner_backward(zeroes, after)
    with pytest.raises(GradCacheError, match=r"torch\.autograd\.grad"):
        step(model, split(data(8, 4), 2), coupled)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_fused_optimizer_before_a_cached_losss_backward_is_noticed():
    model, batches = mlp().float(), split(torch.randn(8, 4), 2)
    step(model, batches, coupled)
    loss = cached_loss(model, batches, coupled)
    torch.optim.AdamW(model.parameters(), 1e-6, fused=True).step()
    with pytest.raises(GradCacheError, match="was changed between"):
        loss.backward()
