"""How far two runs are apart, and the text that says so."""

import math
import textwrap
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcache._verify.trial import Outcome


@dataclass(repr=False)
class Report:
    """The result of `verify`. `ok` is the verdict, and printing it gives the details."""

    reference: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    allowed: float = 0.0
    cause: str | None = None
    notes: list[str] = field(default_factory=list)
    as_given: dict[str, float] = field(default_factory=dict)  # If `errors` are float64's.
    conclusive: bool = False  # Whether one call on the full batch was compared.
    refusal: str | None = None  # The cause, if it is that `step` refuses the model.

    @property
    def ok(self) -> bool:
        return self.cause is None and not self.faults

    @property
    def faults(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.allowed]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            start = "OK" if self.conclusive else "INCONCLUSIVE, though so far OK"
            verdict = f"{start}: step equals plain autograd on {self.reference}, up to rounding."
        elif self.faults:
            verdict = (
                f"NOT OK: {len(self.faults)} of {len(self.errors)} values differ from plain "
                f"autograd on {self.reference} by more than {self.allowed:.0e}."
            )
        else:
            verdict = "NOT OK."
        paragraphs = [
            verdict,
            *([f"Likely cause: {self.cause}"] if self.cause else []),
            *self.notes,
        ]
        lines = [textwrap.fill(line, 100) for text in paragraphs for line in text.splitlines()]
        return "\n".join([*lines, *self._table()])

    def _table(self) -> list[str]:
        if not (self.errors if self.ok else self.faults):  # Equal values explain no fault.
            return []
        width, faults = max(map(len, [*self.errors, "relative error"])), set(self.faults)
        columns = {"as given": self.as_given or self.errors}
        if self.as_given:
            columns["in float64"] = self.errors
        rows = ["", f"{'relative error':<{width}}" + "".join(f"{title:>12}" for title in columns)]
        for name in self.errors:
            cells = "".join(f"{column.get(name, math.nan):>12.1e}" for column in columns.values())
            rows.append(f"{name:<{width}}{cells}{'  differs' if name in faults else ''}")
        return rows


def compare(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
    largest = max(
        (float(_wide(g).norm()) for g in theirs.grads.values() if g is not None), default=0
    )
    errors = {"loss": relative_error(ours.loss, theirs.loss, 1e-3)}
    for name, grad in theirs.grads.items():
        errors[f"{name}.grad"] = relative_error(ours.grads[name], grad, 1e-3 * largest)
    for name, buffer in theirs.buffers.items():
        errors[name] = relative_error(ours.buffers.get(name), buffer, 1e-3)
    return errors


def relative_error(ours: Tensor | None, theirs: Tensor | None, floor: float) -> float:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return 0.0 if ours is theirs else math.inf
    ours, theirs = _wide(ours), _wide(theirs)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    distance = float((ours - theirs).masked_fill(same, 0).norm())
    size = max(float(theirs.masked_fill(~theirs.isfinite(), 0).norm()), floor)
    return distance / size if size else math.inf if distance else 0.0


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().cpu().to(torch.promote_types(tensor.dtype, torch.float64))
