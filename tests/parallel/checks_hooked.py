"""Exact BatchNorm on several ranks, for a model with forward hooks."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.support.rank_training import all_used, default_step, deferred, shard, train
from tests.support.routes import traced


def hooked():
    model = all_used(nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6), nn.BatchNorm1d(6))
    for tower in (model.left, model.right):
        tower[2].register_forward_hook(lambda module, args, output: 2 * output)
    return model


def assert_exact(rank, world, wrap, ours):
    """`train` gives the ranks equal shares, and then 1 and 7 rows."""
    with traced():
        train(rank, world, wrap, hooked, ours)


def check_step_under_ddp(rank, world):
    assert_exact(rank, world, DDP, default_step)


def check_cached_loss_under_ddp(rank, world):
    assert_exact(rank, world, DDP, deferred)


def check_step_under_fsdp2(rank, world):
    assert_exact(rank, world, shard, default_step)
