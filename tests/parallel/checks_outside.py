"""What no wrapper averages: parameters that it ignores, and towers that were taken out of it."""

import copy
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP

from gradcache import GradCacheError, gather, split, step
from gradcache.losses import CLIPLoss
from tests.support.rank_training import (
    all_used,
    assert_same_gradients,
    backpropagated,
    default_step,
    deferred,
    dense_clip,
    plain_step,
    shard,
    train,
)
from tests.support.reference import Apply, assert_close, assert_same, coupled, data, mlp, seed


def with_own_table(rank, rows):
    """A model with a table whose values, and perhaps whose size, differ between the ranks."""
    seed(0)
    towers = all_used()
    seed(rank)

    def forward(m, a, b):
        return m.towers(a * m.own.weight.sum(0), b)

    return Apply(forward, towers=towers, own=nn.Embedding(rows, 4).double())


def check_ignored_parameters_stay_each_ranks_own(rank, world):
    def ddp(module):
        DDP._set_params_and_buffers_to_ignore_for_model(module, ["own.weight"])
        return DDP(module)

    def fsdp2(module):
        mesh = init_device_mesh("cpu", (world,))
        return fully_shard(module, mesh=mesh, ignored_params={module.own.weight})

    def fsdp1(module):
        options = {"device_id": torch.device("cpu"), "ignored_states": [module.own.weight]}
        return FullyShardedDataParallel(module, **options)

    cases = [(wrap, ours) for wrap in (ddp, fsdp2) for ours in (default_step, deferred)]
    for wrap, ours in [*cases, (fsdp1, default_step)]:
        for rows in (3, 3 + rank) if ours is default_step else (3,):
            model, twin = (wrap(with_own_table(rank, rows)) for _ in range(2))
            for a, b in data(2, 2, 4, 4):
                ours(model, a, b)
                plain_step(twin, a, b)
            assert_same_gradients(model, twin)


def gathered(a, b):
    return dense_clip(gather(a), gather(b), 10)


def check_towers_out_of_their_wrapper_are_averaged_with_any_loss_that_spans(rank, world):
    def ours(take_step, loss_fn, model, a, b):
        towers = getattr(model, "module", model)
        return take_step((towers.left, towers.right), (split(a, 2), split(b, 2)), loss_fn)

    def plain(twin, a, b):
        return dense_clip(*twin(a, b)[:2], 10)

    for wrap, take_step, loss_fn in (
        (DDP, step, gathered),
        (DDP, backpropagated, gathered),
        (DDP, step, lambda a, b: CLIPLoss(0.1)(a, b)),
        (shard, backpropagated, CLIPLoss(0.1)),
    ):
        train(rank, world, wrap, all_used, partial(ours, take_step, loss_fn), plain)


def check_what_is_gathered_under_no_grad_leaves_a_step_local(rank, world):
    def loss_fn(z):
        with torch.no_grad():
            assert len(gather(z)) == 4 * world
        return coupled(z)

    seed(rank)
    model, x = mlp(), data(4, 4)
    coupled((twin := copy.deepcopy(model))(x)).backward()
    step(model, split(x, 2), loss_fn)
    assert_same_gradients(model, twin)


def check_an_error_after_gather_reaches_all_ranks_without_a_wrapper(rank, world):
    model = mlp()
    with pytest.raises(GradCacheError, match="scalar"):
        step(model, split(data(4, 4), 2), lambda z: gather(z).sum().repeat(1 + rank))
    assert all(parameter.grad is None for parameter in model.parameters())


def check_batch_norm_before_an_unforeseen_gather_is_refused(rank, world):
    model, x = mlp(nn.BatchNorm1d(6)), data(world, 4, 4)
    twin = copy.deepcopy(model)
    with pytest.raises(GradCacheError, match="BatchNorm has seen this rank's rows alone"):
        step(model, split(x[rank], 2), lambda z: coupled(gather(z)))
    assert_close(model[1].running_mean, twin[1].running_mean, 0)

    step(model, split(x[rank], 2), lambda z: coupled(gather(z)), batch_norm="micro")
    coupled(torch.cat([twin(piece) for piece in x.flatten(0, 1).split(2)])).backward()
    assert_same_gradients(model, twin)


def check_an_optimizer_in_the_backward_pass_gets_the_average(rank, world):
    seed(0)
    model, x = mlp(), data(world, 4, 4)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        _apply_optimizer_in_backward(torch.optim.SGD, each.parameters(), {"lr": 0.1})
    for take_step in (step, backpropagated):
        take_step(model, split(x[rank], 2), lambda z: coupled(gather(z)))
        coupled(twin(x.flatten(0, 1))).backward()
        assert_same(model, twin)


def check_wrappers_of_one_rank_each_keep_the_loss_local(rank, world):
    own, _ = dist.new_subgroups(1)
    seed(rank)
    twin, (a, b) = all_used(), data(2, 4, 4)
    model = DDP(copy.deepcopy(twin), process_group=own)
    (expected := dense_clip(*twin(a, b))).backward()
    assert_close(default_step(model, a, b), expected.detach())
    assert_same_gradients(model, twin)
