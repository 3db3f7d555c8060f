"""`step`, the library's main entry point."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradcache._arguments import Arguments
from gradcache._assembly import Assembly, take_step
from gradcache._autosize import with_sizes_that_fit
from gradcache._options import (
    BatchNorm,
    Devices,
    Forwards,
    Memory,
    Models,
    Offload,
    Options,
    StateOption,
)


def step(
    model: Models,
    batches: Iterable[Any],
    loss_fn: Callable[..., Any],
    *,
    forward: Forwards = None,
    device: Devices = None,
    scaler: torch.amp.GradScaler | None = None,
    batch_norm: BatchNorm = "exact",
    state: StateOption = "exact",
    memory: Memory = None,
    offload: Offload = "auto",
    progress: bool = False,
    check: bool = True,
    has_aux: bool = False,
) -> Any:
    """Add the whole batch's gradient to `.grad`, in the memory of one micro-batch.

    Gradients and state end as `loss_fn(model(<all micro-batches>)).backward()` would leave them,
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
        state: Buffers and weights that the forward writes to end as after one call on the whole
            batch ("exact"), or advance once for each "micro"-batch.
        memory: Activation bytes that the step may hold (`2**30`, "6GiB", "auto"), spent on
            skipping replays, or on BatchNorm's activations. None holds one micro-batch, but lets
            exact BatchNorm use a GPU's free memory.
        offload: Where what must wait off the device is kept: "auto" for host memory while there
            is room and then temporary files, or a directory for files.
        progress: Show a progress bar.
        check: Test the model on a few samples now and then, and compare every replayed output
            with its first pass.
        has_aux: `loss_fn` returns `(loss, aux)`, where `aux` is anything else, such as metrics.

    Returns:
        The loss, detached and unscaled. With `has_aux`, the pair of it and `aux`, detached.

    >>> from gradcache import losses, split
    >>> encoder, views = torch.nn.Linear(8, 4), torch.randn(2, 128, 8)
    >>> loss = step((encoder, encoder), [split(view, 2) for view in views], losses.NTXentLoss())
    >>> encoder.weight.grad.shape
    torch.Size([4, 8])
    """
    options = Options(
        forward, device, scaler, batch_norm, memory, offload, progress, check, has_aux, state
    )
    return with_sizes_that_fit(_step, Arguments(model, batches, loss_fn, options))


def _step(parts: Assembly) -> Any:
    return parts.with_aux(take_step(parts))
