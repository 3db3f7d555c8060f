"""DeepSpeed insists on float32, so these compare with float64 up to its rounding."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, DistributedType
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, cached_loss, split, step, verify
from gradcache.losses import CLIPLoss
from tests.support.engines import ROUNDING, allowing, deferred, plain, train, wrap
from tests.support.rank_training import (
    TwoTowers,
    all_used,
    assert_fails_everywhere,
    default_step,
    dense_clip,
)
from tests.support.reference import Apply, assert_close, data, seed

STAGES = (0, 1, 2)


def check_each_stage_with_and_without_accumulation(rank, world):
    for stage in (*STAGES, 3):
        train(rank, world, stage, default_step, accumulate=2 - stage % 2)
        train(rank, world, stage, deferred, accumulate=1 + stage % 2)


def check_accumulation_with_overlapping_communication(rank, world):
    zero = {"stage": 1, "reduce_bucket_size": 32, "overlap_comm": True}
    for ours in (default_step, deferred):
        train(rank, world, 1, ours, all_used, accumulate=2, zero_optimization=zero)


def check_exact_batch_norm_and_checkpointing(rank, world):
    block = Apply(lambda m, x: checkpoint(m.a, x, use_reentrant=True), a=nn.Linear(6, 6))
    for stage, ways in (0, (default_step, deferred)), (2, (deferred, default_step)):
        for ours, layer in zip(ways, (nn.BatchNorm1d(6, eps=0.1), block), strict=True):
            train(rank, world, stage, ours, partial(TwoTowers, layer))


def check_plain_steps_may_come_in_between(rank, world):
    def in_turns(engine, a, b):
        return (default_step, plain, deferred)[engine.global_steps](engine, a, b)

    for stage in STAGES:
        train(rank, world, stage, in_turns, all_used)


def check_errors_verify_and_automatic_sizes_leave_no_trace(rank, world):
    def ours(engine, a, b):
        if engine.micro_steps != 1:  # They come between two accumulated steps.
            return default_step(engine, a, b)
        assert_fails_everywhere(rank, engine, torch.float32)
        if rank == 0:
            assert verify(engine, split((a, b), 2), CLIPLoss()).ok
        return step(engine, split((a, b), "auto"), CLIPLoss())

    for stage in (0, 2):
        train(rank, world, stage, ours, accumulate=2)


def check_one_backward_of_the_engine_and_a_temperature_outside(rank, world):
    seed(0)
    module, loss_fn = all_used(), CLIPLoss(learnable=True)
    twin, (a, b), calls = copy.deepcopy(module), data(2, world, 6, 4), []
    engine = wrap(module, 2, gradient_accumulation_steps=2)
    module.left[0].weight.register_post_accumulate_grad_hook(calls.append)
    batches = split((a[rank].float(), b[rank].float()), 1)
    step(engine, batches, lambda a, b, _: loss_fn(a, b))
    log_scale = loss_fn.log_scale.detach().double().requires_grad_()
    dense_clip(*twin(a.flatten(0, 1), b.flatten(0, 1))[:2], log_scale.exp()).div(2).backward()
    assert len(calls) == 1
    assert_close(loss_fn.log_scale.grad.double(), log_scale.grad, ROUNDING)


def check_half_precision_is_as_close_as_a_plain_step(rank, world):
    def update(take_step, dtype, **config):
        seed(0)
        engine, (a, b) = wrap(all_used(), 2, **config), torch.randn(2, world, 16, 4).to(dtype)
        (master,) = engine.optimizer.single_partition_of_fp32_groups
        before = master.detach().clone()
        take_step(engine, a[rank], b[rank])
        engine.step()
        return master.detach() - before

    expected = update(plain, torch.float32)
    for dtype, config in (
        (torch.bfloat16, {"bf16": {"enabled": True}}),
        (torch.float16, {"fp16": {"enabled": True, "loss_scale": 128}}),
    ):
        with allowing(dtype):
            theirs, *ours = (update(f, dtype, **config) for f in (plain, default_step, deferred))
        assert (allowed := 2 * (theirs - expected).norm()) < 0.1 * expected.norm()
        assert all((each - expected).norm() <= allowed for each in ours)


def check_refusals(rank, world):
    batches = split(tuple(torch.randn(2, 4, 4)), 2)
    engine = wrap(TwoTowers(), 0)
    with pytest.raises(GradCacheError, match=r"engine\.backward"):
        cached_loss(engine, batches, CLIPLoss()).backward()
    prepared = mock.patch.dict(
        AcceleratorState._shared_state, distributed_type=DistributedType.DEEPSPEED
    )
    with prepared, pytest.raises(GradCacheError, match=r"accelerator\.backward"):
        step(engine, batches, CLIPLoss())
    for message, model, streams in (
        ("several DeepSpeed engines", [wrap(TwoTowers(), 1) for _ in "ab"], [batches] * 2),
        ("outermost wrapper", wrap(TwoTowers(), 2).module.left, batches),
        ("outermost wrapper", wrap(TwoTowers(), 3).module.left, batches),
    ):
        with pytest.raises(GradCacheError, match=message):
            step(model, streams, CLIPLoss())


def check_a_parameter_that_only_the_earlier_of_two_accumulated_steps_uses(rank, world):
    seed(0)
    module, (a, b) = all_used(), data(2, 4, 4).float()
    before = module.right[0].weight.float().clone()
    engine = wrap(module, 0, gradient_accumulation_steps=2)
    for loss_fn in (CLIPLoss(), lambda a, b, scale: a.square().sum()):
        step(engine, split((a, b), 2), loss_fn)
        engine.step()
    assert not torch.equal(module.right[0].weight, before)
