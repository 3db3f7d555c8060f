"""For tests of the audit: ways to take a step, and what an exact or a refused one leaves."""

import copy
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from gradcache import GradCacheError, cached_loss, split, step
from gradcache._audit import Audit
from tests.support.reference import assert_close, assert_same


@contextmanager
def unaudited():
    """Steps make only the calls of their two passes, as between audits, and check their replays."""
    begin = Audit.before_first_pass

    def disabled(self, tower):
        self._is_enabled = False
        tower.random.claim_all()
        begin(self, tower)

    with mock.patch.object(Audit, "before_first_pass", disabled):
        yield


@contextmanager
def beside_a_thread():
    """While another thread is alive, a step sets only the generators that the model draws from."""
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def deferred(*arguments, **options):
    """`step`, by way of `cached_loss`."""
    (loss := cached_loss(*arguments, **options)).backward()
    return loss.detach()


def in_a_list(x, size=3):
    return split(x, size)


def from_a_generator(x, size=3):
    return (piece.clone() for piece in x.split(size))


# Each way to take a step with each way to deliver its micro-batches.
every_way = pytest.mark.parametrize(
    ("run", "cut"),
    [(run, cut) for run in (step, deferred) for cut in (in_a_list, from_a_generator)],
)
two_ways = pytest.mark.parametrize(
    ("run", "cut"), [(step, in_a_list), (deferred, from_a_generator)]
)


def assert_same_state(model, twin):
    assert_same(model, twin)
    for (name, ours), theirs in zip(model.named_buffers(), twin.buffers(), strict=True):
        assert_close(ours.grad, theirs.grad, name=f"{name}.grad")


def assert_trains_alike(model, cached, plain, batches):
    """`cached(model, batch)` and `plain(twin, batch).backward()` agree at each training step."""
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, 0.5) for each in (model, twin)]
    for batch in batches:
        loss = cached(model, batch)
        (expected := plain(twin, batch)).backward()
        assert_close(loss, expected.detach(), name="loss")
        assert_same_state(model, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@contextmanager
def refused(model, match=None):
    """The block raises the library's error, and leaves the model as it was."""
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with pytest.raises(GradCacheError, match=match):
        yield
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
