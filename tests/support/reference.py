"""Plain autograd, as the independent reference for `step`."""

import copy
import random

import numpy as np
import torch
from torch import nn

import gradcache


def seed(value=1):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def draws():
    """The next value of each global generator, which shows where they stand."""
    return torch.rand(()).item(), random.random(), np.random.randn(), np.random.rand()


def data(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mlp(*middle, width=6):
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Tanh(), nn.Linear(width, 3)).double()


def coupled(z):
    """A loss in which every row's gradient depends on all rows and on their order."""
    z = z.flatten(1)
    order = torch.arange(len(z), device=z.device).roll(1)
    return nn.functional.cross_entropy(z @ z.T, order) + z.mean(0).square().sum()


def assert_close(actual, expected, tolerance=1e-10, name=""):
    assert (actual is None) == (expected is None), name
    if expected is not None:
        assert actual.layout == expected.layout, name
        torch.testing.assert_close(
            actual.to_dense(),
            expected.to_dense(),
            rtol=tolerance,
            atol=tolerance,
            msg=lambda m: f"{name}: {m}",
        )


def assert_same(model, twin, tolerance=1e-10):
    """Equal weights, gradients and buffers."""
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert_close(ours.detach(), theirs.detach(), tolerance, name)
        assert_close(ours.grad, theirs.grad, tolerance, f"{name}.grad")
    for (name, ours), theirs in zip(model.named_buffers(), twin.buffers(), strict=True):
        assert_close(ours, theirs, tolerance, name)


def assert_matches(model, batches, loss_fn, plain, tolerance=1e-10, twin=None, **options):
    """`step` on the model equals `plain(twin).backward()`: loss, gradients, buffers, generators."""
    twin = copy.deepcopy(model) if twin is None else twin
    seed()
    loss = gradcache.step(model, batches, loss_fn, **options)
    after = draws()
    seed()
    expected = plain(twin)
    expected.backward()
    assert not loss.requires_grad
    assert_close(loss, expected.detach(), tolerance, "loss")
    assert any(p.grad is not None for p in twin.parameters())
    assert_same(model, twin, tolerance)
    assert after == draws()


def assert_full_batch(model, x, size=2, loss_fn=coupled, **options):
    call = options.get("forward") or (lambda model, x: model(x))
    batches = gradcache.split(x, size)
    assert_matches(model, batches, loss_fn, lambda twin: loss_fn(call(twin, x.clone())), **options)


def assert_in_order(model, x, size=2, loss_fn=coupled, **options):
    """For random or stateful models: each micro-batch run once, in order, with its graph kept."""
    call = options.get("forward") or (lambda model, x: model(x))

    def plain(twin):
        return loss_fn(torch.cat([call(twin, piece.clone()) for piece in x.split(size)]))

    assert_matches(model, gradcache.split(x, size), loss_fn, plain, **options)


class Apply(nn.Module):
    """A layer from a function of (self, x), with the given attributes."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Calls:
    """Counts a module's forward calls."""

    def __init__(self, module):
        self.count = 0
        module.register_forward_pre_hook(self)

    def __call__(self, module, args):
        self.count += 1
