"""`verify`: run `step` and plain autograd side by side, and explain any difference."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradcache._checks import tolerance
from gradcache._errors import GradCacheError, InexactError, NonFiniteError
from gradcache._run import Models
from gradcache._verify.mixing import mixes_samples
from gradcache._verify.report import Report, compare
from gradcache._verify.trial import Trial

# Not tighter, because many models round a softmax or a norm to float32 whatever their dtype.
FLOAT64_TOLERANCE = 1e-6

FULL, IN_ORDER = "the full batch", "the same micro-batches with their graphs kept"
MIXING = (
    "the model mixes the samples of a batch, so a sample's output depends on its micro-batch. Look "
    "for a mean, a maximum or attention over dimension 0, hand-written normalisation, a wrong "
    "`batch_first`, or padding that is not masked. Move what needs the batch into the loss."
)
MICRO = 'batch_norm="micro" normalises each micro-batch on its own. Use "exact".'
BACKWARD = (
    "the backward pass is not a sum over micro-batches. Look for a hook or a custom autograd "
    "function that clips, normalises or adds noise to an activation's gradient."
)
STATE = "the replay differs from the first pass. Look for Python state that each forward changes."


def verify(
    model: Models, batches: Iterable[Any], loss_fn: Callable[..., Tensor], **options: Any
) -> Report:
    """Compare `step` with plain autograd, on a batch small enough for plain autograd.

    Takes `step`'s arguments. Weights, gradients, buffers and random state are left as they were.
    Both sides run again in float64 where the model allows it, which tells rounding from a fault.

    Returns:
        A report. `.ok` is the verdict; printing it lists every parameter and buffer.

    >>> from gradcache import split
    >>> batches = split(torch.randn(8, 4), 2)
    >>> verify(torch.nn.Linear(4, 3), batches, lambda z: (z @ z.T).logsumexp(1).mean()).ok
    True
    """
    trial = Trial(model, batches, loss_fn, options)
    try:
        report = _judge(trial, tolerance(trial.dtypes, trial.device) ** 0.5)
    except (InexactError, NonFiniteError) as error:
        return Report(cause=f"`step` refuses this model. {error}")
    if trial.dtypes <= {torch.float64, torch.complex128}:
        return report
    try:
        with trial.in_float64():
            precise = _judge(trial, FLOAT64_TOLERANCE)
    except (RuntimeError, TypeError, GradCacheError) as error:
        report.notes.append(
            f"It does not run in float64 ({str(error).splitlines()[0]:.80}), so a fault smaller "
            f"than {report.allowed:.0e} would pass for rounding."
        )
        return report
    precise.as_given = report.errors
    return precise


def _forward_cause(trial: Trial, allowed: float) -> str:
    if mixes_samples(trial, allowed, False):
        return MIXING
    return f"the output depends on the number of rows, or {STATE}"


def _judge(trial: Trial, allowed: float) -> Report:
    if trial.dtypes <= {torch.float64, torch.complex128}:
        allowed = FLOAT64_TOLERANCE
    in_order = trial.in_order()
    full = trial.full_batch()
    ours = trial.step()
    if full is not None and not (in_order.is_random or in_order.is_stateful):
        report = Report(FULL, compare(ours, full), allowed)
        if report.faults:
            if not report.errors["loss"] <= allowed:
                report.cause = (
                    MICRO if trial.has_micro_statistics else _forward_cause(trial, allowed)
                )
            else:
                report.cause = MIXING if mixes_samples(trial, allowed, False) else BACKWARD
        return report

    report = Report(IN_ORDER, compare(ours, in_order), allowed)
    report.notes.append(
        "The micro-batches cannot be joined into one call."
        if full is None
        else "The model draws random numbers or keeps state, so one call would differ by design."
    )
    if report.faults:
        report.cause = STATE
    elif trial.has_micro_statistics:
        report.cause = MICRO
    elif mixes_samples(trial, allowed, in_order.is_stateful):
        report.cause = MIXING
    return report
