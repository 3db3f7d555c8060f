import copy
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, cached_loss, split, step
from gradcache.losses import CLIPLoss
from tests.support.rank_training import (
    TwoTowers,
    all_used,
    assert_fails_everywhere,
    assert_long_bfloat16_sum,
    default_step,
    dense_clip,
    plain_step,
    train,
)
from tests.support.reference import Apply, assert_close, data


def wrap(module, **options):
    """Each tower is a unit, and the root's is the scale: one element."""
    options = {"auto_wrap_policy": ModuleWrapPolicy([nn.Sequential]), **options}
    return FSDP(module, device_id=torch.device("cpu"), **options)


WRAPPERS = [
    partial(wrap, use_orig_params=original, sharding_strategy=ShardingStrategy[strategy])
    for original in (False, True)
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
]
FEW = WRAPPERS[::2]  # Each strategy once, with and without the original parameters.


def check_each_strategy(rank, world):
    own, _ = dist.new_subgroups(1)
    hybrid = partial(wrap, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    for wrapper in (
        *WRAPPERS,
        partial(wrap, auto_wrap_policy=None),
        partial(wrap, forward_prefetch=True),
        partial(hybrid, process_group=(dist.group.WORLD, own)),
    ):
        train(rank, world, wrapper, all_used)


def check_accumulation_and_plain_steps_in_between(rank, world):
    def twice(model, a, b):
        with model.no_sync():
            first = default_step(model, a, b)
        return first + default_step(model, b, a)

    def plain(twin, a, b):
        return dense_clip(*twin(a, b)) + dense_clip(*twin(b, a))

    def in_turns(model, a, b):
        model.turn = not vars(model).get("turn")
        return (default_step if model.turn else plain_step)(model, a, b)

    for wrapper in FEW:
        train(rank, world, wrapper, all_used, twice, plain)
        train(rank, world, wrapper, all_used, in_turns)


def check_one_wrapper_for_each_tower_and_a_temperature_outside(rank, world):
    def ours(model, a, b):
        streams, scale = (split(a, 2), split(b, 3)), model.log_scale
        return step((model.left, model.right), streams, lambda *z: CLIPLoss()(*z, scale.exp()))

    def each(model, wrapper):
        model.left, model.right = wrapper(model.left), wrapper(model.right)
        return model

    for wrapper in FEW:
        train(rank, world, partial(each, wrapper=wrapper), all_used, ours)


def check_towers_that_each_leave_a_unit_without_a_gradient(rank, world):
    def ours(model, a, b):
        forwards = [lambda m, x: m(*x)[0], lambda m, x: m(*x)[1:]]
        streams = split((a, b), 2), split((a, b), 3)
        return step((model, model), streams, lambda a, b: CLIPLoss()(a, *b), forward=forwards)

    for wrapper in WRAPPERS[2:]:
        train(rank, world, wrapper, all_used, ours)


def check_a_frozen_tower_and_checkpointing(rank, world):
    def make(reentrant):
        block = Apply(lambda m, x: checkpoint(m.a, x, use_reentrant=reentrant), a=nn.Linear(6, 6))
        model = all_used(block)
        model.right.requires_grad_(False)
        return model

    for wrapper, reentrant in zip(FEW, (True, False, True), strict=True):
        train(rank, world, wrapper, partial(make, reentrant))


def check_an_error_on_one_rank_is_raised_on_all_and_undone(rank, world):
    failed = []

    def ours(model, a, b):
        first = default_step(model, a, b)
        if model not in failed:
            failed.append(model)
            assert_fails_everywhere(rank, model)
        return first + default_step(model, a, b)

    for wrapper in FEW:
        train(rank, world, wrapper, all_used, ours, lambda twin, *x: 2 * dense_clip(*twin(*x)))


def check_validation_leaves_nothing_gathered(rank, world):
    """A root that stayed gathered would not see the optimizer's next update."""
    for wrapper in FEW:
        torch.manual_seed(0)
        module, (a, b) = all_used(), data(2, world, 4, 4)
        twin, model = copy.deepcopy(module), wrapper(module)
        with torch.no_grad():
            for _ in range(2):
                expected = dense_clip(*twin(a.flatten(0, 1), b.flatten(0, 1)))
                assert_close(default_step(model, a[rank], b[rank]), expected)
                for parameter in (*model.parameters(), *twin.parameters()):
                    parameter.mul_(0.5)


def check_mixed_precision_is_as_close_as_a_plain_step(rank, world):
    def gradient(take_step, **options):
        torch.manual_seed(0)
        model, (a, b) = wrap(all_used().float(), **options), torch.randn(2, world, 16, 4)
        take_step(model, a[rank], b[rank])
        return torch.cat([parameter.grad for parameter in model.parameters()])

    policy = MixedPrecision(torch.bfloat16, torch.float32)
    ours, plain = (gradient(f, mixed_precision=policy) for f in (default_step, plain_step))
    expected = gradient(plain_step)
    assert (ours - expected).norm() <= 2 * (plain - expected).norm() < 0.1 * expected.norm()


def check_refusals(rank, world):
    batches = split(tuple(data(2, 4, 4)), 2)

    def refused(message, model, loss_fn=None, call=step, batches=batches):
        with pytest.raises(GradCacheError, match=message):
            call(model, batches, loss_fn or CLIPLoss())

    refused("BatchNorm", wrap(TwoTowers(nn.BatchNorm1d(6))))
    refused("CPU offload", wrap(TwoTowers(), cpu_offload=CPUOffload(True)))
    refused("another kind", (wrap(TwoTowers()), DDP(TwoTowers())), batches=[batches] * 2)
    for wrapper in WRAPPERS[::3]:
        model = wrapper(all_used())
        refused("Use `step`", model, call=cached_loss)
        default_step(model, *batches[0])  # Now its inner units know that they are no roots.
        refused("a part of the wrapped model", model.module)
        refused("reads a parameter", model, lambda a, b, _, m=model: (a * m.log_scale.sum()).sum())
        inside = Apply(lambda m, _: refused("outermost wrapper", m.towers), towers=TwoTowers())
        wrapper(inside, auto_wrap_policy=None)(None)
        with model.no_sync():
            plain_step(model, *batches[0])
        refused("no_sync", model)


def check_a_loss_that_reads_a_frozen_shard_is_refused(rank, world):
    module, batches = all_used(), split(tuple(data(2, 4, 4)), 2)
    layer = module.left[0].requires_grad_(False)
    model = wrap(module, use_orig_params=True)
    with pytest.raises(GradCacheError, match="FSDP1 has sharded"):
        step(model, batches, lambda a, b, _: CLIPLoss()(a, b) * layer.weight.square().sum())


def check_16_bit_gradients_are_added_up_in_float32(rank, world):
    assert_long_bfloat16_sum(partial(wrap, use_orig_params=True))
