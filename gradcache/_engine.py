"""Gradient caching (Gao et al., 2021): encode, differentiate the loss, replay.

By the chain rule, the gradient of a loss over the whole batch is the sum of each micro-batch's
backward pass, started from its rows of d(loss)/d(latents). Three invariants make that sum exact:

1. A replay sees what its first pass saw: the same inputs, buffers, random state and grad mode.
2. Afterwards, buffers and random generators stand where one pass left them.
3. After an error, they and all gradients stand where the call found them.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache import _batchnorm
from gradcache._batches import sizing
from gradcache._batchnorm import Replay
from gradcache._device import cudagraphs, widening
from gradcache._errors import blaming_the_loss
from gradcache._options import BatchNorm, Devices, Forwards, Memory, Models, Offload, Options
from gradcache._parallel.padding import pad
from gradcache._run import Run
from gradcache._tower import Tower


def step(
    model: Models,
    batches: Iterable[Any],
    loss_fn: Callable[..., Tensor],
    *,
    forward: Forwards = None,
    device: Devices = None,
    scaler: torch.amp.GradScaler | None = None,
    batch_norm: BatchNorm = "exact",
    memory: Memory = None,
    offload: Offload = "auto",
    progress: bool = False,
    check: bool = True,
) -> Tensor:
    """Add the whole batch's gradient to `.grad`, in the memory of one micro-batch.

    Gradients and buffers end as `loss_fn(model(<all micro-batches>)).backward()` would leave them,
    or an error is raised and nothing has changed. With gradients disabled, runs one pass.

    Args:
        model: A module, or a tuple of them (towers), each with a stream of its own in `batches`.
        batches: Micro-batches, read once. A mapping is passed as keywords, a plain tuple or list
            as positional arguments, anything else as one argument.
        loss_fn: Takes the joined outputs, by the same rule, and returns a scalar.
        forward: `forward(model, micro_batch)` replaces the default call.
        device: Where micro-batches are moved, one at a time. By default the model's.
        scaler: Scales the gradients for float16. Autocast is whatever surrounds the call.
        batch_norm: Use the statistics of the whole batch ("exact") or of each "micro"-batch.
        memory: Activation bytes that the step may hold (`2**30`, "6GiB", "auto"), spent on
            skipping replays. None holds one micro-batch.
        offload: Where what must wait off the device is kept: "auto" for host memory while there
            is room and then temporary files, or a directory for files.
        progress: Show a progress bar.
        check: Compare every replayed output with its first pass.

    Returns:
        The loss, detached and unscaled.

    >>> from gradcache import losses, split
    >>> encoder, views = torch.nn.Linear(8, 4), torch.randn(2, 128, 8)
    >>> loss = step((encoder, encoder), [split(view, 2) for view in views], losses.NTXentLoss())
    >>> encoder.weight.grad.shape
    torch.Size([4, 8])
    """
    options = Options(forward, device, scaler, batch_norm, memory, offload, progress, check)
    return sizing.run_sized(take_step, model, batches, loss_fn, options)


def take_step(run: Run) -> Tensor:
    with run.transaction():  # Invariant 3.
        replays = [encode(run, tower) for tower in run.towers]
        loss = run.evaluate_loss()
        value = loss.detach().clone()
        if run.training:
            backpropagate(run, run.scale(loss), replays)
    return value


def encode(run: Run, tower: Tower) -> Replay:
    """Cache each micro-batch's output, and return the way to replay them."""
    tower.begin(run.state.mark(first=tower is run.towers[0]))
    replay_by_layers = _batchnorm.encode(run, tower)  # The same phases, at each BatchNorm.
    if replay_by_layers is None:
        batches = run.arrivals(tower, skip=widening.encode(run, tower))
        for batch, inputs in run.track(tower.feed(batches), "encode", tower.source):
            run.first_pass(tower, batch, inputs)
    run.end_first_pass(tower)
    pad(run, tower, backward=False)
    return replay_by_layers or partial(replay, run, tower)


def backpropagate(
    run: Run, loss: Tensor, replays: list[Replay], weight: Tensor | None = None
) -> None:
    """Differentiate the loss with respect to the cache, then carry that through the model."""
    state, random = run.state, run.state.random.capture()
    with blaming_the_loss():
        state.backward([loss], [weight])
    state.begin_sums(x for x in state.gradients.leaves if not run.ranks.sums_itself(x))
    for tower in run.towers:
        for batch in reversed(tower.batches):
            if batch in run.budget:  # It still has its graph, and needs no replay.
                state.backward(*tower.latents.shares(batch.index, run.budget.pop(batch)))
                batch.is_done = True
    with state.rewound(random):  # Invariant 2.
        for tower, replay_tower in zip(run.towers, replays, strict=True):
            if tower.latents.has_gradient:
                replay_tower()
    state.finish_sums()
    run.check.conclude()


def replay(run: Run, tower: Tower) -> None:
    """Run each micro-batch again, and backpropagate its share of the cached gradient."""
    pending = [batch for batch in tower.batches if not batch.is_done]
    is_final = tower is run.towers[-1] and not (run.proxies or run.ranks.in_lockstep)
    tower.buffers.restore()  # Invariant 1: from here they evolve as they did the first time.
    for batch, inputs in run.track(tower.feed(pending), "replay", pending):
        run.state.random.rewind(batch.random)
        cudagraphs.begin_call()
        run.ranks.before_forward()
        is_last = batch is pending[-1]
        with run.state.gradients.left_alone(check=is_last):
            outputs, structure = tower.call(batch, inputs)
        if not tower.is_repeatable:
            run.check.compare(tower.latents, batch.index, outputs, structure)
        if is_final and is_last:
            run.check.conclude()  # Before a graph from outside is freed, which a retry needs.
        run.ranks.before_backward()
        shares = tower.latents.shares(batch.index, outputs, fill=run.ranks.in_lockstep)
        run.state.backward(*shares, last=is_final and is_last)
        del outputs, shares  # With whatever part of the graph the backward pass did not free.
    pad(run, tower, backward=True)
