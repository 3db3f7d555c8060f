"""Differentially private steps in a micro-batch's memory, with Opacus's optimizer and accountant.

Both functions take one batch of Opacus's Poisson loader and make one whole step: they clear the
gradients, add noise once, account once and step the optimizer. docs/privacy.md has the argument.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._calling import call_loss
from gradcache._checks.models import allowing_opacus
from gradcache._encoder import Encoder
from gradcache._errors import InexactError, UsageError
from gradcache._inputs.rows import count, cut
from gradcache._inputs.splitting import split
from gradcache._model.inventory import Inventory
from gradcache._options import Forward
from gradcache._precision import without_autocast
from gradcache._random import Randomness
from gradcache._ranks.communicator import alone
from gradcache._state.buffers import Buffers
from gradcache._state.weights import WeightWatch
from gradcache._step import step
from gradcache.integrations._coupling import CouplingCheck, refuse_coupled_forward
from gradcache.integrations._extras import needs_extra

with needs_extra("opacus"):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

__all__ = ["group_step", "per_example_step"]


def per_example_step(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[..., Tensor],
    optimizer: Any,
    *,
    micro_batch: int,
    forward: Forward | None = None,
) -> Tensor:
    """Opacus's own step on `batch`, holding the per-sample gradients of one micro-batch.

    Args:
        model: From `PrivacyEngine.make_private`.
        batch: One batch of its loader, which may be empty.
        loss_fn: A mean or a sum over examples, as `loss_reduction` said. A coupled loss is refused.
        optimizer: From `make_private` too.
        micro_batch: The examples on the device at a time.
        forward: As in `gradcache.step`.

    Returns:
        The batch's loss, which is not private.
    """
    with _private(model, loss_fn, optimizer, forward):
        rows, is_mean = _count(batch), model.loss_reduction == "mean"
        device = optimizer.params[0].device
        total, coupling = torch.zeros((), device=device), CouplingCheck(loss_fn, is_mean)
        encoder = Encoder(model, forward, device)
        pieces = split(batch, micro_batch) if rows else []
        if rows > 1:
            refuse_coupled_forward(
                lambda order: encoder.call_on_copy(*cut(batch, rows, [len(order)], order)),
                max(2, _count(pieces[0])),
                Randomness(encoder.inventory.generators, [device]),
            )
        for piece in pieces:
            outputs = encoder.call_on_copy(piece)
            coupling.add(outputs)
            loss = call_loss(loss_fn, outputs)
            with without_autocast(device.type):
                loss.backward()
            _require_one_gradient_each(optimizer, _count(piece))
            total = total + loss.detach() * (_count(piece) / rows if is_mean else 1)
            _clip_and_add(optimizer)
        coupling.conclude()
    _add_noise_and_step(optimizer)
    return total


def group_step(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[..., Tensor],
    optimizer: Any,
    *,
    groups: int,
    micro_batch: int,
    assignment: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """A private step for a loss that couples examples, by clipping each group's whole gradient.

    Each record goes to one of `groups` groups and is contrasted within it. With C the optimizer's
    `max_grad_norm`, a record moves the sum of the clipped gradients by at most 2 C. The noise has
    deviation `noise_multiplier` * 2 C, and the result is divided by `groups`.

    Args:
        groups: Their number, which must not depend on the batch.
        assignment: Each record's group. By default it is drawn uniformly. It must not depend on
            the other records, as a position in the batch does.
        options: For `gradcache.step`, such as `forward`. The rest is as in `per_example_step`.

    Returns:
        The mean loss of the groups that have records, which is not private.
    """
    if options.get("scaler") is not None:
        raise UsageError("A scaler would scale the gradients that are clipped. Use bfloat16.")
    losses, forward = [], options.get("forward")
    with _private(model, loss_fn, optimizer, forward), _setting(model, hooks_enabled=False):
        rows, bound = _count(batch), optimizer.max_grad_norm
        members = _assign(rows, groups, assignment, optimizer.generator)
        for indices in filter(None, members):
            (records,) = cut(batch, rows, [len(indices)], indices)
            with alone(), allowing_opacus():
                losses.append(step(model, split(records, micro_batch), loss_fn, **options))
            for parameter in optimizer.params:  # To Opacus, the group is one sample.
                grad = parameter.grad
                parameter.grad_sample = (
                    torch.zeros_like(parameter) if grad is None else grad.to_dense()
                )[None]
            _clip_and_add(optimizer)

    settings = {"max_grad_norm": 2 * bound, "expected_batch_size": groups, "loss_reduction": "mean"}
    with _setting(optimizer, **settings):
        _add_noise_and_step(optimizer)
    return torch.stack(losses).mean() if losses else torch.zeros(())


@contextmanager
def _private(model: Any, loss_fn: Any, optimizer: Any, forward: Any) -> Iterator[None]:
    """Refuse what would learn from the data without noise. After an error, nothing was spent."""
    if not isinstance(model, GradSampleModule) or type(optimizer) is not DPOptimizer:
        raise UsageError(
            f"Got a {type(model).__name__} and a {type(optimizer).__name__}. Pass the model and "
            "the optimizer that PrivacyEngine.make_private returns in one process, with its "
            "default clipping and grad_sample_mode."
        )
    if not torch.is_grad_enabled() or not model.training:
        raise UsageError("A private step trains. Call `model.train()`, outside `torch.no_grad()`.")
    inventory, private = Inventory(model, forward, loss_fn), set(optimizer.params)
    for leaf in inventory.weights:
        if leaf.requires_grad and leaf not in private:
            raise InexactError(
                f"A trainable tensor of shape {tuple(leaf.shape)} is not in the private optimizer, "
                "so its gradient would get no noise. Freeze it (use a fixed temperature), or make "
                "it part of the model before make_private."
            )
    if any(getattr(module, "max_norm", None) is not None for module in inventory.modules):
        raise InexactError(
            "An embedding with `max_norm` rescales the rows that the data names, which would "
            "record them without noise. Leave that option out."
        )
    buffers, weights = Buffers(inventory.modules), WeightWatch(inventory.weights)
    weights.watch_values(inventory.weights)
    _clear(optimizer)
    try:
        yield
        if changed := weights.changed_values():
            raise InexactError(
                f"The model or the loss wrote to a weight of shape {tuple(changed[0].shape)}, "
                "which may now record the data without noise. Remove that write, and load the "
                "weights again."
            )
        if buffers.changed():
            raise InexactError(
                "The model or the loss updates a buffer, such as running statistics or a queue, "
                "which would record the data without noise. Remove or freeze that state."
            )
    except BaseException:
        buffers.restore()
        _clear(optimizer)
        for module in inventory.modules:  # What Opacus noted in a forward that got no backward.
            vars(module).pop("max_batch_len", None)
            if isinstance(vars(module).get("activations"), list):
                module.activations = []  # type: ignore[assignment]
        for parameter in private:
            parameter._forward_counter = 0
            vars(parameter).pop("_current_grad_sample", None)
        raise


@contextmanager
def _setting(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    try:
        vars(owner).update(attributes)
        yield
    finally:
        vars(owner).update(before)


def _count(batch: Any) -> int:
    arrays = [leaf for leaf in _tree.flatten(batch)[0] if getattr(leaf, "shape", ())]
    return 0 if any(len(array) == 0 for array in arrays) else count(batch)


def _assign(rows: int, groups: int, assignment: Tensor | None, generator: Any) -> list[list[int]]:
    if type(groups) is not int or groups < 1:
        raise UsageError(f"`groups` must be a whole number of at least 1, but is {groups!r}.")
    if assignment is None:
        device = "cpu" if generator is None else generator.device
        assignment = torch.randint(groups, (rows,), generator=generator, device=device)
    assignment = torch.as_tensor(assignment)
    numbers = assignment.tolist()
    if assignment.shape != (rows,) or any(n not in range(groups) for n in numbers):
        raise UsageError(f"`assignment` must hold {rows} whole numbers from 0 to {groups - 1}.")
    members: list[list[int]] = [[] for _ in range(groups)]
    for row, number in enumerate(numbers):
        members[int(number)].append(row)
    return members


def _require_one_gradient_each(optimizer: Any, rows: int) -> None:
    for grads in optimizer.grad_samples:
        if len(grads) != rows:
            raise InexactError(
                f"Opacus made {len(grads)} gradients for {rows} examples, so an example would be "
                "clipped in several parts. Do not stack views along dimension 0: call the model "
                "once for each."
            )


def _clear(optimizer: Any) -> None:
    optimizer._is_last_step_skipped = False
    optimizer._step_skip_queue.clear()
    optimizer.zero_grad(set_to_none=True)


def _clip_and_add(optimizer: Any) -> None:
    """A skipped step clips the per-sample gradients into a sum, which `zero_grad` then keeps."""
    optimizer.signal_skip_step()
    with without_autocast(optimizer.params[0].device.type):
        optimizer.step()
    optimizer.zero_grad(set_to_none=True)


def _add_noise_and_step(optimizer: Any) -> None:
    """A real step with no further samples, so that an empty batch is noised and counted too."""
    for parameter in optimizer.params:
        parameter.grad_sample = parameter.new_zeros(0, *parameter.shape)
    with without_autocast(optimizer.params[0].device.type):
        optimizer.step()
