"""Finds a forward or a loss in which one example's term depends on other examples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._calling import call_loss
from gradcache._errors import InexactError
from gradcache._inputs.rows import count, cut, join
from gradcache._precision import tolerance
from gradcache._random import Randomness
from gradcache._torch.tensors import fetch


def refuse_coupled_forward(call: Callable[[list[int]], Any], rows: int, random: Randomness) -> None:
    """`call(order)` runs the model on those rows. If the last is replaced, no other may move."""
    outputs, start = [], random.capture()
    with torch.no_grad():
        for order in (list(range(rows)), [*range(rows - 1), 0]):
            try:
                outputs.append([x for x in _tree.flatten(call(order))[0] if isinstance(x, Tensor)])
            finally:
                random.restore(start)
    for first, second in zip(*outputs, strict=True):
        allowed = tolerance([first.dtype], first.device)
        kept = slice(rows - 1) if first.shape[:1] == (rows,) else ...
        first, second = first[kept].cpu().double(), second[kept].cpu().double()
        if first.shape != second.shape or (first - second).norm() > allowed * first.norm():
            raise InexactError(
                "An output of the forward depends on several examples, so clipping each example "
                "does not give the reported epsilon. Return one row for each example, such as "
                "logits and labels, and leave the mean to `loss_fn`. For negatives or other "
                "mixing, use gradcache.integrations.opacus.group_step."
            )


class CouplingCheck:
    """Refuses a loss that is not a sum or a mean over examples.

    A sum has one value and gradient, whether rows are apart or together. Each micro-batch's output
    is tried together with the one before, and the first against its own halves.
    """

    def __init__(self, loss_fn: Callable[..., Tensor], is_mean: bool) -> None:
        self._loss_fn, self._is_mean = loss_fn, is_mean
        self._previous: Any = None
        self._trainable: list[int] = []
        self._faults: dict[torch.device, Tensor] = {}

    def add(self, outputs: Any) -> None:
        current = _tree.map_tensors(lambda x: x.detach().clone(), outputs)
        leaves = _tree.flatten(outputs)[0]
        self._trainable = [i for i, x in enumerate(leaves) if getattr(x, "requires_grad", False)]
        together = None if self._previous is None else join([self._previous, current])
        if together is not None:
            self._compare(together, [self._previous, current])
        elif (rows := count(current)) > 1:
            self._compare(current, cut(current, rows, [rows // 2, rows - rows // 2]))
        self._previous = current

    def conclude(self) -> None:
        if any(fetch(list(self._faults.values()))):
            kind = "mean" if self._is_mean else "sum"
            raise InexactError(
                f"The loss is not a plain {kind} over examples, as the loss_reduction given to "
                "make_private says. If one record changes other records' terms (negatives, class "
                "weights, a mean over all tokens), clipping each example does not give the "
                "reported epsilon. Use gradcache.integrations.opacus.group_step for such a loss."
            )

    def _compare(self, together: Any, parts: list[Any]) -> None:
        value, grads = self._summed(together)
        values, part_grads = zip(*map(self._summed, parts), strict=True)
        pairs = [(value, torch.stack(values).sum())]
        for grad, pieces in zip(grads, zip(*part_grads, strict=True), strict=True):
            is_shared = grad.dim() == 0 or grad.shape == pieces[0].shape
            pairs.append((grad, torch.stack(pieces).sum(0) if is_shared else torch.cat(pieces)))
        allowed = tolerance([ours.dtype for ours, _ in pairs], value.device)
        for index, (ours, theirs) in enumerate(pairs):
            size = torch.stack(values).abs().sum() if index == 0 else ours.norm()
            fault = (ours - theirs).norm() > allowed * size
            self._faults[fault.device] = self._faults.get(fault.device, fault) | fault

    def _summed(self, outputs: Any) -> tuple[Tensor, list[Tensor]]:
        """The loss as a sum, and its gradient for each trainable output."""
        leaves, structure = _tree.flatten(outputs)
        real = {
            position: leaves[position].detach().requires_grad_() for position in self._trainable
        }
        given = [real[i].clone() if i in real else leaf for i, leaf in enumerate(leaves)]
        loss = call_loss(self._loss_fn, _tree.unflatten(given, structure)).reshape(())
        loss = loss * count(outputs) if self._is_mean else loss
        grads = torch.autograd.grad(loss, list(real.values()), materialize_grads=True)
        return loss.detach(), list(grads)
