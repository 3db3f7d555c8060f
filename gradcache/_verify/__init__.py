"""`verify`: run `step` and plain autograd side by side, and explain any difference."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradcache._arguments import Arguments
from gradcache._errors import GradCacheError, InexactError, NonFiniteError
from gradcache._options import Models, Options
from gradcache._precision import tolerance
from gradcache._ranks.communicator import alone
from gradcache._verify.draws import FixedDraws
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
    "function that clips, normalises or adds noise to an activation's gradient, or reads a counter."
)
FORWARD = (
    "the joined outputs are not the full batch's output. Look for several views stacked along "
    "dimension 0 (return them as a tuple), a result that depends on the number of rows, a loss "
    "that reads the model's attributes, or Python state that each forward changes."
)
QUIET = "Random layers were switched off, and other draws fixed, for this comparison."
STOPPED = (
    "A stop-gradient, such as `.detach()`, also differs from finite differences, and is no fault."
)
NOT_FULL = (
    "Not compared with one call on the full batch: the micro-batches cannot be joined, or the "
    "model is random or stateful even in eval mode. Such a comparison sees more."
)
STATE = "the replay differs from the first pass. Look for Python state that each forward changes."


def verify(
    model: Models, batches: Iterable[Any], loss_fn: Callable[..., Tensor], **options: Any
) -> Report:
    """Compare `step` with plain autograd, on a batch small enough for plain autograd.

    Takes `step`'s arguments. Weights, gradients, buffers and random state are left as they were.
    Both sides run again in float64 where the model allows it, which tells rounding from a fault.
    It involves no other rank.

    Returns:
        A report. `.ok` is the verdict; printing it lists every parameter and buffer.

    >>> from gradcache import split
    >>> batches = split(torch.randn(8, 4), 2)
    >>> verify(torch.nn.Linear(4, 3), batches, lambda z: (z @ z.T).logsumexp(1).mean()).ok
    True
    """
    arguments = Arguments(model, batches, loss_fn, Options.of(options))
    with alone(), arguments.explaining_slips():
        return _verify(Trial(arguments))


def _verify(trial: Trial) -> Report:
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
            f"than {report.allowed:.0e} would pass for rounding, and rounding may pass for a "
            "fault. If this device has no float64, verify a copy of the model on the CPU."
        )
        return report
    precise.as_given = report.errors
    return precise


def _judge(trial: Trial, allowed: float) -> Report:
    if trial.dtypes <= {torch.float64, torch.complex128}:
        allowed = FLOAT64_TOLERANCE
    if (report := _against_full_batch(trial, allowed)) is not None:
        return report

    if trial.has_pooled_statistics:
        return _judge_random_with_batch_norm(trial, allowed)

    in_order = trial.in_order()
    report = Report(IN_ORDER, compare(trial.step(), in_order), allowed)
    if report.faults:
        report.cause = STATE
        return report
    # That reference shares the micro-batches, so it cannot show what cutting the batch changes.
    quiet = _without_randomness(trial, allowed)
    if quiet is not None and not quiet.ok:
        quiet.notes.append(QUIET)
        return quiet
    if trial.has_micro_statistics:
        report.cause = MICRO
    elif mixes_samples(trial, allowed, in_order.is_stateful):
        report.cause = MIXING
    if quiet is None:
        report.notes.append(NOT_FULL)
    return report


def _judge_random_with_batch_norm(trial: Trial, allowed: float) -> Report:
    """Here plain autograd has no way to draw the same masks and pool the statistics too."""
    trial.step()  # It may refuse.
    report = _without_randomness(trial, allowed)
    if report is not None:
        report.notes.append(QUIET)
        return report
    report = Report(
        "finite differences of its own loss", {"slope": trial.slope_error()}, allowed**0.5
    )
    report.notes.append(NOT_FULL)
    if report.faults:
        report.cause = BACKWARD
        report.notes.append(STOPPED)
    elif mixes_samples(trial, allowed, is_stateful=True):
        report.cause = MIXING
    return report


def _without_randomness(trial: Trial, allowed: float) -> Report | None:
    with trial.without_dropout():
        report = _against_full_batch(trial, allowed)
        if report is None:
            with suppress(RuntimeError), FixedDraws():  # A constant matrix has no inverse, say.
                report = _against_full_batch(trial, allowed)
    return report


def _against_full_batch(trial: Trial, allowed: float) -> Report | None:
    """None if one call on the full batch is impossible, or would differ by design."""
    full = trial.full_batch()
    if full is None or full.is_random or full.is_stateful or not full.loss.isfinite().all():
        return None
    report = Report(FULL, compare(trial.step(), full), allowed)
    if not report.faults:
        return report
    if trial.has_micro_statistics:
        report.cause = MICRO
    elif mixes_samples(trial, allowed, is_stateful=False):
        report.cause = MIXING
    else:
        report.cause = BACKWARD if report.errors["loss"] <= allowed else FORWARD
    return report
