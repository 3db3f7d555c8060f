"""Tests that the gradient of a few samples in one call is the sum of their gradients in two."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradcache._audit import messages
from gradcache._audit.comparison import Findings
from gradcache._audit.probe import Make, Probe
from gradcache._audit.trials import Trial, has_shapes_for, is_blank
from gradcache._cache.layout import Layout
from gradcache._precision import distance

_FEW_VALUES = 2**16  # A graph of this many values fits anywhere.
_ONE_WEIGHT = 0.2  # The relative error in a single weight's gradient that counts as a fault.
Grads = dict[str, Tensor]  # For each output.


def gradient_fault(
    probe: Probe, trial: Trial, findings: Findings, rows: int, suspicion: str | None
) -> str | None:
    """What is wrong, or "" if nothing is. None if this trial cannot tell.

    Only a `suspicion` calls for a graph that is larger than that of a micro-batch of `rows`.
    """
    names = sorted(trial.whole.trainable & findings.layouts.keys())
    if not names:
        return ""
    is_fit = all(has_shapes_for(findings.layouts[name][0], name, trial) for name in names)
    if not (is_fit and trial.has_one_form):
        return None
    sample = trial.sample
    makers = partial(sample.piece, 0), partial(sample.piece, 1), partial(sample.whole, 0, 1)
    for name in names:
        if {layout.kind for layout in findings.layouts[name]} == {"sum", "shared"}:
            _tell_sum_from_constant(probe, makers, trial.whole.outputs[name], name, findings)
    shares = _shares(trial, findings, names)
    is_small = sum(shape.numel() for shape in trial.whole.seen.shapes) <= _FEW_VALUES
    # A graph in float32 is twice as large, and would hold a copy of 16-bit weights.
    has_room = is_small or 2 * sum(sample.sizes) <= rows
    if probe.precision.has_half_weights:
        has_room &= sum(weight.numel() for weight in probe.state.weights) <= _FEW_VALUES

    def gradient(index: int, scale: float = 1) -> Tensor:
        grads = {name: grad * scale for name, grad in shares[index].items()}
        return probe.call(makers[index], grads).gradient / scale

    with probe.using(dtype=probe.dtype if has_room else None):
        first = probe.call(makers[0], shares[0])
        limit, left = first.limits.gradients, first.gradient
        apart = _python_state_error(probe, makers[0], shares[0]) if first.changes_attributes else 0
        if apart > 2 * first.limits.replay:
            return f"{messages.PYTHON_STATE.format(distance=apart)} {messages.END}"
        # A loss that the backward pass attaches would drown in a gradient of ordinary size. Powers
        # of two scale without rounding, but float16 would underflow.
        small = 2.0 ** (-8 if torch.float16 in first.seen.dtypes else -30)
        again = probe.call(makers[0], {name: grad * small for name, grad in shares[0].items()})
        findings.is_repeatable = all(
            distance(first.outputs[x], again.outputs[x]) == 0 for x in names
        )
        is_linear = distance(again.gradient / small, left) <= limit / 4
        if left.any():
            findings.is_linear = is_linear and findings.is_linear is not False
        if sum(sample.sizes) > rows and is_linear and not (is_small or suspicion):
            return ""
        right, whole = gradient(1), gradient(2)
        apart = distance(left + right, whole, float(left.norm()))
        if not is_linear:
            summed = again.gradient / small + gradient(1, small)
            apart = max(apart, distance(summed, gradient(2, small)))
    # One weight's fault may be lost among the others. It must show again in float64, because
    # rounding can move one weight's gradient far. 16-bit weights leave no room for that.
    floor = first.limits.outputs
    is_suspect = apart <= limit and _worst_weight(left + right, whole, floor) > _ONE_WEIGHT
    if is_suspect and not probe.precision.has_half_weights:
        with probe.using(dtype=torch.float64):
            alone = _worst_weight(gradient(0) + gradient(1), gradient(2), floor)
        apart, limit = alone, _ONE_WEIGHT
    if apart > limit:
        message = messages.BACKWARD.format(distance=min(apart, 1))
        return f"{message} {messages.END} {messages.ON_PURPOSE}"
    is_shared = all(findings.layouts[name][0].is_shared for name in names)
    is_telling = left.any() and right.any() and not all(is_blank(x, [trial]) for x in names)
    # What is not linear is rarely a sum, so it is tried on more samples.
    return "" if is_linear and (is_shared or is_telling) else None


def _worst_weight(found: Tensor, expected: Tensor, floor: float) -> float:
    """The largest distance for one weight, where each counts as at least `floor` of them all."""
    sizes = torch.maximum(found.norm(dim=1), expected.norm(dim=1))
    errors = (found - expected).norm(dim=1) / sizes.clamp(min=floor * float(sizes.norm()))
    return max(errors.nan_to_num(0, 0, 0).tolist(), default=0.0)


def _tell_sum_from_constant(
    probe: Probe, makers: Sequence[Make], output: Tensor, name: str, findings: Findings
) -> None:
    """An output of zero fits both, as a new bias does. Its gradient fits only one."""
    grads = {name: torch.ones_like(output)}
    left, right, whole = (probe.call(make, grads).gradient for make in makers)
    if whole.any():
        is_sum = distance(left + right, whole) < distance(left, whole)
        findings.layouts[name] = [Layout("sum" if is_sum else "shared")]


def _shares(trial: Trial, findings: Findings, names: list[str]) -> tuple[Grads, Grads, Grads]:
    """Each piece's share of one random gradient, as a step would give it, and that gradient."""
    left, right, both = {}, {}, {}
    generator = torch.Generator().manual_seed(0)
    for name in names:
        layout, (whole, pieces) = findings.layouts[name][0], trial.outputs(name)
        both[name] = grad = torch.randn(whole.shape, generator=generator, device="cpu").to(whole)
        left[name], right[name] = parts = trial.parts(name, layout, grad)
        if layout.is_shared:
            right[name] = torch.zeros_like(grad)
        elif layout.kind == "rows" and whole.numel() > sum(map(Tensor.numel, pieces)):
            ((_, width),) = replace(layout, counts=[sum(trial.counts)]).sizes([whole.shape])
            both[name] = replace(layout, counts=trial.counts, width=width, padding=0).join(parts)
    return left, right, both


def _python_state_error(probe: Probe, make: Make, grads: Grads) -> float:
    """The replay check sees outputs only, and a layer of zeros can hide a change from it."""
    with probe.using(level=None), suppress(RuntimeError):  # Real draws may change the shapes.
        first, again = (probe.call(make, grads).gradient for _ in range(2))
        replay = probe.call(make, grads, after=make, rewound=probe.written).gradient
        return distance(replay, first) - 4 * distance(again, first)
    return 0.0
