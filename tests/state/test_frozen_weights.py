"""Frozen weights are seldom read in full, and a forward that moves one is noticed all the same."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradcache import GradCacheError, split, step
from tests.support.auditing import deferred
from tests.support.reference import Apply, assert_full_batch, coupled, data, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Exact BatchNorm")


class Reads(TorchDispatchMode):
    """Counts the elements of one weight that are handed to operations other than views."""

    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for x in tree_leaves(args) if not func.is_view else ():
            if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() == self.address:
                self.count += x.numel()
        return func(*args, **(kwargs or {}))


def with_frozen_table(*middle):
    def forward(m, x):
        with torch.no_grad():
            m.write(m.table)
        return x + m.table[0, :6]

    table = nn.Parameter(data(256, 256).T, requires_grad=False)
    return mlp(Apply(forward, table=table, write=lambda _: None), *middle)


def two_towers(model, batches, loss_fn):
    step((model, model), (batches, batches), lambda a, b: loss_fn(a + b), check=False)


@pytest.mark.parametrize("run", [step, deferred, two_towers])
def test_most_steps_read_a_small_part(run):
    model, batches, in_full = with_frozen_table(), split(data(4, 4), 2), []
    for index in range(13):
        with Reads(model[1].table) as reads:
            run(model, batches, coupled)
        if reads.count > model[1].table.numel() / 16:
            in_full.append(index)
    assert set(in_full) <= {0, 10}  # The audits.


WRITES = {
    "all in place": lambda weight: weight.mul_(0.999),
    "all through data": lambda weight: weight.data.mul_(0.999),
    "rebinding data": lambda weight: setattr(weight, "data", weight.data * 0.999),
    "a corner in place": lambda weight: weight[-1, -1].mul_(2),
    "a corner through data": lambda weight: weight.data[-1, -1].mul_(2),
}


@pytest.mark.parametrize("write", list(WRITES)[:4])
def test_a_forward_that_starts_to_move_a_weight_later_is_refused_at_once(write):
    model, batches = with_frozen_table(), split(data(8, 4), 2)
    model[1].register_buffer("has_begun", has_begun := torch.tensor(False))
    model[1].write = lambda weight: has_begun and WRITES[write](weight)
    for _ in range(3):
        step(model, batches, coupled)
    has_begun.fill_(True)
    model.zero_grad()
    with pytest.raises(GradCacheError, match=r"changed a weight of shape \(256, 256\)"):
        step(model, batches, coupled)
    assert all(weight.grad is None for weight in model.parameters())
    assert_full_batch(model, data(8, 4))  # The next step has learnt of it.


@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_every_forward_moves_is_moved_once(write):
    model = with_frozen_table(nn.BatchNorm1d(6))
    model[1].write = WRITES[write]
    for _ in range(3):
        assert_full_batch(model, data(8, 4))
        model.zero_grad()


def test_a_write_that_changes_nothing_is_never_taken_for_a_move():
    model = with_frozen_table()
    model[1].write = lambda weight: weight.clamp_(-1, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            step(model, split(data(8, 4), 2), coupled)
