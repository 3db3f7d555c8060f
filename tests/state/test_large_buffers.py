"""Large buffers are copied once for each state that must come back, and come back exactly."""

import copy

import pytest
import torch
from torch import nn

from gradcache import cached_loss, split, step
from gradcache._state.buffers import TensorCopies
from tests.support.measure import peak_bytes
from tests.support.reference import Apply, assert_full_batch, assert_same, coupled, data, mlp


def read(m, x):
    return x + m.table[:, :6].mean(0)


def enqueue(m, x):
    """It writes columns, as MoCo does, so the changes lie all over the buffer's memory."""
    y = read(m, x)
    m.table.data[:, :6] += x.detach().mean(0)
    return y


def rewrite(m, x):
    y = read(m, x)
    m.table.data.add_(x.detach().mean())
    return y


def with_table(function, columns, *middle):
    return mlp(Apply(function, {"table": data(64, columns)}), *middle)


def one_step(model, batches):
    step(model, batches, coupled)


def two_towers(model, batches):
    step((model, model), (batches, batches), lambda a, b: coupled(a + b))


def deferred(model, batches):
    cached_loss(model, batches, coupled).backward()


def two_pending(model, batches):
    sum(cached_loss(model, batches, coupled) for _ in range(2)).backward()


@pytest.mark.parametrize("run", [one_step, two_towers, deferred, two_pending])
def test_one_copy_with_an_audit_and_without(run):
    model, batches = with_table(read, 2**14), split(data(8, 4), 2)
    for _ in range(2):
        assert peak_bytes(lambda: run(model, batches)) < 1.2 * model[1].table.nbytes


def test_one_copy_with_exact_batch_norm():
    model = with_table(read, 2**14, nn.BatchNorm1d(6))
    assert peak_bytes(lambda: one_step(model, split(data(8, 4), 2))) < 1.2 * model[1].table.nbytes


@pytest.mark.parametrize("run", [one_step, deferred])
def test_a_buffer_that_changes_needs_its_values_before_and_after(run):
    model, batches = with_table(rewrite, 2**14), split(data(8, 4), 2)
    run(model, batches)
    states = 2 if run is one_step else 3  # The backward pass may find a third.
    assert peak_bytes(lambda: run(model, batches)) < (states + 0.2) * model[1].table.nbytes


@pytest.mark.parametrize("function", [enqueue, rewrite])
def test_replays_and_rollbacks_are_exact(function):
    model = with_table(function, 2**11)
    assert_full_batch(model, data(8, 4))
    twin, batches = copy.deepcopy(model), split(data(8, 4), 2)
    model.zero_grad()
    with pytest.raises(ZeroDivisionError):
        step(model, batches, lambda z: 1 / 0)
    assert torch.equal(model[1].table, twin[1].table)
    two_pending(model, batches)
    sum(coupled(twin(torch.cat(batches))) for _ in range(2)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[:, ::2]])
def test_copies_of_several_moments_each_restore_their_own(dtype, view):
    tensor = view((torch.randn(400, 500) * 3).round().to(dtype))
    special = float("nan") if dtype.is_floating_point else 1
    writes = [
        lambda: None,
        lambda: tensor[::50, :9].fill_(special),
        lambda: tensor[100:].zero_(),
        lambda: setattr(tensor, "data", tensor[:300].clone()),
    ]
    moments = []
    for write in writes:
        write()
        moments.append((TensorCopies([tensor]), tensor.clone()))
    for index in (1, 0, 3, 2, 1):
        copies, expected = moments[index]
        copies.restore()
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)
