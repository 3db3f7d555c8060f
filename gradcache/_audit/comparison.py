"""Turns trials into findings: a layout for each output and a rule for all state, or a fault."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache._audit import messages
from gradcache._audit.messages import RefusedByAudit
from gradcache._audit.probe import Attempts, Place, Probe
from gradcache._audit.samples import Collated, Source
from gradcache._audit.trials import Fit, Trial, fit_output, is_blank, scale_error, state_error
from gradcache._cache.layout import Layout
from gradcache._cache.outputs import differences, is_within
from gradcache._cache.replay_check import CAUSES
from gradcache._compat import is_persistent
from gradcache._precision import LIMITS, distance
from gradcache._state.buffers import Slot
from gradcache._state.moving import Rule

_SURE = 30  # A distance this many times the limit for rounding needs no second look.
_SCALE = 0.02  # The most that rounding to 16 bits changes the scale of an output.


@dataclass
class Findings:
    """What the audit has found. It holds no tensor and no module."""

    layouts: dict[str, list[Layout]] = field(default_factory=dict)  # Those that fit each output.
    dims: dict[str, int] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # Why each part cannot be joined.
    blank: set[str] = field(default_factory=set)  # The outputs in which the samples did not differ.
    rules: dict[Slot, Rule] = field(default_factory=dict)
    activations: set[Place] = field(default_factory=set)  # Left behind, and depend on the samples.
    norms: dict[Any, bool] = field(
        default_factory=dict
    )  # Whether each BatchNorm call sees samples.
    sample_dim: int = 0
    samples: int = 0  # How many it rests on.
    error: float = 0.0  # The largest distance that passed for rounding.
    untrims: bool = False
    mixes: bool = False  # Whether a sample was seen to affect another's output.
    has_choices: bool = False  # Whether the data decide what it does, as in a top-k or a mask.
    is_repeatable: bool = False  # Whether two equal calls gave equal bits.
    is_linear: bool | None = None  # Whether its backward pass is, if that was measured.
    is_random: bool = False  # Whether some fault may be due to draws that could not be held.
    is_doubtful: bool = False  # Whether more precision could change these findings.

    @property
    def has_rows_first(self) -> bool:
        return {x[0].dim for x in self.layouts.values() if x[0].kind == "rows"} == {0}


class Unrepeatable(RefusedByAudit):
    """Two equal calls of the model gave different outputs."""


class Comparison:
    """Compares the pieces with the whole in all of `trials` at once."""

    def __init__(self, probe: Probe, source: Source, trials: list[Trial]) -> None:
        self._probe, self._source, self._trials = probe, source, trials
        self._modules, self._found = probe.tower.modules, Findings(sample_dim=source.dim)
        self._limits = max(result.limits for trial in trials for result in trial.results)
        self._has_choices = any(trial.whole.seen.has_choices for trial in trials)
        self._limit = self._limits.choices if self._has_choices else self._limits.outputs
        if probe.dtype == torch.float64:  # Less than this is below the model's own rounding.
            self._limit *= 10

    def findings(self) -> Findings:
        found, is_exact = self._found, self._probe.options.state == "exact"
        if is_exact:
            self._choose_rules()
        for trial in self._trials:
            self._compare_structure(trial)
        for name, item in self._trials[0].whole.outputs.items():
            is_everywhere = all(name in trial.whole.outputs for trial in self._trials)
            is_open = is_everywhere and not any(is_within(name, part) for part in found.faults)
            if is_open and isinstance(item, Tensor):
                self._compare_output(name)
        self._require_masks()
        for trial in self._trials:
            whole, *pieces = (result.left for result in trial.results)
            varied = (p for p, x in whole.items() if any(x != each.get(p, x) for each in pieces))
            found.activations.update(varied)
            self._compare_batch_norm(trial)
        if is_exact:
            self._compare_state()
        rows = (fits[0].per_sample for fits in found.layouts.values() if fits[0].kind == "rows")
        found.has_choices = self._has_choices or any(x is None or x % 1 for x in rows)
        return found

    def _is_rounding(self, error: float, limit: float | None = None) -> bool:
        limit = self._limit if limit is None else limit
        if self._limits > LIMITS[torch.float64] and error > LIMITS[torch.float32].outputs / 10:
            self._found.is_doubtful |= self._has_choices or error < _SURE * limit
        self._found.error = max(self._found.error, error if error <= limit else 0)
        return error <= limit

    def _compare_structure(self, trial: Trial) -> None:
        """Compare everything but the tensors' values."""
        for piece in trial.pieces:
            for part, _ in differences(piece.structure, trial.whole.structure, self._probe.name):
                counts = (sum(is_within(x, part) for x in each.outputs) for each in trial.results)
                self._misfit(part, trial, [f"{count} items" for count in counts])
        for name in trial.whole.outputs:
            items = [result.outputs.get(name) for result in trial.results]
            if len({x.dim() if isinstance(x, Tensor) else repr(x) for x in items}) > 1:
                self._misfit(name, trial, list(map(_describe, items)))

    def _misfit(self, part: str, trial: Trial, found: list[str]) -> None:
        if not any(is_within(part, other) for other in self._found.faults):
            self._fault(part, messages.SHAPES, trial, found=found, total=sum(trial.counts))

    def _compare_output(self, name: str) -> None:
        trials, found = self._trials, self._found
        if (fit := fit_output(name, trials, min(self._limits.outputs, 1e-3))) is None:
            trial = next((each for each in trials if not fit_output(name, [each], 0)), trials[-1])
            return self._misfit(name, trial, [_describe(x.outputs[name]) for x in trial.results])
        layout, whole = fit.layouts[0], fit.trial.whole.outputs[name]
        is_rounded = whole.is_floating_point() or whole.is_complex() or self._has_choices
        is_equal = self._is_rounding(fit.error, None if is_rounded else 0)
        if is_equal and fit.error and self._limits > LIMITS[torch.float32]:
            # The model could not run in more precision, so look for what rounding cannot do.
            is_scaled = scale_error(name, layout, fit.trial) > _SCALE * (1 + 4 * self._has_choices)
            is_equal = not (is_scaled or self._mixes(name, layout, trials[0], needs_proof=True))
        if not is_equal:
            return self._explain(name, fit)
        if layout.is_shared and not self._probe.in_lockstep:  # It may be a sum too, if it is zero.
            fit.layouts.reverse()  # No weight is zero now, so that is likely a sum of no terms.
        found.layouts[name], found.dims[name] = fit.layouts, whole.dim()
        is_feature = name in trials[0].whole.trainable or not whole.numel()
        if layout.kind == "rows" and is_feature and is_blank(name, trials):
            found.blank.add(name)

    def _explain(self, name: str, fit: Fit) -> None:
        trial, layout = fit.trial, fit.layouts[0]
        again = self._probe.call(partial(trial.sample.whole, *trial.sides)).outputs.get(name)
        if again is None or distance(again, trial.whole.outputs[name]) > min(fit.error, 1) / 4:
            raise Unrepeatable(
                f"A replay would not repeat its first pass: {name} differs between two equal calls "
                f"of the model. {messages.END} {CAUSES}"
            )
        tried = [trial] if trial is self._trials[0] else [trial, self._trials[0]]
        if any(self._mixes(name, layout, each, needs_proof=trial.is_random) for each in tried):
            message, self._found.mixes = messages.MIXING, True
        elif trial.is_random:
            message, self._found.is_random = messages.RANDOM, True
        else:
            message = messages.VALUES if layout.kind == "rows" else messages.REDUCTION
        self._fault(name, message, trial, distance=min(fit.error, 1))

    def _mixes(self, name: str, layout: Layout, trial: Trial, needs_proof: bool) -> bool:
        """Whether one piece's rows change when the other piece is replaced.

        That is proof if every operation had the same shapes and made no choice, so rounded alike.
        """
        whole, call = trial.whole.outputs[name], self._probe.call
        for side in (0, 1) if layout.kind == "rows" and trial.sides == (0, 1) else ():
            other = Attempts().run(call, partial(trial.sample.whole, side, side))
            if not other or getattr(other.outputs.get(name), "shape", None) != whole.shape:
                continue
            is_sharp = other.seen.shapes == trial.whole.seen.shapes and not self._has_choices
            ours, theirs = (
                trial.parts(name, layout, x)[side] for x in (whole, other.outputs[name])
            )
            if distance(ours, theirs) > min(self._limit, 1e-4) and (is_sharp or not needs_proof):
                return distance(call(partial(trial.sample.whole, 0, 1)).outputs[name], whole) == 0
        return False

    def _require_masks(self) -> None:
        """Zeros may stand in for the features of padding only if the loss can tell where it is."""
        layouts, trial = {name: x[0] for name, x in self._found.layouts.items()}, self._trials[-1]
        masks = {
            trial.whole.outputs[name].shape
            for name, layout in layouts.items()
            if not (
                layout.padding is None or layout.is_placeholder or name in trial.whole.trainable
            )
            if layout.padding != 1 or not trial.whole.outputs[name].all()
        }
        for name in [name for name, layout in layouts.items() if layout.is_placeholder]:
            whole = trial.whole.outputs[name]
            is_feature = whole.is_floating_point() or whole.is_complex()
            is_flat = layouts[name].is_flat
            has_mask = (
                len(whole) in map(torch.Size.numel, masks) if is_flat else whole.shape[:2] in masks
            )
            if not (is_feature and has_mask):
                self._fault(name, messages.PADDING, trial)

    def _compare_batch_norm(self, trial: Trial) -> None:
        """Pooling the pieces' inputs to each BatchNorm call must give the whole's."""
        whole, *pieces = (result.seen.statistics for result in trial.results)
        for call in {**whole, **pieces[0], **pieces[1]}:
            (layer, channels, _), parts = call, [piece[call] for piece in pieces if call in piece]
            is_pooled = bool(parts) and call in whole
            if is_pooled:
                size, expected = sum(part.size for part in parts), whole[call]
                is_constant = len(parts) == 2 and all(x.size == expected.size for x in parts)
                self._found.norms[call] = not is_constant
                pooled = torch.stack([part.moments * (part.size / size) for part in parts]).sum(0)
                error = (
                    distance(pooled, expected.moments)
                    if is_constant or size == expected.size
                    else 1
                )
                is_pooled = self._is_rounding(error)
            elif layer is None:
                continue  # Such a call may be an instance norm, whose channels grow with the rows.
            if not is_pooled and self._probe.options.pools_statistics and not trial.is_random:
                self._fault(self._probe.name, messages.BATCH_NORM, trial, channels=channels)

    def _choose_rules(self) -> None:
        """Afterwards, each trial's second piece has started from the state that a step gives it."""
        apart, rules = self._trials, self._found.rules
        changes = [each for x in apart for result in x.results for each in result.state.items()]
        self._resized = {slot for slot, x in changes if x.shape is not None and not slot.is_grad}
        for slot in {slot for slot, _ in changes} - self._resized:
            mean = state_error(slot, "mean", apart)
            if state_error(slot, "equal", apart) == 0 and not (
                self._probe.is_thorough and mean == 0
            ):
                rules[slot] = "equal"
            elif mean <= min(self._limits.outputs, 1e-3):
                rules[slot] = "mean"
        if unclear := {slot for slot, _ in changes} - rules.keys():
            self._trials = self._continued(apart)
        for slot in unclear:  # Rounding of the state itself may blur a small change.
            is_mean = state_error(slot, "mean", apart) < state_error(slot, "order", self._trials)
            is_mean &= state_error(slot, "mean", apart, with_rounding=True) <= self._limits.choices
            rules[slot] = "mean" if is_mean and slot not in self._resized else "order"
        if any(rules[slot] == "mean" for slot in unclear):
            self._trials = self._continued(apart) if "order" in rules.values() else apart

    def _continued(self, trials: list[Trial]) -> list[Trial]:
        rewound = [slot for slot, rule in self._found.rules.items() if rule != "order"]
        continued = []
        for trial in trials:
            first, second = (partial(trial.sample.piece, side) for side in trial.sides)
            later = self._probe.call(second, after=first, rewound=rewound)
            continued.append(replace(trial, pieces=(trial.pieces[0], later)))
        return continued

    def _compare_state(self) -> None:
        trials, found = self._trials, self._found
        # split(tokens=...) sorts the samples, so their order must not matter.
        swapped = (x for x in trials if x.sides == (1, 0) and self._source.batches[0].origins)
        unsorted = [
            replace(trial, whole=next(x.whole for x in trials if x.sample is trial.sample))
            for trial in swapped
        ]
        for slot, rule in sorted(found.rules.items()):
            if slot in self._resized and not is_persistent(self._modules[slot.module], slot.name):
                # What is not saved, and grows with the inputs, is a cache or an activation.
                found.activations.add(self._probe.place_of(slot))
                continue
            for message, among in ((messages.STATE, trials), (messages.SORTED, unsorted)):
                if not self._is_rounding(state_error(slot, rule, among, with_rounding=True)):
                    found.is_random |= trials[0].is_random
                    text = f"{message.format(name=slot.describe(self._modules))} {messages.END}"
                    found.faults.setdefault(self._probe.name, text)

    def _fault(self, part: str, message: str, trial: Trial, **values: Any) -> None:
        probe, whole = self._probe, trial.whole
        names = ", ".join(f"`{slot.describe(self._modules)}`" for slot in sorted(whole.state)[:3])
        is_padded = len({tuple(x[1:] for x in result.shapes) for result in trial.results}) > 1
        finding, _, advice = message.format(name=part, **values).partition(". ")
        is_vague = message in (messages.MIXING, messages.VALUES, messages.BATCH_NORM)
        sentences = {
            f"{finding}.": True,
            messages.ALSO_STATE.format(names=names): names and probe.options.state == "exact",
            messages.ALSO_ATTRIBUTE: is_vague and whole.changes_attributes,
            messages.ALSO_PADDING: is_vague and is_padded,
            messages.ALSO_DRAWS: is_vague and probe.has_drawn,
            advice: True,
            messages.ALSO_COLLATOR: is_vague and isinstance(self._source, Collated),
            probe.tower.reader.doubt or "": probe.tower.reader.doubt,
            messages.END: True,
            messages.ON_PURPOSE: message not in (messages.BATCH_NORM, messages.RANDOM),
        }
        self._found.faults.setdefault(part, " ".join(x for x in sentences if sentences[x]))
        self._found.layouts.pop(part, None)


def _describe(item: Any) -> str:
    return f"shape {tuple(item.shape)}" if isinstance(item, Tensor) else f"the value {item!r:.20}"
