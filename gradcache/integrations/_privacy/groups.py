"""Draws the groups, and computes each group's gradient by gradient caching."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcache._arguments import Arguments
from gradcache._assembly import Assembly, take_step
from gradcache._backward import Backward
from gradcache._errors import UsageError
from gradcache._inputs.splitting import MicroBatches
from gradcache._options import Options
from gradcache._random import RandomState
from gradcache.integrations._privacy.clipped_sum import ClippedSum
from gradcache.integrations._privacy.leaves import Outsiders
from gradcache.integrations._privacy.records import Records
from gradcache.integrations._privacy.report import Report, ends_the_step


def assign(count: int, groups: int, assignment: Tensor | None, generator: Any) -> list[list[int]]:
    """The records of each group."""
    if assignment is None:
        device = "cpu" if generator is None else generator.device
        assignment = torch.randint(groups, (count,), generator=generator, device=device)
    assignment = torch.as_tensor(assignment)
    numbers = assignment.tolist()
    if assignment.shape != (count,) or any(n not in range(groups) for n in numbers):
        raise UsageError(f"`assignment` must hold {count} whole numbers from 0 to {groups - 1}.")
    members: list[list[int]] = [[] for _ in range(groups)]
    for row, number in enumerate(numbers):
        members[int(number)].append(row)
    return members


class _GroupAssembly(Assembly):
    """One group's step. It has an audit of its own, as a verdict would carry data (rule 1)."""

    def __init__(self, arguments: Arguments, outsiders: Outsiders) -> None:
        super().__init__(arguments, remembers_audit=False)
        self._outsiders = outsiders
        self.drawn: RandomState | None = None  # Where the first pass left the generators.

    def backward(self, *args: Any, **kwargs: Any) -> Backward:
        self.drawn = self.state.random.capture()
        self._outsiders.note(self.survey.trainables)
        return super().backward(*args, **kwargs)

    def close(self) -> None:
        self.drawn = self.drawn or self.state.random.capture()
        super().close()


class Groups:
    """The records of one batch, with each group of them as a unit."""

    def __init__(
        self,
        model: Any,
        records: Records,
        loss_fn: Callable[..., Tensor],
        options: Options,
        total: ClippedSum,
        outsiders: Outsiders,
    ) -> None:
        self._arguments = Arguments(model, [], loss_fn, options)
        self._records, self._total, self._outsiders = records, total, outsiders

    def add_all(self, groups: list[list[int]], size: int, report: Report) -> Tensor:
        """Add every group's clipped gradient, and return the mean of their losses."""
        losses = []
        for members in filter(None, groups):
            try:
                loss = self._run(members, size)
            except Exception as error:
                if ends_the_step(error):
                    raise
                self._total.forget_pass()
                report.leave_out(error)
                continue
            report.computed += 1
            if self._total.add([_one_row(parameter) for parameter in self._total.parameters]):
                losses.append(loss)
            else:
                report.non_finite += 1
        return torch.stack(losses).mean() if losses else torch.zeros(())

    def _run(self, members: list[int], size: int) -> Tensor:
        pieces = (self._records.take(members[i : i + size]) for i in range(0, len(members), size))
        arguments = self._arguments.with_streams([MicroBatches(pieces, is_in_order=True)])
        parts = _GroupAssembly(arguments, self._outsiders)
        try:
            return take_step(parts)
        except Exception:
            if parts.drawn:  # After the rollback, the noise would reuse this group's draws.
                parts.state.random.claim_all()
                parts.state.random.restore(parts.drawn)
            raise


def _one_row(parameter: Tensor) -> Tensor:
    """To Opacus, the group is one sample."""
    gradient = parameter.grad
    return (torch.zeros_like(parameter) if gradient is None else gradient.to_dense())[None]
