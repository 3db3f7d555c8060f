import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, cached_loss, gather, split, step, verify
from gradcache.losses import CLIPLoss
from tests.support.rank_training import (
    TwoTowers,
    all_used,
    assert_fails_everywhere,
    assert_long_bfloat16_sum,
    assert_same_state,
    default_step,
    deferred,
    dense_clip,
    plain_step,
    shard,
    shares,
    train,
    vicreg,
    whole,
)
from tests.support.reference import Apply, assert_close, data, seed
from tests.support.routes import traced

WRAPPERS = [
    DDP,
    partial(DDP, find_unused_parameters=True),
    partial(DDP, static_graph=True),
    partial(DDP, gradient_as_bucket_view=True),
    partial(DDP, static_graph=True, gradient_as_bucket_view=True),
    shard,
    partial(shard, reshard_after_forward=True),
]
DDPS = WRAPPERS[0], WRAPPERS[4]  # With the fewest options and with the most.
FEW = *DDPS, shard


def inner(model):
    return getattr(model, "module", model)


def check_each_wrapper(rank, world):
    for wrap in WRAPPERS:
        train(rank, world, wrap)
    for wrap in (DDP, shard):
        train(rank, world, wrap, uneven=False)


def check_compiled_and_unwrapped(rank, world):
    train(rank, world, lambda m: torch.compile(DDP(m), backend="aot_eager"))
    train(rank, world, lambda m: DDP(torch.compile(m, backend="aot_eager")))
    train(rank, world, lambda m: m)


def check_exact_batch_norm(rank, world):
    for wrap in (*DDPS, *WRAPPERS[5:]):
        train(
            rank,
            world,
            wrap,
            lambda: TwoTowers(nn.BatchNorm1d(6), nn.Linear(6, 6), nn.BatchNorm1d(6)),
        )
    train(rank, world, shard, lambda: TwoTowers(nn.SyncBatchNorm(6)), plain=plain_with_local_norms)


def plain_with_local_norms(twin, a, b):
    with mock.patch.object(nn.SyncBatchNorm, "forward", nn.BatchNorm1d.forward):
        return dense_clip(*twin(a, b))


def check_all_ranks_trace_each_micro_batch_if_one_must(rank, world):
    layer = Apply(lambda m, x: x if rank != 1 or x.abs().max() < 99 else -x)
    for wrap in (DDP, shard):
        with traced():
            train(rank, world, wrap, lambda: TwoTowers(nn.BatchNorm1d(6), layer, nn.BatchNorm1d(6)))


def check_one_wrapper_for_each_tower_and_a_temperature_outside(rank, world):
    def ours(model, a, b):
        *towers, scale = model
        return step(towers, (split(a, 2), split(b, 3)), lambda a, b: CLIPLoss()(a, b, scale.exp()))

    train(rank, world, lambda m: (DDP(m.left), DDP(m.right), m.log_scale), ours=ours)


def check_a_plain_function_with_parameters_that_only_it_reads(rank, world):
    def loss(model, a, b, own=lambda z: z):
        head = inner(model).unused
        return (
            vicreg(own(a), own(b), inner(model).log_scale.sum())
            + own(head(a[:, :2])).square().mean()
        )

    def ours(model, a, b):
        return step(model, split((a, b), 2), lambda a, b, _: loss(model, a, b, gather))

    for wrap in FEW:
        train(rank, world, wrap, ours=ours, plain=lambda twin, a, b: loss(twin, *twin(a, b)[:2]))


def check_a_frozen_tower_checkpointing_and_hooks(rank, world):
    def make():
        block = Apply(lambda m, x: checkpoint(m.a, x, use_reentrant=True), a=nn.Linear(6, 6))
        model = TwoTowers(block)
        model.right.requires_grad_(False)
        return model

    for wrap in FEW:
        train(rank, world, wrap, make)

    def clipped(model):
        model.left[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return model

    def plain(twin, a, b):
        if not twin.left[0].weight._backward_hooks:
            clipped(twin)
        return dense_clip(*twin(a, b))

    for wrap in DDPS:
        train(rank, world, lambda m, wrap=wrap: wrap(clipped(m)), plain=plain)


def check_a_checkpoint_as_accelerate_makes_it_repeats_its_dropout(rank, world):
    def deferred_step(*arguments):
        cached_loss(*arguments).backward()

    for take in (step, deferred_step):
        seed(0)
        module, batches = all_used(nn.Dropout(0.5)), split(tuple(data(2, 4, 4)), 2)
        twin = copy.deepcopy(module)
        module.left = checkpoint_wrapper(module.left, preserve_rng_state=False)
        seed(1)
        take(shard(module), batches, CLIPLoss(distributed=False))
        seed(1)
        left, right, scales = zip(*(twin(*batch) for batch in batches), strict=True)
        dense_clip(torch.cat(left), torch.cat(right), scales[0]).backward()
        for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
            assert_close(ours.grad.full_tensor(), theirs.grad)


def check_one_reduction_a_step_and_none_under_no_sync(rank, world):
    for wrap in DDPS:
        seed(0)
        module, calls = TwoTowers(), []
        twin, model = copy.deepcopy(module), wrap(module)
        model.register_comm_hook(
            calls, lambda calls, bucket: calls.append(1) or allreduce_hook(None, bucket)
        )
        rows, total = shares(rank, world, uneven=True)
        for expected_calls in (1, 2):
            a, b, c = data(3, total, 4)
            with model.no_sync():
                default_step(model, a[rows], b[rows])
            assert len(calls) == expected_calls - 1
            default_step(model, a[rows], c[rows])
            assert len(calls) == expected_calls
            (dense_clip(*twin(a, b)) + dense_clip(*twin(a, c))).backward()
        for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad, 1e-9)


def check_plain_ddp_steps_may_come_in_between(rank, world):
    def ours(model, a, b):
        model.turn = not getattr(model, "turn", False)
        return (default_step if model.turn else plain_step)(model, a, b)

    for wrap in FEW:
        train(rank, world, wrap, all_used, ours)


def check_cached_loss(rank, world):
    def ours(model, a, b):
        loss = cached_loss(model, split((a, b), 2), CLIPLoss())
        loss = 0.5 * loss + cached_loss(model, split((b, a), 3), CLIPLoss())
        loss.backward()
        return loss.detach()

    def plain(twin, a, b):
        return 0.5 * dense_clip(*twin(a, b)) + dense_clip(*twin(b, a))

    for wrap in FEW:
        train(rank, world, wrap, all_used, ours, plain)
    for wrap in WRAPPERS[:2]:
        train(rank, world, wrap, TwoTowers, ours, plain)
    for wrap in DDPS:
        train(rank, world, wrap, partial(all_used, nn.BatchNorm1d(6)), ours, plain)


def check_cached_loss_inside_the_wrappers_forward(rank, world):
    def wrap(module):
        scale = module.log_scale  # It stays outside.
        towers = {"left": module.left, "right": module.right}
        return DDP(
            Apply(
                lambda m, a, b: cached_loss(
                    (m.left, m.right),
                    (split(a, 2), split(b, 1)),
                    lambda a, b: vicreg(gather(a), gather(b), scale.sum()),
                ),
                **towers,
            )
        )

    def ours(model, a, b):
        (loss := model(a, b)).backward()
        return loss.detach()

    def plain(twin, a, b):
        return vicreg(*twin(a, b)[:2], twin.log_scale.sum())

    train(rank, world, wrap, partial(TwoTowers, nn.BatchNorm1d(6)), ours, plain)


def check_freezing_and_unfreezing_after_wrapping(rank, world):
    for frozen_later in (False, True):

        def make(frozen_later=frozen_later):
            model = all_used()
            model.left.requires_grad_(not frozen_later)
            return model

        def late(wrap, model, frozen_later=frozen_later):
            model.left.requires_grad_(frozen_later)
            wrapped = wrap(model)
            model.left.requires_grad_(not frozen_later)
            return wrapped

        for wrap in WRAPPERS[:3] if frozen_later else [DDP]:
            for ours in (default_step, deferred):
                train(rank, world, partial(late, wrap), make, ours)


def check_a_sharded_parameter_in_the_loss(rank, world):
    def ours(model, a, b, **placements):
        def loss(a, b, scale):
            weight = model.left[0].weight.full_tensor(**placements)
            return CLIPLoss()(a @ weight[:3, :3], b, scale)

        return step(model, split((a, b), 2), loss)

    def plain(twin, a, b):
        a, b, scale = twin(a, b)
        return dense_clip(a @ twin.left[0].weight[:3, :3], b, scale)

    train(rank, world, shard, ours=partial(ours, grad_placements=[Partial("avg")]), plain=plain)
    with pytest.raises(GradCacheError, match="plain full_tensor"):
        ours(shard(TwoTowers()), *data(2, 4, 4))


def check_memory_and_automatic_sizes(rank, world):
    train(rank, world, DDP, ours=lambda m, a, b: step(m, split((a, b), "auto"), CLIPLoss()))
    for wrap in (DDP, shard):
        train(
            rank,
            world,
            wrap,
            ours=lambda m, a, b: step(m, split((a, b), 1), CLIPLoss(), memory=2000 * rank),
        )


def check_validation_and_verify_on_one_rank(rank, world):
    module, (a, b) = TwoTowers(nn.BatchNorm1d(6).eval()), data(2, 6, 4)
    model = DDP(module)
    if rank == 0:
        with torch.no_grad():
            loss = step(model, split((a, b), 2), CLIPLoss(distributed=False))
            assert_close(loss, dense_clip(*module(a, b)))
        assert verify(model, split((a, b), 2), CLIPLoss()).ok
    dist.barrier()


def check_validation_under_fsdp(rank, world):
    module, (rows, total) = TwoTowers(), shares(rank, world, uneven=True)
    twin, (a, b) = copy.deepcopy(module), data(2, total, 4)
    with torch.no_grad():
        assert_close(default_step(shard(module), a[rows], b[rows]), dense_clip(*twin(a, b)))


def check_an_error_on_one_rank_is_raised_on_all_and_undone(rank, world):
    warnings.filterwarnings("ignore", "Exact BatchNorm")
    for wrap, middle in zip((*FEW, shard), ([], [nn.BatchNorm1d(6)]) * 2, strict=True):

        def ours(model, a, b):
            before = copy.deepcopy({k: whole(v) for k, v in inner(model).state_dict().items()})
            grads = [
                p.grad if p.grad is None else whole(p.grad).clone() for p in model.parameters()
            ]
            if grads[0] is not None:  # Before the second update, when there is something to undo.
                assert_fails_everywhere(rank, model)
            for name, value in inner(model).state_dict().items():
                assert torch.equal(whole(value), before[name])
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                assert_close(whole(parameter.grad), grad, 0)
            return default_step(model, a, b)

        train(rank, world, wrap, partial(TwoTowers, *middle), ours)


def check_ranks_with_different_batch_norm_calls_are_refused(rank, world):
    layer = Apply(lambda m, x: m.a(x) if rank else m.b(x), a=nn.BatchNorm1d(6), b=nn.BatchNorm1d(6))
    module = TwoTowers(layer)
    before = copy.deepcopy(module)
    with pytest.raises(GradCacheError, match="out of step"):
        default_step(DDP(module), *data(2, 4, 4))
    assert_same_state(module, before)


def check_16_bit_gradients_are_added_up_in_float32(rank, world):
    assert_long_bfloat16_sum(partial(DDP, gradient_as_bucket_view=True))
    assert_long_bfloat16_sum(partial(fully_shard, mesh=init_device_mesh("cpu", (world,))))


def check_the_audit_joins_stacked_views_and_refuses_mixing_under_each_wrapper(rank, world):
    def stacked(model, batch):
        return torch.cat(model(*batch)[:2])

    def ours(model, a, b):
        return step(model, split((a, b), 2), lambda z: CLIPLoss(0.1)(*z.chunk(2)), forward=stacked)

    for wrap in (DDP, shard):
        train(rank, world, wrap, all_used, ours, lambda t, a, b: dense_clip(*t(a, b)[:2], 10))
        mixing = all_used(Apply(lambda m, x: x - rank * x.mean(0)))
        with pytest.raises(GradCacheError, match="mixes the samples"):
            default_step(wrap(mixing), *data(2, 4 + 2 * rank, 4))


def check_a_forward_that_communicates_cannot_be_audited(rank, world):
    def communicating(m, x):
        dist.all_reduce(torch.ones(1))
        return x

    model = DDP(all_used(Apply(communicating)))
    with pytest.raises(GradCacheError, match="communicates with other ranks"):
        default_step(model, *data(2, 4, 4))
    step(model, split(tuple(data(2, 4, 4)), 2), CLIPLoss(), check=False)
