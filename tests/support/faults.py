"""Raises an error at each call of a step in turn, and checks that the step is undone."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from gradcache import split, step
from tests.support.reference import Apply, assert_same, coupled, data, draws, mlp, seed


class Fault:
    """Raises at the n-th of all forward, loss and backward calls."""

    def __init__(self, at=None, error=None):
        self.at, self.error = at, error
        self._marks = bytearray()  # A loss may not read a number that the forward has changed.

    @property
    def calls(self):
        return len(self._marks)

    def __call__(self, *_):
        self._marks.append(0)
        if self.calls == self.at:
            raise self.error

    def watch(self, x):
        self()
        x.register_hook(self)
        return x


def stateful(m, x):
    m.mean.lerp_(x.detach().mean(0), 0.3)
    m.last = x.detach().sum()
    noise = random.random() + np.random.randn() + torch.rand((), generator=m.generator)
    return (x - m.mean) * noise


def make(accumulated, *layers):
    seed(0)
    state = Apply(stateful, {"mean": data(6), "last": data(())}, generator=torch.Generator())
    model = mlp(nn.Dropout(0.2), state, *copy.deepcopy(layers))
    head = Apply(lambda m, z: coupled(z * m.scale.add_(1).clone()), {"scale": data(3)})
    free = nn.Parameter(data(3))
    everything = nn.ModuleList([model, head, nn.ParameterList([free])])
    model[0].bias.register_hook(torch.tanh)
    for parameter in everything.parameters() if accumulated else ():
        parameter.grad = torch.randn_like(parameter)
    x = data(6, 4)

    def run(fault, **options):
        def forward(model, x):
            model[1].train(not model[1].training)  # A flag that a fault leaves flipped.
            fault()
            model[1].train(not model[1].training)
            return fault.watch(model(x.mul_(2)))

        def loss(a, b):
            return fault.watch(head(a * b * free))

        options["state"] = "micro"
        return step((model, model), (split(x, 2), split(x, 3)), loss, forward=forward, **options)

    seed()
    return everything, run


def assert_every_fault_is_undone(error, accumulated, *layers, **options):
    (done, run), counter = make(accumulated, *layers), Fault()
    expected, draws_after = run(counter, **options), draws()
    untouched, draws_before = make(accumulated, *layers)[0], draws()
    assert counter.calls > 20
    for at in range(1, counter.calls + 1, 1 + counter.calls // 60 * 4):  # An audit makes many.
        everything, run = make(accumulated, *layers)
        grads = [p.grad for p in everything.parameters()]
        with pytest.raises(error):
            run(Fault(at, error()), **options)
        assert_same(everything, untouched, 0)
        assert all(p.grad is grad for p, grad in zip(everything.parameters(), grads, strict=True))
        assert all(module.training for module in everything.modules()) and torch.is_grad_enabled()
        assert draws() == draws_before
        seed()
        assert run(Fault(), **options) == expected
        assert_same(everything, done, 0)
        assert draws() == draws_after
