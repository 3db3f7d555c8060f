"""Ctrl-C at each Python call of a small step in turn: nothing is lost, and the retry is exact."""

import os
import random
import signal
import sys
import threading

import pytest
import torch
import torch._dynamo
from torch import nn

from gradcache import cached_loss, split, step, verify
from tests.support.auditing import unaudited
from tests.support.reference import assert_same, coupled, data, draws, mlp, seed
from tests.support.routes import taking

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A job in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Interrupt:
    """Sends SIGINT at the n-th Python call. `places` lists where each call came from."""

    def __init__(self, at=0):
        self.at, self.places = at, []

    def __call__(self, frame, event, argument):
        if event == "call":
            self.places.append(
                (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)
            )
            if len(self.places) == self.at:
                signal.raise_signal(signal.SIGINT)

    def run(self, function):
        before = sys.gettrace()
        sys.settrace(self)
        try:
            return function()
        finally:
            sys.settrace(before)


def process():
    """What a step must leave as it found it, besides the model."""
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        *(torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        *(torch._C._are_functorch_transforms_active(), torch._C._is_multithreading_enabled()),
        torch._C._functorch._is_vmap_fallback_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        *(torch._dynamo.eval_frame._stance.stance, threading.active_count()),
        signal.getsignal(signal.SIGINT),
    )


def make(has_norm):
    seed(0)
    model = mlp(nn.Dropout(0.2), *[nn.BatchNorm1d(6)] * has_norm)
    nn.init.zeros_(model[0].weight)  # The audit fills it for a while.
    model[0].bias.register_hook(torch.tanh)
    model[-1].bias.register_post_accumulate_grad_hook(lambda parameter: None)
    for parameter in list(model.parameters())[1:]:
        parameter.grad = torch.randn_like(parameter)
    batches = split(data(4, 4), 2)
    seed()
    return model, batches


def are_equal(left, right):
    return left.grad is not None and torch.equal(left.grad, right.grad)


def hooks(model):
    tables = ((p._backward_hooks, p._post_accumulate_grad_hooks) for p in model.parameters())
    return [[len(table or ()) for table in pair] for pair in tables]


def assert_every_interrupt_is_undone(run, has_norm, share, keeps_forward=False):
    """Every distinct call is tried at its first and last occurrence, or a `share` of those."""
    (done, batches), counter = make(has_norm), Interrupt()
    run(*make(has_norm))  # So that imports and caches do not change the count.
    seed()
    counter.run(lambda: run(done, batches))
    draws_after, untouched, draws_before = draws(), make(has_norm)[0], draws()
    first = {place: at for at, place in reversed(list(enumerate(counter.places, 1)))}
    last = {place: at for at, place in enumerate(counter.places, 1)}
    # After our last call, autograd delivers a cached loss's gradients as it does any others.
    end = max(at for place, at in last.items() if "/gradcache/" in place[0].co_filename)
    instants = sorted(at for at in {*first.values(), *last.values()} if at <= end)
    before, interrupted = process(), 0
    for at in random.Random(0).sample(instants, int(share * len(instants))):
        (model, batches), interrupt = make(has_norm), Interrupt(at)
        grads, errors = [p.grad for p in model.parameters()], []
        try:
            interrupt.run(lambda: run(model, batches))  # noqa: B023
        except KeyboardInterrupt as error:
            errors.append(error)  # As a notebook keeps the last one.
        where = f"call {at}: {interrupt.places[-1]}"
        assert process() == before and hooks(model) == hooks(untouched), where
        assert all(module.training for module in model.modules()), where
        # One that comes after the step has taken effect is raised as the call returns.
        if errors and not all(map(are_equal, model.parameters(), done.parameters())):
            interrupted += 1
            assert all(p.grad is g for p, g in zip(model.parameters(), grads, strict=True)), where
            if keeps_forward:  # As in plain training, a forward that has returned has happened.
                model.load_state_dict(untouched.state_dict())
            assert_same(model, untouched, 0)
            assert keeps_forward or draws() == draws_before, where
            seed()
            run(model, batches)
            errors.clear()
        assert_same(model, done, 0)
        assert draws() == draws_after and process() == before, where
    assert interrupted > 0.8 * share * len(instants) > 20


# Trying all takes minutes. INTERRUPTS=1 does so, and is worth a run after a change to a clean-up.
SHARE = float(os.environ.get("INTERRUPTS", 0))


@unaudited()
def test_in_two_passes():
    assert_every_interrupt_is_undone(lambda m, b: step(m, b, coupled), False, SHARE or 0.2)


def test_in_the_audit():
    assert_every_interrupt_is_undone(lambda m, b: step(m, b, coupled), False, SHARE or 0.015)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["files", "own traces", "recomputation"])
@unaudited()
def test_on_each_route_of_batch_norm(way):
    with taking(way) as options:
        assert_every_interrupt_is_undone(
            lambda m, b: step(m, b, coupled, **options), True, SHARE or 0.025
        )


@unaudited()
def test_in_a_cached_loss():
    def run(model, batches):
        cached_loss(model, batches, coupled).backward()

    assert_every_interrupt_is_undone(run, False, SHARE or 0.05, keeps_forward=True)


def test_a_late_interrupt_of_verify_does_not_go_back_to_one_of_its_steps():
    (model, batches), untouched, calls = make(True), make(True)[0], []

    def loss_fn(z):
        calls.append(None)
        if len(calls) == at:
            raise KeyboardInterrupt
        return coupled(z)

    at = 0
    verify(model, batches, loss_fn)
    at = 2 * len(calls)
    with pytest.raises(KeyboardInterrupt):
        verify(model, batches, loss_fn)
    assert_same(model, untouched, 0)


def test_a_second_interrupt_stops_a_forward_that_hangs():
    (model, batches), untouched, seen = make(False), make(False)[0], []

    def forward(model, batch):
        for count in range(3):
            seen.append(count)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        step(model, batches, coupled, forward=forward)
    assert seen == [0, 1] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(model, untouched, 0)


def test_a_handler_of_the_users_is_called_once_and_the_step_goes_on():
    (model, batches), done, calls = make(False), make(False)[0], []

    def loss_fn(z):
        signal.raise_signal(signal.SIGINT)
        return coupled(z)

    before = signal.signal(signal.SIGINT, lambda *_: calls.append(None))
    try:
        step(model, batches, loss_fn)
    finally:
        signal.signal(signal.SIGINT, before)
    seed()
    step(done, batches, coupled)
    assert len(calls) == 1
    assert_same(model, done, 0)
