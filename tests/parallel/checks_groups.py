"""Four ranks as a 2 x 2 mesh, where the data-parallel group is only a part of the job."""

import copy
import functools
import warnings

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, GradCacheWarning, gather, split, step
from gradcache.losses import CLIPLoss, NTXentLoss, SigLIPLoss
from tests.support.rank_training import assert_same_gradients, backpropagated, dense_clip
from tests.support.reference import Apply, assert_close, data, mlp, seed


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def replicated(module):
    return DDP(module, process_group=mesh()["data"].get_group())


def divided(module):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(module, mesh()["tensor"], plan)


def divided_and_sharded(module):
    return fully_shard(divided(module), mesh=mesh()["data"])


def clip(a, b):
    return dense_clip(a, b, 10)


def gathered(a, b):
    return clip(gather(a), gather(b))


def assert_exact(wrap, loss_fn, plain=clip, take_step=step, make=mlp, job=0, share=None):
    """Ranks with the same `job` have one model and one batch, and a rank takes a `share` of it."""
    seed(job)
    twin, whole = make(), data(2, 8, 4)
    share = share or [slice(3), slice(3, 8)][mesh()["data"].get_local_rank()]
    model = wrap(copy.deepcopy(twin))
    loss = take_step((model, model), [split(side[share], 2) for side in whole], loss_fn)
    expected = plain(twin(whole[0]), twin(whole[1]))
    assert_close(loss, expected.detach())
    if torch.is_grad_enabled():
        expected.backward()
        assert_same_gradients(model, twin)


def check_the_loss_spans_the_data_parallel_group(rank, world):
    for wrap in (replicated, divided_and_sharded):
        assert_exact(wrap, CLIPLoss(0.1))
        assert_exact(wrap, gathered, take_step=backpropagated)
        for kind in (NTXentLoss, SigLIPLoss):
            assert_exact(wrap, kind().double(), kind(distributed=False).double())
        assert_exact(wrap, CLIPLoss(0.1, distributed=mesh()["data"].get_group()))
        with torch.no_grad():
            assert_exact(wrap, CLIPLoss(0.1))


def check_two_groups_train_two_models(rank, world):
    def recomputed(a, b):
        return checkpoint(gathered, a, b, use_reentrant=False)

    job = mesh()["tensor"].get_local_rank()
    for take_step in (step, backpropagated):
        for loss_fn in (CLIPLoss(0.1), recomputed):
            assert_exact(replicated, loss_fn, take_step=take_step, job=job)
    assert_exact(replicated, gathered, make=lambda: mlp(nn.BatchNorm1d(6)), job=job)


def check_hybrid_sharding_spans_both_dimensions(rank, world):
    wrap, share = functools.partial(fully_shard, mesh=mesh()), slice(2 * rank, 2 * rank + 2)
    for take_step in (step, backpropagated):
        assert_exact(wrap, CLIPLoss(0.1), take_step=take_step, share=share)


def check_a_loss_over_fewer_ranks_is_averaged_over_the_wrappers(rank, world):
    def plain(a, b):
        return (clip(a[:4], b[:4]) + clip(a[4:], b[4:])) / 2

    def mean(*arguments):
        dist.all_reduce(loss := step(*arguments))
        return loss / world

    loss_fn = CLIPLoss(0.1, distributed=mesh()["tensor"].get_group())
    assert_exact(DDP, loss_fn, plain, mean, share=slice(2 * rank, 2 * rank + 2))


def check_an_error_stays_in_its_group(rank, world):
    def failing(a, b):
        if rank == 0:
            raise GradCacheError("by the test")
        return gathered(a, b)

    if mesh()["tensor"].get_local_rank() == 0:
        with pytest.raises(GradCacheError, match="by the test"):
            assert_exact(replicated, failing)
    assert_exact(replicated, gathered)


def check_contradictions_are_refused(rank, world):
    everyone, across = dist.group.WORLD, mesh()["tensor"].get_group()
    for loss_fn in (
        CLIPLoss(distributed=everyone),
        CLIPLoss(distributed=across),
        lambda a, b: clip(gather(a, everyone), gather(b, everyone)),
    ):
        with pytest.raises(GradCacheError, match="but the gradient is averaged over ranks"):
            assert_exact(replicated, loss_fn)
    streams = [split(side, 2) for side in data(2, 4, 4)]
    with pytest.raises(GradCacheError, match="same data-parallel group"):
        step((replicated(mlp()), DDP(mlp())), streams, CLIPLoss())


def check_a_wrapper_inside_another_may_have_its_own_group(rank, world):
    def make():
        seed(0)
        module = Apply(lambda m, x: m.shared(x) * m.expert(x), shared=mlp(), expert=mlp())
        names = [f"expert.module.{name}" for name, _ in module.expert.named_parameters()]
        module.expert = replicated(module.expert)
        DDP._set_params_and_buffers_to_ignore_for_model(module, names)
        return DDP(module)

    model, twin, x = make(), make(), data(world, 4, 4)[rank]
    for take_step in (step, backpropagated):
        take_step(model, split(x, 2), lambda z: gather(z).mean(0).square().sum())
        gather(twin(x)).mean(0).square().sum().backward()
        assert_same_gradients(model, twin)


def check_tensor_parallelism_alone_needs_to_be_told(rank, world):
    for loss_fn in (CLIPLoss(), gathered):
        with pytest.raises(GradCacheError, match="no wrapper says which ranks"):
            assert_exact(divided, loss_fn)
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradCacheWarning)  # The audit must take such weights too.
        assert_exact(divided, CLIPLoss(0.1, distributed=False), share=slice(8))
