"""Computes the gradient of each record in a micro-batch, with Opacus's hooks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache._encoder import Encoder
from gradcache._graphs import Graph
from gradcache._precision import without_autocast
from gradcache._process import shadowed
from gradcache.integrations._privacy.clipped_sum import ClippedSum
from gradcache.integrations._privacy.leaves import Outsiders
from gradcache.integrations._privacy.losses import NotSeparable, RecordLosses, trainable
from gradcache.integrations._privacy.records import Records
from gradcache.integrations._privacy.report import Report, ends_the_step


class Result(NamedTuple):
    """What a pass over some records gave. Each tensor has a row for each record."""

    losses: Tensor
    gradients: list[Tensor]  # One for each parameter.
    coupling: str | None  # Why the loss of these records is not the sum of their own.


class Examples:
    """The records of one batch, each as a unit of its own."""

    def __init__(
        self,
        encoder: Encoder,
        records: Records,
        losses: RecordLosses,
        total: ClippedSum,
        outsiders: Outsiders,
    ) -> None:
        self._encoder, self._records, self._losses = encoder, records, losses
        self._total, self._outsiders = total, outsiders
        self._model: Any = encoder.model

    def add_all(self, size: int, report: Report) -> Tensor:
        """Add every record's clipped gradient, and return the sum of their losses.

        Only records of one shape share a call, so padding in the forward cannot couple them.
        """
        loss = torch.zeros((), device=self._total.device)
        for alike in self._records.alike():
            for start in range(0, len(alike), size):
                loss = loss + self._add(alike[start : start + size], report)
        return loss

    def _add(self, members: list[int], report: Report) -> Tensor | float:
        try:
            result = self.run(members)
        except Exception as error:
            if ends_the_step(error):
                raise
            self._total.forget_pass()
            if len(members) == 1:
                report.leave_out(error)
                return 0.0
        else:
            is_finite = self._total.add(result.gradients)
            report.computed += len(members)
            report.non_finite += len(members) - int(is_finite.sum())
            if result.coupling:
                report.doubts.append(f"Each record got its own loss. {result.coupling}")
            return result.losses.to(is_finite.device)[is_finite].sum()
        # One record's error must not take its neighbours out of the sum.
        return sum(self._add([member], report) for member in members)

    def run(self, members: list[int], only_the_first: bool = False) -> Result:
        """One forward and backward pass. With `only_the_first`, the other losses get no weight."""
        count = len(members)
        roots, seeds, losses, coupling = self._differentiate_loss(members)
        if only_the_first:
            seeds = [_first_row(seed, count) for seed in seeds]
        self._outsiders.note(Graph(roots, since=0).leaves)
        hooks = {"hooks_enabled": True, "rearrange_grad_samples": self._rearrange_for_a_sum}
        with shadowed(self._model, **hooks), without_autocast(self._encoder.device_type):
            torch.autograd.backward(roots, seeds)
        return Result(losses, [_rows(p, count) for p in self._total.parameters], coupling)

    def loss_coupling(self, members: list[int]) -> str | None:
        """What `run` says of the loss, without a backward pass through the model."""
        return self._differentiate_loss(members)[-1]

    def _differentiate_loss(
        self, members: list[int]
    ) -> tuple[list[Tensor], list[Tensor], Tensor, str | None]:
        """The trainable outputs, their gradients, the records' losses and any coupling in those."""
        with shadowed(self._model, hooks_enabled=True):
            outputs = self._encoder.call_on_copy(self._records.take(members))
        with shadowed(self._model, hooks_enabled=False):
            losses, seeds = self._losses.apart(outputs, len(members))
            coupling = self._losses.coupling(outputs, losses, seeds) if len(members) > 1 else None
        return trainable(outputs), seeds, losses, coupling

    def _rearrange_for_a_sum(self, **arguments: Any) -> Any:
        """Opacus undoes a mean by multiplying, whose rounding would depend on the neighbours."""
        arguments["loss_reduction"] = "sum"
        return type(self._model).rearrange_grad_samples(self._model, **arguments)


def _first_row(seed: Tensor, count: int) -> Tensor:
    is_per_record = seed.shape[:1] == (count,)
    return torch.cat([seed[:1], torch.zeros_like(seed[1:])]) if is_per_record else seed


def _rows(parameter: Any, count: int) -> Tensor:
    rows = getattr(parameter, "grad_sample", None)
    if rows is None and parameter.grad is None:  # These records took a branch without it.
        return parameter.new_zeros(count, *parameter.shape)
    if not isinstance(rows, Tensor):
        raise NotSeparable(
            f"Opacus made no gradient for each example of a parameter of shape "
            f"{tuple(parameter.shape)}. Use it only by calling its layer in training mode, and use "
            "the result of every such call."
        )
    if len(rows) != count:
        raise NotSeparable(
            f"Opacus made {len(rows)} gradients for {count} examples, so an example would be "
            "clipped in several parts. Give every layer one row for each example, position "
            "embeddings too. Do not stack views along dimension 0: call the model once for each."
        )
    return rows
