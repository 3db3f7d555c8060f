import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, cached_loss, split, step
from gradcache._distributed.ranks import Ranks
from gradcache._distributed.wrapper import Wrapper
from tests.support.auditing import beside_a_thread, unaudited
from tests.support.faults import Fault
from tests.support.measure import peak_bytes
from tests.support.models import update_in_place
from tests.support.reference import (
    Apply,
    assert_close,
    assert_same,
    coupled,
    data,
    draws,
    mlp,
    seed,
)


@pytest.fixture(params=[False, True], ids=["plain", "as under DDP"])
def either_way(request, monkeypatch):
    class Watching(Wrapper):
        watches_accumulators = request.param

    monkeypatch.setattr("gradcache._assembly.find_ranks", lambda *_: Ranks([Watching()], None, []))


@pytest.mark.usefixtures("either_way")
@pytest.mark.filterwarnings("ignore:Exact BatchNorm")
@pytest.mark.parametrize(
    "layers",
    [
        [],
        [nn.BatchNorm1d(6)],
        [nn.BatchNorm1d(6), Apply(lambda m, x: x if x.sum() < 1e9 else -x), nn.BatchNorm1d(6)],
    ],
)
@pytest.mark.parametrize("options", [{}, {"memory": 1000}])
def test_it_can_be_scaled_added_and_called_twice(layers, options):
    both = nn.ModuleList(
        [
            mlp(*copy.deepcopy(layers)),
            Apply(lambda m, z: coupled(z * m.scale), scale=nn.Parameter(data(3))),
        ]
    )
    twins, a, b = copy.deepcopy(both), data(7, 4).requires_grad_(), data(6, 4)
    a_twin = a.detach().requires_grad_()

    def total(model, loss, a, run):
        hidden = a.sin()
        return (
            3 * run(model, hidden, loss)
            - run(model, b, loss).exp() * hidden.sum()
            + model[0].weight.sum()
        )

    for _ in range(2):
        ours = total(
            *both, a, lambda model, x, loss: cached_loss(model, split(x, 2), loss, **options)
        )
        theirs = total(*twins, a_twin, lambda model, x, loss: loss(model(x)))
        torch.autograd.backward([ours, theirs])
        assert_close(ours.detach(), theirs.detach(), 1e-9)
    assert_same(both, twins, 1e-9)
    assert_close(a.grad, a_twin.grad, 1e-9)


@pytest.mark.usefixtures("either_way")
def test_what_happens_before_the_backward_pass_is_left_alone():
    model, x = mlp(nn.Dropout(0.5), Apply(update_in_place, {"mean": data(6)})), data(8, 4)
    twin, after = copy.deepcopy(model), []
    for net, run in (
        (model, lambda: cached_loss(model, split(x, 2), coupled, state="micro")),
        (twin, lambda: coupled(torch.cat([twin(piece) for piece in x.split(2)]))),
    ):
        seed()
        loss = run()
        assert net[0].weight.grad is None
        net(data(3, 4))
        net.eval()
        loss.backward()
        after.append((draws(), net[1].training))
    assert after[0] == after[1]
    assert_same(model, twin)


def test_reentrant_checkpoints():
    model = mlp(Apply(lambda m, x: checkpoint(m.a, x, use_reentrant=True), a=nn.Linear(6, 6)))
    twin, x = copy.deepcopy(model), data(7, 4)
    cached_loss(model, split(x, 2), coupled).backward()
    coupled(twin(x)).backward()
    assert_same(model, twin)


def test_autograd_grad_and_hooks():
    model = mlp()
    twin, x, seen = copy.deepcopy(model), data(7, 4), []
    model[0].weight.register_hook(seen.append)
    grads = torch.autograd.grad(cached_loss(model, split(x, 2), coupled), list(model.parameters()))
    coupled(twin(x)).backward()
    for grad, parameter in zip(grads, twin.parameters(), strict=True):
        assert_close(grad, parameter.grad)
    assert len(seen) == 1 and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@unaudited()  # The audit computes in float32.
def test_autocast_is_restored_and_a_scaler_reaches_everything(dtype):
    seen = set()
    model = mlp(Apply(lambda m, x: seen.add(x.dtype) or x)).float()
    twin, x, scaler = copy.deepcopy(model), torch.randn(8, 4), torch.amp.GradScaler("cpu", 64)
    with torch.autocast("cpu", dtype):
        loss = cached_loss(model, split(x, 2), coupled)
        step(twin, split(x, 2), coupled, scaler=scaler)
    scaler.scale(loss).backward()
    assert seen == {dtype}
    assert_same(model, twin, 0)


def test_overflow_passes_in_float16_only():
    x = torch.full((4, 4), torch.inf)
    with torch.autocast("cpu", torch.float16):
        assert not cached_loss(nn.Linear(4, 3), split(x, 2), coupled).isfinite()
    with pytest.raises(GradCacheError, match="NaN or infinite"):
        cached_loss(nn.Linear(4, 3), split(x, 2), coupled)


def test_misuse_is_explained():
    model, batches = mlp(), split(data(6, 4), 2)
    loss = cached_loss(model, batches, coupled)
    with pytest.raises(GradCacheError, match="create_graph"):
        torch.autograd.grad(loss, model[0].weight, create_graph=True)
    loss.backward(retain_graph=True)
    with pytest.raises(GradCacheError, match="backpropagated before"):
        loss.backward()
    loss = cached_loss(model, batches, coupled)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(GradCacheError, match="was changed between"):
        loss.backward()


@unaudited()
def test_a_fault_in_the_replay_is_undone():
    model, x = mlp(Apply(update_in_place, {"mean": data(6)})), data(8, 4)
    coupled(model(x)).backward()
    fault = Fault(9, KeyboardInterrupt())
    loss = cached_loss(model, split(x, 2), coupled, forward=lambda m, x: fault.watch(m(x)))
    before = [tensor.clone() for tensor in (model[0].weight.grad, model[1].mean)]
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert all(map(torch.equal, before, (model[0].weight.grad, model[1].mean)))


@pytest.mark.parametrize("layers", [[], [nn.BatchNorm1d(6)]])
@pytest.mark.parametrize("used", [False, True])
def test_a_dropped_or_used_loss_frees_what_it_held(layers, used):
    batches = [data(2, 4) for _ in range(3)]
    held = weakref.ref(batches[0])
    gc.disable()
    try:
        loss = cached_loss(mlp(*layers), batches, coupled)
        del batches
        assert held() is not None
        if used:
            loss.backward()
        else:
            del loss
        assert held() is None
    finally:
        gc.enable()


def test_it_takes_the_memory_of_step():
    def peak(run):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
        return peak_bytes(lambda: run(model, split(torch.randn(16, 256), 2), coupled))

    assert peak(lambda *arguments: cached_loss(*arguments).backward()) <= 1.01 * peak(step)


def test_without_gradients_and_with_an_automatic_size():
    model, x = mlp(), data(6, 4)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        assert_close(cached_loss(model, split(x, 2), coupled), coupled(twin(x)))
    cached_loss(model, split(x, "auto"), coupled).backward()
    coupled(twin(x)).backward()
    assert_same(model, twin)


def test_what_was_frozen_at_the_call_gets_no_gradient():
    model, x = mlp(), data(6, 4)
    twin = copy.deepcopy(model)
    for net, run in (
        (model, lambda: cached_loss(model, split(x, 2), coupled, state="micro")),
        (twin, lambda: coupled(twin(x))),
    ):
        net[2].requires_grad_(False)
        loss = run()
        net[2].requires_grad_(True)
        loss.backward()
    assert model[2].weight.requires_grad
    assert_same(model, twin)


@pytest.mark.parametrize("surroundings", [nullcontext, beside_a_thread])
def test_an_input_overwritten_before_the_backward_pass_is_caught(surroundings):
    model, x = mlp(*(nn.Linear(6, 6) for _ in range(12))), data(12, 4)
    with surroundings():
        loss = cached_loss(model, split(x, 2), coupled)
        x.normal_()
        with pytest.raises(GradCacheError, match="did not repeat"):
            loss.backward()


def test_a_trainable_input_changed_before_the_backward_pass_is_caught_without_the_check():
    batches = [data(2, 4).requires_grad_() for _ in range(3)]
    loss = cached_loss(mlp(), batches, coupled, check=False)
    with torch.no_grad():
        batches[0].add_(1)
    with pytest.raises(GradCacheError, match="was changed between"):
        loss.backward()


@pytest.mark.parametrize("has_another_term", [False, True])
def test_hooks_on_a_weight_run_only_if_it_gets_a_gradient(has_another_term):
    model, seen = nn.ModuleDict({"used": mlp(), "unused": nn.Linear(2, 2)}), []
    weight = model.unused.weight
    weight.register_hook(lambda grad: seen.append(grad.sum().item()))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("added"))
    loss = cached_loss(model, split(data(6, 4), 2), coupled, forward=lambda m, x: m.used(x))
    (loss + weight.sum() if has_another_term else loss).backward()
    assert seen == [4, "added"] * has_another_term
    weight.sum().backward()
    assert seen == [4, "added"] * (1 + has_another_term)
