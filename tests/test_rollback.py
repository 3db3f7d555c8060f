import copy
import gc
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from examples._measure import peak_bytes
from gradcache import split, step
from tests.reference import Apply, assert_same, coupled, data, draws, mlp, seed


class Fault:
    """Raises at the n-th of all forward, loss and backward calls."""

    def __init__(self, at=None, error=None):
        self.at, self.error, self.calls = at, error, 0

    def __call__(self, *_):
        self.calls += 1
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

        return step((model, model), (split(x, 2), split(x, 3)), loss, forward=forward, **options)

    seed()
    return everything, run


def assert_every_fault_is_undone(error, accumulated, *layers, **options):
    (done, run), counter = make(accumulated, *layers), Fault()
    expected, draws_after = run(counter, **options), draws()
    untouched, draws_before = make(accumulated, *layers)[0], draws()
    assert counter.calls > 20
    for at in range(1, counter.calls + 1):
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


@pytest.mark.parametrize("error", [ValueError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("accumulated", [False, True])
def test_a_fault_at_every_call_loses_nothing_and_the_retry_is_exact(error, accumulated):
    assert_every_fault_is_undone(error, accumulated)


def test_a_failing_loader_is_undone():
    def batches():
        yield data(2, 4)
        raise OSError

    model = mlp(nn.BatchNorm1d(6))
    before = copy.deepcopy(model)
    with pytest.raises(OSError):
        step(model, batches(), coupled, batch_norm="micro")
    assert_same(model, before, 0)


def test_sparse_gradients_are_restored():
    model, ids = nn.Embedding(5, 3, sparse=True), torch.arange(4)
    model(ids[:2]).sum().backward()
    before, fault = model.weight.grad.to_dense(), Fault(5, ValueError())
    with pytest.raises(ValueError):
        step(model, split(ids, 2), coupled, forward=lambda m, x: fault.watch(m(x)))
    assert torch.equal(model.weight.grad.to_dense(), before)


def test_no_gradient_is_copied_when_there_was_none():
    def make_model():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))

    ours, theirs, x = make_model(), make_model(), torch.randn(6, 256)
    accumulation = peak_bytes(lambda: [coupled(theirs(piece)).backward() for piece in x.split(2)])
    assert peak_bytes(lambda: step(ours, split(x, 2), coupled)) < 1.02 * accumulation


def live_tensor_bytes():
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def test_1000_steps_with_changing_shapes_hold_nothing_even_without_the_garbage_collector():
    model, shapes = mlp(nn.Dropout(0.1)), itertools.product(range(1, 11), range(1, 101))
    readings = []
    gc.collect()
    gc.disable()
    try:
        for index, (rows, length) in enumerate(shapes):
            step(model, split(data(rows, length, 4), 3), coupled)
            if index % 250 == 249:
                readings.append(live_tensor_bytes())
    finally:
        gc.enable()
    assert len(readings) == 4 and len(set(readings)) == 1
