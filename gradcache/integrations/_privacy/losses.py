"""Calls the loss on each record's outputs alone, so that it cannot couple records (rule 1)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._calling import call_loss
from gradcache._errors import InexactError
from gradcache._graphs import Graph
from gradcache._inputs import rows
from gradcache._precision import tolerance, without_autocast
from gradcache.integrations._privacy.history import UnsafeError
from gradcache.integrations._privacy.leaves import Outsiders

ROW_REMEDY = (
    "Return one row for each example, such as logits and labels, and leave the mean to `loss_fn`. "
    "For negatives or other mixing, use gradcache.integrations.opacus.group_step."
)


class NotSeparable(InexactError):
    """The work on several records cannot be taken apart into one share for each."""


class RecordLosses:
    """The sum of the records' own losses, and its gradient for each trainable output."""

    def __init__(
        self,
        loss_fn: Callable[..., Tensor],
        reduction: str,
        private: list[Tensor],
        outsiders: Outsiders,
    ) -> None:
        self._loss_fn, self._reduction = loss_fn, reduction
        self._private, self._outsiders = set(private), outsiders

    def apart(self, outputs: Any, count: int) -> tuple[Tensor, list[Tensor]]:
        """Each record's loss, and the gradients of their sum."""
        given, leaves = _detached(outputs)
        if count > 1 and all(len(x) != count for x in _tensors(given) if x.dim()):
            raise NotSeparable(f"The forward's output depends on several examples. {ROW_REMEDY}")
        pieces = [given] if count == 1 else rows.cut(given, count, [1] * count)
        # Each gets copies, because a loss may write to its arguments.
        copies = (_tree.map_tensors(torch.clone, piece) for piece in pieces)
        losses = torch.stack([call_loss(self._loss_fn, each).reshape(()) for each in copies])
        own = set(leaves)
        others = [leaf for leaf in Graph([losses], since=0).leaves if leaf not in own]
        if not self._private.isdisjoint(others):
            raise UnsafeError(
                "The loss uses the model's parameters, and Opacus cannot tell which example that "
                "gradient belongs to. Call every layer in `forward=`, and leave a penalty on the "
                "weights to the optimizer's `weight_decay`."
            )
        self._outsiders.note(others)
        return losses.detach(), _gradients(losses.sum(), leaves)

    def coupling(self, outputs: Any, losses: Tensor, gradients: list[Tensor]) -> str | None:
        """Why the loss of all these records is not what `apart` found. None if it seems to be."""
        given, leaves = _detached(outputs)
        loss = call_loss(self._loss_fn, _tree.map_tensors(torch.clone, given)).reshape(())
        loss = loss * len(losses) if self._reduction == "mean" else loss
        allowed = tolerance([x.dtype for x in (loss, *gradients)], loss.device)
        faults = [(loss.detach() - losses.sum()).abs() > allowed * losses.abs().sum()]
        for ours, theirs in zip(gradients, _gradients(loss, leaves), strict=True):
            wide = torch.promote_types(ours.dtype, torch.float32)
            faults.append((ours - theirs).to(wide).norm() > allowed * ours.to(wide).norm())
        if not (losses.isfinite().all() and loss.isfinite() and any(faults)):
            return None
        return (
            f"The loss is not a plain {self._reduction} over examples, as the loss_reduction given "
            "to make_private says. If one record changes other records' terms (negatives, class "
            "weights, a mean over all tokens), clipping each example's share of it does not give "
            "the reported epsilon. Use gradcache.integrations.opacus.group_step for such a loss."
        )


def trainable(outputs: Any) -> list[Tensor]:
    return [x for x in _tensors(outputs) if x.requires_grad]


def _tensors(outputs: Any) -> list[Tensor]:
    return [item for item in _tree.flatten(outputs).items if isinstance(item, Tensor)]


def _detached(outputs: Any) -> tuple[Any, list[Tensor]]:
    given = _tree.map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), outputs)
    return given, trainable(given)


def _gradients(loss: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    with without_autocast(loss.device.type):
        return list(torch.autograd.grad(loss, leaves, materialize_grads=True))
