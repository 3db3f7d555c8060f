import copy
import gc
import itertools
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from gradcache import split, step
from tests.support.auditing import unaudited
from tests.support.faults import Fault, assert_every_fault_is_undone
from tests.support.leaks import live_tensor_bytes
from tests.support.measure import peak_bytes
from tests.support.reference import assert_same, coupled, data, mlp


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "accumulated"),
    [(ValueError, False), (torch.OutOfMemoryError, True), (KeyboardInterrupt, True)],
)
def test_a_fault_at_every_call_loses_nothing_and_the_retry_is_exact(error, accumulated):
    # The audit takes an ordinary error for a limit of the model, and lets the step go on.
    with nullcontext() if error is KeyboardInterrupt else unaudited():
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


@unaudited()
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


@pytest.mark.slow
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
