"""Frozen weights are seldom read in full, and a forward that moves one is noticed all the same."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradcache import GradCacheError, cached_loss, split, step
from tests.support.reference import Apply, coupled, data, mlp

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


def deferred(*arguments):
    cached_loss(*arguments).backward()


def two_towers(model, batches, loss_fn):
    """Without the audit, which counts each tower as a step and reads the weights too."""
    step((model, model), (batches, batches), lambda a, b: loss_fn(a + b), check=False)


@pytest.mark.parametrize("run", [step, deferred, two_towers])
def test_most_steps_read_a_small_part(run):
    model, batches, in_full = with_frozen_table(), split(data(4, 4), 2), []
    for index in range(13):
        with Reads(model[1].table) as reads:
            run(model, batches, coupled)
        if reads.count > model[1].table.numel() / 16:
            in_full.append(index)
    assert in_full == [0, 10]


WRITES = {
    "all in place": lambda weight: weight.mul_(0.999),
    "all through data": lambda weight: weight.data.mul_(0.999),
    "rebinding data": lambda weight: setattr(weight, "data", weight.data * 0.999),
    "a corner in place": lambda weight: weight[-1, -1].mul_(2),
    "a corner through data": lambda weight: weight.data[-1, -1].mul_(2),
}


@pytest.mark.parametrize("write", list(WRITES)[:4])
def test_a_forward_that_starts_to_move_a_weight_later_is_noticed_at_once(write):
    model, batches = with_frozen_table(), split(data(8, 4), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            step(model, batches, coupled)
    model[1].write = WRITES[write]
    with pytest.warns(UserWarning, match="Each forward changes a weight"):
        step(model, batches, coupled, check=False)


@pytest.mark.parametrize("write", WRITES)
def test_a_refusal_holds_when_the_step_is_tried_again(write):
    model = with_frozen_table(nn.BatchNorm1d(6))
    model[1].write = WRITES[write]
    for _ in range(3):
        with pytest.raises(GradCacheError, match="changes a weight"):
            step(model, split(data(8, 4), 2), coupled)


def test_a_write_that_changes_nothing_is_never_taken_for_a_move():
    model = with_frozen_table()
    model[1].write = lambda weight: weight.clamp_(-1, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            step(model, split(data(8, 4), 2), coupled)
