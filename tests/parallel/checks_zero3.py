"""ZeRO-3 in one's own loop. `checks_deepspeed` has it beside the other stages."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, GradCacheWarning, cached_loss, split, step, verify
from gradcache.losses import CLIPLoss
from tests.support.engines import (
    ROUNDING,
    allowing,
    assert_same_state,
    deferred,
    load_deepspeed,
    plain,
    train,
    whole_state,
    wrap,
    zero,
)
from tests.support.rank_training import (
    TwoTowers,
    all_used,
    assert_fails_everywhere,
    default_step,
    dense_clip,
)
from tests.support.reference import Apply, assert_close, data, seed

BOTH = default_step, deferred


def check_clipping_prefetching_and_offload(rank, world):
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    for ours, options in zip(
        BOTH * 2,
        (
            {"stage": 3},
            zero(3, stage3_max_reuse_distance=100, reduce_scatter=False),
            zero(3, **offload),
            zero(3, **offload, overlap_comm=True),
        ),
        strict=True,
    ):
        config = {"gradient_clipping": 0.05, "zero_force_ds_cpu_optimizer": False}
        with warnings.catch_warnings():
            warnings.simplefilter("error", GradCacheWarning)  # The audit must not give up.
            train(rank, world, 3, ours, accumulate=2, zero_optimization=options, **config)


def check_checkpointing_frozen_layers_and_borrowed_weights(rank, world):
    def block(reentrant):
        layers = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Tanh(), nn.Linear(6, 6))
        return Apply(lambda m, x: checkpoint(m.a, x, use_reentrant=reentrant), a=layers)

    # The forward reads a weight without calling its layer, as nn.MultiheadAttention does.
    borrowing = Apply(lambda m, x: x @ m.a.weight, a=nn.Linear(6, 6, bias=False))
    for ours, layer in zip(
        BOTH * 2, (block(True), block(True), block(False), borrowing), strict=True
    ):
        train(rank, world, 3, ours, partial(TwoTowers, layer))


def check_plain_steps_evaluation_and_errors_may_come_in_between(rank, world):
    def in_turns(engine, a, b):
        if engine.micro_steps in (1, 2):  # Between accumulated steps, and after an update.
            assert_fails_everywhere(rank, engine, torch.float32)
        with torch.no_grad():
            validated = default_step(engine, a, b)
        loss = (default_step, plain, deferred)[engine.micro_steps % 3](engine, a, b)
        assert_close(validated, loss, ROUNDING)
        return loss

    train(rank, world, 3, in_turns, all_used, accumulate=2)


def check_an_error_late_in_the_replay_leaves_the_accumulated_gradient(rank, world):
    def after_a_failure(engine, a, b):
        is_late = []

        def forward(model, batch):
            left, right, scale = model(*batch)
            return left + (rank == 1 and bool(is_late) and len(batch[0]) == 1), right, scale

        def loss_fn(*outputs):
            is_late.append(True)
            return CLIPLoss()(*outputs)

        batches = split(tuple(torch.ones(2, 5, 4).cumsum(1)), 2)
        with pytest.raises(GradCacheError, match="did not repeat"):
            engine.backward(cached_loss(engine, batches, loss_fn, forward=forward))
        return deferred(engine, a, b)

    train(rank, world, 3, after_a_failure, accumulate=2)


def check_training_goes_on_after_an_error_inside_a_forward_or_a_backward(rank, world):
    def after_failures(engine, a, b):
        layer, calls = engine.module.left[-1], []

        def fail(*_):
            calls.append(None)
            if len(calls) % 2 == 0:
                raise ZeroDivisionError

        for register in (layer.register_forward_pre_hook, layer.register_full_backward_pre_hook):
            with register(fail), pytest.raises(ZeroDivisionError):
                step(engine, split(tuple(torch.ones(2, 6, 4)), 2), CLIPLoss(), check=False)
        return default_step(engine, a, b)

    train(rank, world, 3, after_failures, accumulate=2)


def check_the_loss_reads_a_temperature_and_towers_are_called_apart(rank, world):
    def ours(engine, a, b):
        def loss_fn(a, b):
            return CLIPLoss()(a, b, engine.module.log_scale.exp())

        forward = (lambda m, x: m.module.left(x)), (lambda m, x: m.module.right(x))
        arguments = (engine, engine), (split(a, 2), split(b, 3)), loss_fn
        if engine.global_steps % 2:
            return step(*arguments, forward=forward)
        engine.backward(loss := cached_loss(*arguments, forward=forward))
        return loss.detach()

    train(rank, world, 3, ours)


def check_a_cached_loss_adds_to_a_plain_one_or_to_another(rank, world):
    def ours(engine, a, b):
        terms = {
            "plain": lambda: CLIPLoss()(*engine(a, b)),
            "cached": lambda: cached_loss(engine, split((a, b), 2), CLIPLoss()),
        }
        order = ("plain cached", "cached plain", "cached cached")[engine.global_steps]
        engine.backward(loss := sum(terms[name]() for name in order.split()) / 2)
        return loss.detach()

    train(rank, world, 3, ours, all_used)


def check_a_temperature_outside_the_engine_is_averaged(rank, world):
    seed(0)
    module, loss_fn, (a, b) = all_used(), CLIPLoss(learnable=True), data(2, world, 6, 4)
    twin, batches = copy.deepcopy(module), split((a[rank].float(), b[rank].float()), 1)
    step(wrap(module, 3), batches, lambda a, b, _: loss_fn(a, b))
    log_scale = loss_fn.log_scale.detach().double().requires_grad_()
    dense_clip(*twin(a.flatten(0, 1), b.flatten(0, 1))[:2], log_scale.exp()).backward()
    assert_close(loss_fn.log_scale.grad.double(), log_scale.grad, ROUNDING)


def check_dropout_draws_as_the_micro_batches_do_in_order(rank, world):
    module = all_used(nn.Dropout(0.3)).float()
    twin, engine = copy.deepcopy(module), wrap(module, 3)
    batches = split(tuple(torch.randn(2, 4 + 2 * rank, 4)), 2)
    seed(rank)
    step(engine, batches, CLIPLoss())
    engine.step()
    after = torch.get_rng_state()
    seed(rank)
    left, right, scales = zip(*(twin(*batch) for batch in batches), strict=True)
    assert torch.equal(torch.get_rng_state(), after)
    CLIPLoss()(torch.cat(left), torch.cat(right), scales[0]).div(world).backward()
    for parameter in twin.parameters():
        torch.distributed.all_reduce(parameter.grad)
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_state(module, twin)


def check_no_rank_holds_the_whole_model_or_its_gradient(rank, world):
    module = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8)))
    engine, held = wrap(module, 3), []

    def count(*_):
        weights = list(module.parameters())
        held.append(sum(bool(x.numel()) + (x.grad is not None) for x in weights))

    for layer in module:
        layer.register_forward_hook(count)
        layer.register_full_backward_pre_hook(count)
    step(engine, split(torch.randn(6, 16), 2), torch.sum)
    assert 0 < max(held) <= 4, held


def check_sixteen_bits_do_not_drift_and_keep_their_loss_scale(rank, world):
    """A sum of ones in bfloat16 would stall at 256."""
    for dtype, rows, config in (
        (torch.bfloat16, 288, {"bf16": {"enabled": True}}),
        (torch.float16, 8, {"fp16": {"enabled": True, "loss_scale": 128}}),
    ):
        module = nn.Sequential(nn.Linear(2, 2, bias=False))
        nn.init.zeros_(module[0].weight)
        with allowing(dtype):
            engine = wrap(module, 3, **config)
            step(engine, split(torch.ones(rows, 2, dtype=dtype), 1), torch.sum)
            engine.step()
        assert whole_state(module)["0.weight"].eq(torch.tensor(-0.1 * rows).to(dtype)).all()


def check_an_engine_without_an_optimizer_evaluates(rank, world):
    seed(0)
    module, (a, b) = all_used(), data(2, world, 5, 4)
    expected = dense_clip(*module(a.flatten(0, 1), b.flatten(0, 1))).detach()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero(3)}
    engine = load_deepspeed().initialize(model=module.float(), config=config)[0]
    with torch.no_grad():
        loss = default_step(engine, a[rank].float(), b[rank].float())
    assert_close(loss.double(), expected, ROUNDING)


def check_the_loss_may_call_a_frozen_layer_but_not_read_its_weight(rank, world):
    seed(0)
    module, (a, b) = all_used(), data(2, world, 4, 4)
    module.head = nn.Linear(3, 3).double().requires_grad_(False)
    left, right, scale = module(a.flatten(0, 1), b.flatten(0, 1))
    expected = dense_clip(module.head(left), right, scale).detach()
    engine, batches = wrap(module, 3), split((a[rank].float(), b[rank].float()), 2)
    for term in (
        lambda z: module.head.weight.square().sum(),
        lambda z: (z @ module.head.weight).sum(),
        lambda z: module.left[0].weight.detach().norm(),
    ):
        for is_training in (True, False):
            with torch.set_grad_enabled(is_training), pytest.raises(GradCacheError, match="empty"):
                step(engine, batches, lambda a, b, _, term=term: CLIPLoss()(a, b) + term(a))
    loss = step(engine, batches, lambda a, b, scale: CLIPLoss()(module.head(a), b, scale))
    assert_close(loss.double(), expected, ROUNDING)


def check_refusals(rank, world):
    seed(0)
    module, batches = TwoTowers(), split(tuple(torch.randn(2, 4, 4)), 2)
    twin, engine = copy.deepcopy(module), wrap(module, 3)

    def penalised(*outputs):
        return CLIPLoss()(*outputs) + module.left[0].weight.square().sum()

    def mixing(model, batch):
        return model(*(x - x.mean(0) for x in batch))

    normalised = wrap(TwoTowers(nn.BatchNorm1d(6)), 3)
    quantised = wrap(TwoTowers(), 3, zero_optimization=zero(3, zero_quantized_gradients=True))
    for message, call in (
        ("sees an empty tensor", partial(step, engine, batches, penalised)),
        ("sample", partial(step, engine, batches, CLIPLoss(), forward=mixing)),
        ("unsharded copy", partial(verify, engine, batches, CLIPLoss())),
        (r"engine\.backward", lambda: cached_loss(engine, batches, CLIPLoss()).backward()),
        ("exact BatchNorm", partial(step, normalised, batches, CLIPLoss())),
        (r"ZeRO\+\+", partial(step, quantised, batches, CLIPLoss())),
    ):
        with pytest.raises(GradCacheError, match=message):
            call()
    with module.log_scale.register_hook(print), pytest.raises(GradCacheError, match="a hook"):
        step(engine, batches, CLIPLoss())
    assert_same_state(module, twin)

    stale = cached_loss(engine, batches, CLIPLoss())
    step(engine, batches, CLIPLoss())
    engine.step()
    with pytest.raises(GradCacheError, match="was changed between"):
        engine.backward(stale)
