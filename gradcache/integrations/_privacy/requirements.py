"""The refusals that need no data, because Opacus's objects or the model's parts show the fault."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._errors import UsageError
from gradcache._inventory import Inventory, uses_batch_statistics
from gradcache.integrations._privacy.history import UnsafeError


def require_known_setup(model: Any, optimizer: Any, inventory: Inventory) -> None:
    if not torch.is_grad_enabled() or not model.training:
        raise UsageError(
            "A private step trains the model, but it is in eval mode or gradients are off. Call "
            "`model.train()`, and take the step outside `torch.no_grad()`."
        )
    if not model.batch_first:
        raise UsageError(
            "make_private was given batch_first=False, but a private step finds the records on "
            "dimension 0. Use batch_first=True, with batches and layers that have them there."
        )
    if model.grad_accumulation_allowed:
        raise UsageError(
            "The reported epsilon needs Poisson sampling, and make_private did not set that up. "
            "Leave out poisson_sampling=False. If a loader of your own takes each record "
            "independently, at the accountant's rate, call `model.forbid_grad_accumulation()`."
        )
    _require_fresh_optimizer(model, optimizer)
    private = set(optimizer.params)
    for leaf in inventory.weights:
        if leaf.requires_grad and leaf not in private:
            raise unnoised(leaf)
    if any(getattr(module, "max_norm", None) is not None for module in inventory.modules):
        raise UnsafeError(
            "An embedding with `max_norm` rescales the rows that the data names, which would "
            "record them without noise. Leave that option out."
        )


def _require_fresh_optimizer(model: Any, optimizer: Any) -> None:
    if optimizer._step_skip_queue or optimizer._is_last_step_skipped:
        raise UsageError(
            "The optimizer is in the middle of a logical batch, as under BatchMemoryManager or "
            "after signal_skip_step. A private step takes the whole batch and cuts it by "
            "`micro_batch`. Remove the manager, call make_private again, and use its loader."
        )
    if not optimizer.params or not set(optimizer.params) <= set(model.parameters()):
        raise UsageError(
            "The optimizer must have trainable parameters, all of them this model's. Pass the "
            "model and the optimizer from one call of make_private."
        )
    if optimizer.loss_reduction != model.loss_reduction:
        raise UsageError(
            f"The model's loss_reduction is {model.loss_reduction!r} and the optimizer's is "
            f"{optimizer.loss_reduction!r}. Pass the two from one call of make_private."
        )
    if not 0 < optimizer.max_grad_norm < math.inf:
        raise UsageError(
            f"max_grad_norm is {optimizer.max_grad_norm}, which bounds nothing. Give make_private "
            "a positive, finite number."
        )
    for parameter in optimizer.params:
        if parameter.dtype not in (torch.float32, torch.float64):
            raise UsageError(
                f"A trainable parameter is {parameter.dtype}. Opacus sums and noises gradients in "
                "the parameter's dtype, and the bound is known to survive only float32 and "
                "float64. Keep trainable parameters in float32, and use bfloat16 autocast."
            )


def refuse_batch_statistics(modules: Iterable[nn.Module]) -> None:
    for module in filter(uses_batch_statistics, modules):
        raise UnsafeError(
            f"A {type(module).__name__} takes statistics of several examples, so clipping each "
            "example does not give the reported epsilon. Use GroupNorm or LayerNorm, or "
            "gradcache.integrations.opacus.group_step with track_running_stats=False."
        )


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"`{name}` must be a whole number of at least 1, but is {value!r}.")


def unnoised(leaf: Tensor) -> UnsafeError:
    return UnsafeError(
        f"A trainable tensor of shape {tuple(leaf.shape)} is not in the private optimizer, so its "
        "gradient would get no noise. Freeze it (use a fixed temperature), or make it part of the "
        "model before make_private."
    )
