"""`verify`: run `step` and plain autograd side by side, and explain any difference."""

import math
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradcache._arguments import Arguments
from gradcache._audit.messages import RefusedByAudit
from gradcache._distributed.collectives import alone
from gradcache._errors import GradCacheError, InexactError, NonFiniteError
from gradcache._options import Models, Options
from gradcache._precision import LIMITS, distance, tolerance
from gradcache._process import deferring_interrupts
from gradcache._reachable import uses_batch_statistics
from gradcache._verify.runs import Outcome, Runs, double

# Not tighter, because many models round a softmax or a norm to float32 whatever their dtype.
_IN_FLOAT64 = LIMITS[torch.float64].outputs

MICRO = '{option}="micro" treats each micro-batch on its own. Use "exact".'
BACKWARD = (
    "the backward pass is not a sum over micro-batches. Look for a hook or a custom autograd "
    "function that clips, normalises or adds noise to an activation's gradient, or reads a counter."
)
FORWARD = (
    "the joined outputs are not the full batch's output. Look for a result that depends on the "
    "number of rows or on padding that split(tokens=...) trims, a loss that reads the model's "
    "attributes, Python state that each forward changes, or micro-batches that do not make up "
    "`whole` in its order."
)
STATE = (
    "the forward moves its state once for each micro-batch. Leave the audit on, with check=True."
)
QUIET = "Random layers were switched off, and other draws fixed, for this comparison."
NOT_JOINED = "The micro-batches cannot be joined. Pass the full batch as `whole=`."
RANDOM = "The model makes random draws that cannot be held still, even in eval mode."


@dataclass(repr=False)
class Report:
    """The result of `verify`. `ok` is the verdict, and printing it gives the details."""

    reference: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    allowed: float = 0.0
    cause: str | None = None
    notes: list[str] = field(default_factory=list)
    as_given: dict[str, float] = field(default_factory=dict)  # If `errors` are float64's.

    @property
    def ok(self) -> bool:
        return self.cause is None and not self.faults

    @property
    def conclusive(self) -> bool:
        """Whether one call on the full batch was compared."""
        return bool(self.errors)

    @property
    def faults(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.allowed]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.faults:
            verdict = (
                f"NOT OK: {len(self.faults)} of {len(self.errors)} values differ from plain "
                f"autograd on {self.reference} by more than {self.allowed:.0e}."
            )
        elif self.ok and self.conclusive:
            verdict = f"OK: step equals plain autograd on {self.reference}, up to rounding."
        else:
            verdict = "INCONCLUSIVE: step runs, but was not compared." if self.ok else "NOT OK."
        paragraphs = [verdict, *[f"Likely cause: {self.cause}"] * bool(self.cause), *self.notes]
        lines = [textwrap.fill(line, 100) for text in paragraphs for line in text.splitlines()]
        return "\n".join([*lines, *self._table()])

    def _table(self) -> list[str]:
        if not (self.errors if self.ok else self.faults):  # Equal values explain no fault.
            return []
        width, faults = max(map(len, [*self.errors, "relative error"])), set(self.faults)
        columns = {"as given": self.as_given or self.errors}
        if self.as_given:
            columns["in float64"] = self.errors
        lines = ["", f"{'relative error':<{width}}" + "".join(f"{title:>12}" for title in columns)]
        for name in self.errors:
            cells = "".join(f"{column.get(name, math.nan):>12.1e}" for column in columns.values())
            lines.append(f"{name:<{width}}{cells}{'  differs' if name in faults else ''}")
        return lines


def verify(
    model: Models,
    batches: Iterable[Any],
    loss_fn: Callable[..., Any],
    *,
    whole: Any = None,
    **options: Any,
) -> Report:
    """Compare `step` with plain autograd, on a batch small enough for plain autograd.

    Takes `step`'s arguments. Weights, gradients, buffers and random state are left as they were.
    Both sides run again in float64 where the model allows it, which tells rounding from a fault.
    It involves no other rank.

    Args:
        whole: The full batch, or with towers one for each. By default it is the collated samples
            where a collator is known, and otherwise the joined micro-batches.

    Returns:
        A report. `.ok` says that no fault was found, and `.conclusive` that the full batch was
        compared. Printing it lists every parameter and buffer.

    >>> from gradcache import split
    >>> batches = split(torch.randn(8, 4), 2)
    >>> verify(torch.nn.Linear(4, 3), batches, lambda z: (z @ z.T).logsumexp(1).mean()).ok
    True
    """
    arguments = Arguments(model, batches, loss_fn, Options.of(options))
    with deferring_interrupts(), alone(), torch.enable_grad():
        with arguments.explaining_mistakes():
            runs, refusal = Runs(arguments, whole), None
        try:
            with arguments.explaining_mistakes():
                runs.step(check=True)
        except RefusedByAudit as error:  # The step then runs without it, to show a gradient.
            refusal, runs.is_checked = str(error), False
        except (InexactError, NonFiniteError):
            pass  # It comes again, unless it is for a check that the user has switched off.
        try:
            report = _in_both_precisions(runs)
        except GradCacheError as error:
            if not (refusal or isinstance(error, (InexactError, NonFiniteError))):
                raise
            return Report(cause=f"`step` refuses this model. {refusal or error}")
    if refusal and (arguments.options.check or report.faults):
        report.cause = "`step` refuses this model. " * arguments.options.check + refusal
    return report


def _in_both_precisions(runs: Runs) -> Report:
    weights = runs.state.weights
    device = next((weight.device for weight in weights), torch.device("cpu"))
    rounding = tolerance([weight.dtype for weight in weights], device)
    if rounding < _IN_FLOAT64:
        return _compare(runs, _IN_FLOAT64)
    report = _compare(runs, rounding**0.5)
    try:
        with runs.in_float64():
            return replace(_compare(runs, _IN_FLOAT64), as_given=report.errors)
    except (RuntimeError, TypeError, GradCacheError) as error:
        report.notes.append(
            f"It does not run in float64 ({str(error).splitlines()[0]:.80}), so a fault smaller "
            f"than {report.allowed:.0e} would pass for rounding, and rounding may pass for a "
            "fault. If this device has no float64, verify a copy of the model on the CPU."
        )
        return report


def _compare(runs: Runs, allowed: float) -> Report:
    if not runs.reference or (found := runs.side_by_side()) is None:
        runs.step()  # It may refuse.
        return Report(notes=[RANDOM if runs.reference else NOT_JOINED])
    ours, theirs, is_quiet = found
    report = Report(runs.reference, _errors(ours, theirs), allowed, notes=[QUIET] * is_quiet)
    if not report.faults:
        return report
    if not runs.options.pools_statistics and any(map(uses_batch_statistics, runs.state.modules)):
        report.cause = MICRO.format(option="batch_norm")
    elif not all(name == "loss" or name.endswith(".grad") for name in report.faults):
        report.cause = MICRO.format(option="state") if runs.options.state == "micro" else STATE
    else:
        report.cause = BACKWARD if report.errors["loss"] <= allowed else FORWARD
    return report


def _errors(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    ours, theirs = (
        {name: x if x is None else double(x.to_dense().cpu()) for name, x in each.items()}
        for each in (ours, theirs)
    )
    # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
    grads = [x for name, x in theirs.items() if name.endswith(".grad") and x is not None]
    largest, errors = max((float(grad.norm()) for grad in grads), default=0), {}
    for name in theirs | ours:
        found, expected = ours.get(name), theirs.get(name)
        if found is None or expected is None:
            errors[name] = 0.0 if found is expected else math.inf
        else:
            errors[name] = distance(found, expected, 1e-3 * (largest if ".grad" in name else 1))
    return errors
