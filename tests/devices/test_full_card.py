"""Steps on a card that is too small for the batch, or that fills up while they run."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, split, step
from tests.support.card import DEVICE, copy_to_host, generators, leave_room, room, unchanged
from tests.support.measure import MIB
from tests.support.reference import Apply, assert_same, coupled, data, mlp, seed

pytestmark = pytest.mark.cuda


class Ballast(torch.autograd.Function):
    """The identity. On the card, its graph holds 1 MiB for each position of each sample."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.new_empty(x.is_cuda * x.shape[:2].numel() * MIB // x.itemsize))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def make():
    """A model on the card, its twin on the host, and the sizes that the model is called with."""
    sizes = []

    def forward(self, x):
        sizes.append(len(x))
        return Ballast.apply(self.net(x)).mean(1)

    host = Apply(forward, net=mlp())
    model = copy.deepcopy(host).to(DEVICE)
    model(data(2, 1, 4).to(DEVICE)).sum().backward()  # cuBLAS allocates its workspaces once.
    model.zero_grad()
    sizes.clear()
    return model, host, sizes


def assert_exact(model, host, x):
    coupled(host(x)).backward()
    assert_same(copy_to_host(model), host)


def test_a_size_near_the_largest_is_found_and_remembered():
    (model, host, sizes), x = make(), data(48, 20, 4)
    with room(400 * MIB):
        step(model, split(x, "auto"), coupled)
        assert_exact(model, host, x)
        sizes.clear()
        step(model, split(x, "auto"), coupled)
        size = max(sizes)
        assert 2 < size < 48 and len(sizes) == 2 * -(-48 // size) - 1
        step(model, split(x, size + 1), coupled)  # There is some headroom.
        with pytest.raises(torch.OutOfMemoryError):
            step(model, split(x, size * 3 // 2), coupled)


def test_the_search_grows_from_small_sizes():
    (model, _, sizes), x = make(), data(512, 20, 4)
    with room(1200 * MIB):
        step(model, split(x, "auto"), lambda z: z.square().mean())
    assert sizes[0] == 2 and max(sizes) <= 5 * sizes[-2]


def test_a_device_that_would_swap_is_not_filled():
    """It reports its free memory, and raises no error beyond it."""
    (model, _, sizes), x, free = make(), data(128, 20, 4), 600 * MIB
    cached = (
        torch.cuda.empty_cache() or torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )
    with mock.patch.object(torch.cuda, "mem_get_info", lambda _: (free - cached, 2**40)):
        step(model, split(x, "auto"), coupled, check=False)  # The audit joins two, without a graph.
    assert 0.6 * free < max(sizes) * 20 * MIB <= 0.85 * free


@pytest.mark.parametrize(
    "message",
    [
        "FIND was unable to find an engine to execute this computation",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a ...",
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
        "Invalid buffer size: 18.00 GB",
    ],
)
def test_other_errors_that_mean_too_large(message):
    def forward(model, x):
        if len(x) > 5:
            raise RuntimeError(message)
        return model(x)

    (model, host, sizes), x = make(), data(24, 2, 4)
    step(model, split(x, "auto"), coupled, forward=forward)
    assert sizes[-1] == 4
    assert_exact(model, host, x)


def test_the_size_shrinks_when_memory_does_or_samples_grow():
    model, host, sizes = make()
    for free, length in ((400, 20), (130, 20), (130, 40)):
        x = data(24, length, 4)
        with room(free * MIB):
            step(model, split(x, "auto"), coupled)
        largest = max(sizes[-2:])
        assert_exact(model, host, x)
    assert largest <= 3


def test_an_automatic_size_beside_a_generator():
    (model, host, _), x = make(), data(24, 20, 4)
    for free in (400, 130):
        with room(free * MIB):
            streams = iter(split(x, 1)), split(-x, "auto")
            step((model, model), streams, lambda a, b: coupled(a * b))
        coupled(host(x) * host(-x)).backward()
        assert_same(copy_to_host(model), host)


def test_one_sample_that_does_not_fit():
    model, x = make()[0], data(8, 100, 4)
    with unchanged(model), room(50 * MIB), pytest.raises(GradCacheError, match="one sample"):
        step(model, split(x, "auto"), coupled)


@pytest.mark.parametrize(
    "loss_fn", [lambda z: z.repeat(10**6, 1).sum(), lambda z: z.sum().expand(10**8)[0]]
)
def test_a_loss_that_does_not_fit_is_tried_twice(loss_fn):
    model, x, tries = make()[0], data(64, 20, 4), []
    with (
        unchanged(model),
        room(400 * MIB),
        pytest.raises(GradCacheError, match="room for the loss"),
    ):
        step(model, split(x, "auto"), lambda z: tries.append(1) or loss_fn(z))
    assert len(tries) == 2


def test_a_loss_that_fits_only_without_a_graph_beside_it():
    (model, host, sizes), x = make(), data(8, 20, 4)

    def loss_fn(z):
        z.new_empty(300 * MIB // z.itemsize)
        return coupled(z)

    with room(400 * MIB):
        for _ in range(2):
            model.zero_grad()
            sizes.clear()
            step(model, split(x, "auto"), loss_fn)
    assert sizes == [8, 8]
    assert_exact(model, host, x)


def test_running_out_of_memory_in_any_call_is_undone():
    (model, _, sizes), batches = make(), split(data(8, 20, 4), 2)
    model.net.append(nn.Dropout())
    step(model, batches, coupled)  # Gradients that must survive.

    def forward(model, x):
        if len(sizes) == call:
            leave_room(0)
        return model(x)

    for call in range(7):  # noqa: B007
        sizes.clear()
        with unchanged(model), room(200 * MIB), pytest.raises(torch.OutOfMemoryError):
            step(model, batches, coupled, forward=forward, check=False)


def with_batch_norm():
    """Each BatchNorm input of `ROWS` samples takes 128 MiB."""
    layers = (layer for _ in range(3) for layer in (nn.BatchNorm1d(4), nn.Tanh()))
    return nn.Sequential(nn.ConvTranspose1d(4, 4, 2**10, 2**10), *layers, nn.AdaptiveAvgPool1d(1))


def test_a_card_with_some_room_spills_the_rest():
    host, x = with_batch_norm().double(), data(64, 4, 64)
    model = copy.deepcopy(host).to(DEVICE)
    step(model, split(x[:4], 2), coupled)
    assert_exact(model, host, x[:4])
    calls = []
    with room(250 * MIB):
        step(model, split(x, 4), lambda z: calls.append(1) or coupled(z))
    assert len(calls) == 1, "It ran out of memory and started over."
    assert_exact(model, host, x)


@pytest.mark.parametrize("entry", [step, cached_loss])
@pytest.mark.parametrize("moment", ["forward", "loss", "loss's backward", "second tower"])
def test_a_card_that_fills_up_during_the_step(moment, entry):
    """The result is that of `memory=0`: with the same masks, and a loader that is read once."""
    first = nn.Sequential(with_batch_norm(), nn.Dropout(0.3)).double().to(DEVICE)
    model, x = nn.ModuleList([first, mlp().to(DEVICE)]), data(32, 4, 64)
    twin, failures = copy.deepcopy(model), torch.cuda.memory_stats()["num_ooms"]

    def fill(now):
        """Takes all but 120 MiB of the card, for an instant."""
        if now == moment:
            torch.empty(680 * MIB, dtype=torch.uint8, device=DEVICE)

    def loss_fn(a, b):
        fill("loss")
        a.register_hook(lambda _: fill("loss's backward"))
        return coupled(torch.cat([a.flatten(1), b], 1))

    def run(model, **options):
        seed()
        loader = (piece + torch.randn_like(piece) for piece in x.split(2))
        forwards = None, lambda net, piece: fill("second tower") or net(piece)
        streams = loader, split(x[:, :, 0], 2)
        loss = entry(tuple(model), streams, loss_fn, forward=forwards, **options)
        if entry is cached_loss:
            loss.backward()
        return generators()

    step(model[1], split(x[:, :, 0], 2), coupled)  # cuBLAS allocates its workspaces once.
    model.zero_grad()
    with room(800 * MIB):
        if moment == "forward":  # Once the step has planned for the room that there was.
            pool = first[0][-1]
            pool.forward = partial(lambda f, x: leave_room(130 * MIB) or f(x), pool.forward)
        after = run(model, check=False)
        assert torch.cuda.memory_stats()["num_ooms"] > failures
        assert after == run(twin, check=False, memory=0)
    assert_same(copy_to_host(model), copy_to_host(twin))


def test_a_cached_loss_that_has_changed_is_not_computed_again():
    model, scale = with_batch_norm().double().to(DEVICE), [1.0]
    with room(800 * MIB):
        loss = cached_loss(model, split(data(32, 4, 64), 2), lambda z: scale[0] * coupled(z))
        scale[0] = 2.0
        leave_room(0)
        with unchanged(model), pytest.raises(GradCacheError, match="memory=0"):
            loss.backward()
