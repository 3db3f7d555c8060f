"""DDP's options and hooks, against plain DDP iterations on the same rows."""

import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import _BufferCommHookLocation as Location
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, split, step, verify
from gradcache._distributed.ddp import as_forward
from gradcache.losses import CLIPLoss
from tests.support.rank_training import (
    TwoTowers,
    all_used,
    assert_same_gradients,
    assert_same_state,
    default_step,
    deferred,
    pending,
    plain_step,
)
from tests.support.reference import Apply, assert_close, data, seed

STATIC = partial(DDP, static_graph=True)


def assert_like_plain(rank, make, kinds, plain=None, optimizer=None, between=lambda model: None):
    """One wrapper goes through these kinds of iteration, and its twin through plain ones."""
    pair = [(seed(0), make())[1] for _ in range(2)]
    optimizers = [(optimizer or torch.optim.SGD)(model.parameters(), lr=0.1) for model in pair]
    options = pair[0].static_graph, pair[0].find_unused_parameters
    seed(1 + rank)
    for kind, reference in zip(kinds, plain or [plain_step] * len(kinds), strict=True):
        a, b = data(2, 4, 4)
        kind(pair[0], a, b)
        reference(pair[1], a, b)
        assert (pair[0].static_graph, pair[0].find_unused_parameters) == options
        assert_same_gradients(*pair)
        assert_same_state(*pair)
        for model, each in zip(pair, optimizers, strict=True):
            each.step()
            each.zero_grad()
            between(model)
    return pair[0]


def check_a_static_graph_still_takes_what_only_a_static_graph_can(rank, world):
    def twice(m, x):
        return checkpoint(m.a, checkpoint(m.a, x, use_reentrant=True), use_reentrant=True)

    def make(**options):
        return STATIC(TwoTowers(Apply(twice, a=nn.Linear(6, 6))), **options)

    kinds = [default_step, plain_step, plain_step, default_step, plain_step, default_step]
    assert_like_plain(rank, make, kinds)
    assert_like_plain(rank, partial(make, gradient_as_bucket_view=True), kinds[1:])


def check_a_static_graph_keeps_what_it_has_learnt(rank, world):
    """Its first iteration cannot be under `no_sync`."""

    def accumulating(model, a, b):
        with model.no_sync():
            plain_step(model, b, a)
        plain_step(model, a, b)

    kinds = [plain_step, default_step, accumulating, deferred, accumulating]
    plain = [plain_step, plain_step, accumulating, plain_step, accumulating]
    assert_like_plain(rank, lambda: STATIC(TwoTowers()), kinds, plain)


def check_a_static_graph_comes_back_after_a_loss_that_was_dropped(rank, world):
    def dropping(model, a, b):
        pending(model, a, b)
        plain_step(model, a, b)
        model.zero_grad()
        default_step(model, a, b)

    assert_like_plain(rank, lambda: STATIC(TwoTowers()), [dropping, plain_step, dropping])


def check_a_static_graph_around_a_cached_loss(rank, world):
    """As under Lightning and the Trainer, which accumulate from their first iteration on."""

    def inside(model, a, b):
        return model(a, b)

    def beside(model, a, b):
        return as_forward(model, lambda: model.module(a, b))

    for call in (inside, beside):
        seed(0)
        twin = DDP(all_used())
        seed(0)
        model = STATIC(Apply(lambda m, a, b: pending(m.towers, a, b), towers=all_used()))
        seed(1 + rank)
        for a, b in data(2, 2, 4, 4):
            with model.no_sync():
                call(model, b, a).backward()
            call(model, a, b).backward()
            plain_step(twin, b, a)
            plain_step(twin, a, b)
            assert model.static_graph
            assert_same_gradients(model, twin)
        call(model, a, b)  # It is dropped.
        for loss in [call(model, a, b), call(model, b, a)]:
            loss.backward()
        plain_step(twin, a, b)
        plain_step(twin, b, a)
        assert model.static_graph
        assert_same_gradients(model, twin)


def check_sparse_gradients(rank, world):
    def make(wrap):
        rows = torch.tensor([rank, 2])
        layer = Apply(lambda m, x: x * m.a(rows).sum(0), a=nn.Embedding(4, 6, sparse=True))
        return wrap(all_used(layer))

    for wrap in (DDP, STATIC):
        assert_like_plain(rank, partial(make, wrap), [default_step, deferred, plain_step] * 2)
    model = make(DDP)
    model.module.log_scale.requires_grad_(False)
    with pytest.raises(GradCacheError, match="Wrap the model again"):
        default_step(model, *data(2, 4, 4))


def check_compressing_hooks(rank, world):
    def make(wrap, register):
        register(model := wrap(all_used()))
        return model

    def python(model):
        model.register_comm_hook(None, fp16_compress_hook)

    def built_in(model):
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)

    kinds = [default_step, deferred, plain_step, default_step, plain_step, deferred]
    for wrap in (DDP, STATIC):
        for register in (python, built_in):
            assert_like_plain(rank, partial(make, wrap, register), kinds)


def check_a_hook_that_remembers_its_buckets(rank, world):
    """PowerSGD's random start depends on the buckets' order, which the plain iterations settle."""

    def make(wrap):
        model = wrap(all_used())
        state = PowerSGDState(None, start_powerSGD_iter=3, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook)
        return model

    start = [plain_step] * 3
    assert_like_plain(rank, partial(make, DDP), [*start, default_step, deferred, plain_step])
    assert_like_plain(rank, partial(make, STATIC), [*start, default_step, plain_step, default_step])


def check_an_optimizer_that_is_spread_over_the_ranks(rank, world):
    def optimizer(parameters, lr):
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=lr, momentum=0.9)

    kinds = [default_step, deferred, default_step]
    assert_like_plain(rank, lambda: DDP(all_used()), kinds, optimizer=optimizer)


def check_optimizers_that_step_in_the_backward_pass(rank, world):
    def make(wrap):
        module = all_used()
        _apply_optimizer_in_backward(torch.optim.Adam, module.parameters(), {"lr": 0.01})
        return wrap(module)

    # DDP asks for streams on the accelerator that torch was built for, even where there is none.
    on_host = partial(torch.Stream, device="cpu")
    with (
        mock.patch("torch.Stream", on_host),
        mock.patch("torch.accelerator.current_stream"),
    ):
        for wrap in (DDP, STATIC):
            assert_like_plain(rank, partial(make, wrap), [default_step, deferred, plain_step])


def check_a_wrapper_that_was_ever_joined_is_refused(rank, world):
    model, (a, b) = DDP(all_used()), data(2, 4, 4)
    with warnings.catch_warnings(), model.join():  # It changes the filters.
        plain_step(model, a, b)
        with pytest.raises(GradCacheError, match=r"join\(\) .* equally many steps"):
            default_step(model, a, b)
    with pytest.raises(GradCacheError, match="wrap the model again"):
        deferred(model, a, b)


def shifted(wrap=DDP):
    layer = Apply(lambda m, x: x - m.centre, buffers={"centre": torch.zeros(6)})
    return wrap(all_used(layer))


def shift(rank, model):
    """Each rank moves its buffers in its own way between two iterations."""
    for buffer in model.buffers():
        buffer += 0.3 - rank


def check_buffers_are_broadcast_when_plain_ddp_would(rank, world):
    def accumulating(kind, model, a, b):
        with model.no_sync():
            kind(model, b, a)
        shift(rank, model)  # DDP does not broadcast this.
        kind(model, a, b)

    def beside(model, a, b):
        as_forward(model, lambda: pending(model.module, a, b)).backward()

    def silent():
        (model := shifted()).broadcast_buffers = False
        return model

    ours = [default_step, default_step, deferred, beside]
    kinds = [*ours, *(partial(accumulating, kind) for kind in ours[1:]), default_step]
    plain = [*[plain_step] * 4, *[partial(accumulating, plain_step)] * 3, plain_step]
    moving = partial(shift, rank)
    assert_like_plain(rank, shifted, kinds, plain, between=moving)
    assert_like_plain(rank, partial(shifted, STATIC), ours, between=moving)
    assert_like_plain(rank, silent, ours, between=moving)


def check_a_hook_on_the_buffers_runs_once(rank, world):
    def add_up(state, buffers):
        for buffer in buffers.values():
            dist.all_reduce(buffer)

    def make(location):
        (model := shifted())._register_buffer_comm_hook(None, add_up, location)
        return model

    for location in Location:
        kinds = [default_step, default_step, deferred, plain_step]
        assert_like_plain(rank, partial(make, location), kinds, between=partial(shift, rank))


def check_validation_broadcasts_buffers_only_if_all_ranks_take_part(rank, world):
    model, twin = [(seed(0), shifted())[1] for _ in range(2)]
    for each in (model, twin):
        shift(rank, each)
    a, b = data(2, 4, 4)
    if rank == 1:
        assert verify(model, split((a, b), 2), CLIPLoss()).ok
        with torch.no_grad():
            step(model, split((a, b), 2), CLIPLoss(distributed=False))
    with torch.no_grad():
        assert_close(default_step(model, a, b), CLIPLoss()(*twin(a, b)))
