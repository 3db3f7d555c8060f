"""One wrapper that goes through different kinds of iteration, and what lies outside it."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from gradcache import GradCacheError, gather, split, step, verify
from gradcache.losses import CLIPLoss
from tests.support.rank_training import (
    all_used,
    assert_fails_everywhere,
    assert_same_gradients,
    backpropagated,
    default_step,
    deferred,
    dense_clip,
    pending,
    plain_step,
    shard,
    shares,
    train,
    whole,
)
from tests.support.reference import assert_close, data, seed


def apart(model, a, b):
    """DDP reduces once after a forward, so it is not waiting for the second backward pass."""
    for loss in [pending(model, a, b), pending(model, a, b)]:
        (loss / 2).backward()


def around_a_step(model, a, b):
    loss = pending(model, a, b)
    step(model, split((a, b), 2), lambda *z: CLIPLoss()(*z) / 2)
    (loss / 2).backward()


def accumulated(model, a, b):
    with model.no_sync():
        (pending(model, a, b) / 2).backward()
    (pending(model, a, b) / 2).backward()


def after_verify(model, a, b):
    if torch.distributed.get_rank() == 0:
        assert verify(model, split((a, b), 2), CLIPLoss()).ok
    plain_step(model, a, b)


def after_faults(model, a, b):
    assert_fails_everywhere(torch.distributed.get_rank(), model, a.dtype)
    plain_step(model, a, b)


KINDS = [plain_step, default_step, deferred, partial(deferred, size="auto")]
KINDS += [apart, around_a_step, accumulated, after_verify, after_faults]


def assert_sequence(rank, world, kinds, dtype=torch.float64, tolerance=1e-9, **options):
    seed(0)
    twin, (rows, total) = all_used(), shares(rank, world, uneven=True)
    model = DDP(copy.deepcopy(twin).to(dtype), **options)
    for index, kind in enumerate(kinds):
        for module in (model, twin):
            module.zero_grad(set_to_none=index % 2 == 0)
        a, b = data(2, total, 4)
        kind(model, a[rows].to(dtype), b[rows].to(dtype))
        assert model.static_graph == options.get("static_graph", False), kind
        assert not model.find_unused_parameters
        dense_clip(*twin(a, b)).backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(ours.grad.double(), theirs.grad, tolerance, f"{kinds}, {index}")


def check_every_kind_of_iteration_may_start_or_follow_plain_ones(rank, world):
    """A static graph learns from its first iteration, so each kind must come first once."""
    for kind in KINDS[1:]:
        assert_sequence(rank, world, [kind, plain_step, plain_step, kind], static_graph=True)
    for static in (False, True):
        assert_sequence(rank, world, [plain_step, *KINDS, plain_step], static_graph=static)


def check_verify_in_float64_leaves_a_float32_wrapper_working(rank, world):
    for static in (False, True):
        kinds = [after_verify, default_step, deferred]
        assert_sequence(rank, world, kinds, torch.float32, 1e-4, static_graph=static)


def check_a_module_that_made_the_inputs_is_averaged(rank, world):
    def ours(model, a, b, take_step):
        wrapper, front = model
        return take_step(wrapper, torch.cat([front(a), front(b)], 1), b)

    def make():
        return nn.ModuleList([all_used(), nn.Linear(4, 2).double()])

    def plain(twin, a, b):
        return ours(twin, a, b, lambda model, *x: dense_clip(*model(*x)))

    for take_step in (default_step, deferred):
        each = partial(ours, take_step=take_step)
        train(rank, world, lambda m: (DDP(m[0]), m[1]), make, each, plain)


def check_a_term_that_only_some_ranks_add(rank, world):
    seed(0)
    twin, (a, b) = all_used(), data(2, world, 4, 4)
    model = DDP(copy.deepcopy(twin))
    step(model, split((a[rank], b[rank]), 2), lambda x, y, _: x.sum() + (y.sum() if rank else 0))
    ((twin.left(a).sum() + twin.right(b[1:]).sum()) / world).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def check_hooks_on_sharded_parameters_run_once(rank, world):
    for take_step in (default_step, deferred):
        seed(0)
        twin, calls, (rows, total) = all_used(), [], shares(rank, world, uneven=True)
        model = shard(copy.deepcopy(twin))
        model.left[0].weight.register_post_accumulate_grad_hook(calls.append)
        for a, b in data(2, 2, total, 4):
            take_step(model, a[rows], b[rows])
            dense_clip(*twin(a, b)).backward()
        assert len(calls) == 2
        assert_close(whole(model.left[0].weight.grad), twin.left[0].weight.grad)


def check_an_activation_that_is_made_a_leaf_is_not_taken_for_a_weight(rank, world):
    """Hugging Face makes such leaves for LoRA with activation checkpoints."""
    seed(0)
    module, (a, b) = all_used(), data(2, world, 4, 4)
    twin, model = copy.deepcopy(module), DDP(module)
    gains = [torch.linspace(1, 2, 4).double().requires_grad_() for _ in "ab"]
    far = gains[0]
    for _ in range(4):
        far = SimpleNamespace(part=far)

    def forward(model, batch):
        return model(batch[0].clone().requires_grad_() * far.part.part.part.part, batch[1])

    dense_clip(*twin(a.flatten(0, 1) * gains[1], b.flatten(0, 1))).backward()
    for size, memory in ((4, None), (2, None), (1, "1GiB")):
        for take_step in (step, backpropagated):
            module.zero_grad()
            gains[0].grad, batches = None, split((a[rank], b[rank]), size)
            take_step(model, batches, CLIPLoss(), forward=forward, memory=memory)
            assert_same_gradients(module, twin)
            assert_close(gains[0].grad, gains[1].grad)


def check_sync_batch_norm_waits_for_no_other_rank(rank, world):
    """On a CPU it would raise where on a GPU it would wait."""
    model, batches = all_used(nn.SyncBatchNorm(6)), split(tuple(data(2, 4 + 2 * rank, 4)), 2)
    with mock.patch.object(nn.SyncBatchNorm, "forward", side_effect=AssertionError):
        assert verify(model, batches, CLIPLoss()).ok
        step(model, batches, CLIPLoss(), batch_norm="micro")


def check_refusals(rank, world):
    model, norm = DDP(all_used()), nn.BatchNorm1d(3).double()
    batches = split(tuple(data(2, 4, 4)), 2)
    with pytest.raises(GradCacheError, match="this rank's rows alone"):
        step(model, batches, lambda a, b, _: CLIPLoss()(*norm(torch.cat([a, b])).chunk(2)))
    step(model, batches, lambda a, b, _: (norm(gather(a)) * gather(b)).sum())

    seed(0)
    far = [nn.Linear(3, 3).double() for _ in range(world)]
    for _ in range(4):
        far = SimpleNamespace(part=far)
    with pytest.raises(GradCacheError, match="different orders"):
        step(model, batches, lambda a, b, _: far.part.part.part.part[rank](a).sum())

    raw = all_used()
    raw.forward = lambda a, b: (raw.left(a), raw.right(b), raw.log_scale)
    with pytest.raises(GradCacheError, match=r"freed. Return its `\.clone"):
        step(shard(raw, reshard_after_forward=True), batches, CLIPLoss())
    text = {"attention_mask": torch.tensor([[1, 1], [1, 0], [1, 0], [1, 0]])}
    packed = split((*data(2, 4, 4), text), tokens=2)  # These are audited before any first call.
    with pytest.raises(GradCacheError, match=r"freed. Return its `\.clone"):
        step(raw, packed, CLIPLoss(), forward=lambda model, b: model(*b[:2]))

    sharded = shard(all_used())
    loss = pending(sharded, *data(2, 4, 4))
    sharded.left[0].weight.data.mul_(1 + 1e-12)
    with pytest.raises(GradCacheError, match="was changed between"):
        loss.backward()


def check_sync_batch_norm_is_changed_on_the_instance_only(rank, world):
    class Subclass(nn.SyncBatchNorm):
        def forward(self, x):
            seen.add(nn.SyncBatchNorm.forward)
            return super().forward(x)

    seen, original, model = set(), nn.SyncBatchNorm.forward, all_used(Subclass(6))
    default_step(model, *data(2, 4, 4))
    assert seen == {original} and type(model.left[1]) is Subclass
