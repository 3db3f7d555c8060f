"""The experiment: the model on two pieces against the model on both, under the right conditions.

Two calls of different shapes round differently, and a flipped ReLU or routing choice can magnify
that. So the calls compute in float32 at least, and a small distance is settled in float64.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from gradcache._audit.comparison import Comparison, Findings, Unrepeatable
from gradcache._audit.draws import LEVELS
from gradcache._audit.gradients import gradient_fault
from gradcache._audit.messages import CannotAudit
from gradcache._audit.probe import Attempts, Probe
from gradcache._audit.samples import Collated, Concatenated, Pair, Sample, Source, readings
from gradcache._audit.trials import Trial


def search(probe: Probe, pairs: list[Pair]) -> Findings:
    """Where it is not known how the micro-batches were cut, the outputs must bear that out."""
    reader, attempts = probe.tower.reader, Attempts()
    batches = [batch for batch in reader.batches if not batch.is_released]

    def run(source: Source) -> Findings | None:
        findings = attempts.run(lambda: Experiment(probe, source, pairs, probe.room).findings())
        if probe.room < 2 and (findings is None or findings.faults):  # It may need more rows.
            return attempts.run(lambda: Experiment(probe, source, pairs, 2).findings())
        return findings

    if reader.collation is not None:
        collated = Collated(batches, reader.collation)
        is_known = attempts.run(
            collated.fetch, [x for pair in pairs for x in pair], probe.state.random
        )
        # If its draws cannot be held still, the micro-batches may do without the collator.
        may_cut = is_known and collated.has_one_row_each(pairs[0][0])
        with suppress(*[Unrepeatable] * bool(may_cut)):
            if is_known and (findings := run(collated)) and not (findings.is_random and may_cut):
                return findings
    first = None
    is_cut = (reader.is_in_order and not reader.collation) or bool(batches[0].origins)
    for source in readings(batches, is_cut):
        if first and isinstance(source, Concatenated):
            continue
        if (findings := run(source)) is None:
            continue
        is_clean = not findings.faults if source.dim else probe.name not in findings.faults
        if is_clean and findings.has_rows_first and source.dim and first and not first.faults:
            raise CannotAudit("its samples could be on dimension 0 or 1 of the input")
        if not source.is_guess or (is_clean and findings.has_rows_first):
            return findings
        constant = (any(x.is_shared for x in fits) for fits in findings.layouts.values())
        grows = findings.faults or not all(constant)
        first = first or (findings if source.dim == 0 and grows else None)
    if first is None:
        raise CannotAudit(attempts.reason)
    return first


class Experiment:
    """Tries `pairs` of whole micro-batches, and a few of their samples with a backward pass.

    No call gets more rows than `room` micro-batches have.
    """

    def __init__(self, probe: Probe, source: Source, pairs: Sequence[Pair], room: float) -> None:
        self._probe, self._source, self._pairs = probe, source, pairs
        self._rows = max(source.count(batch) for pair in pairs for batch in pair)
        self._few, self._samples = (
            source.few(pairs[0]),
            [source.in_full(pair, room) for pair in pairs],
        )
        if self._few.sizes == self._samples[0].sizes:
            self._few = self._samples[0]
        elif min(self._few.sizes) > 1:  # A model need not work on single rows.
            self._samples.insert(0, self._few)
        self._trims = True

    def findings(self) -> Findings:
        probe = self._probe
        probe.sample_dim, probe.in_eval_mode = self._source.dim, False
        findings = self._with_all_draws()
        if findings.faults and any(sample.untrimmed for sample in self._samples):
            self._trims = False
            if (other := self._with_all_draws()).faults != findings.faults:
                findings = replace(other, untrims=other.faults.keys() != findings.faults.keys())
            self._trims = not findings.untrims
        # A sharded model's backward pass would reduce into the real gradients.
        if probe.name not in findings.faults and probe.tower.is_training and not probe.in_lockstep:
            self._compare_gradients(findings)
        return findings

    def _with_all_draws(self) -> Findings:
        """Random branches are taken both ways. Draws that cannot be held are switched off."""
        probe, found, attempts = self._probe, dict[float | None, Findings](), Attempts()
        held: list[float | None] = []
        for probe.level in (*LEVELS, None):
            if probe.level is None and found:
                break
            # The model may fail on a constant, as one does that inverts a random matrix.
            if findings := attempts.run(self._in_enough_precision, self._samples):
                found[probe.level] = findings
                held += [probe.level] * (not findings.is_random)
            if not probe.has_drawn:
                break
        if not found:
            raise CannotAudit(attempts.reason)
        probe.level = level = next(iter(held or found))
        findings = found[level]
        if not held and not findings.mixes:
            with probe.using(in_eval_mode=True):
                resting = attempts.run(self._in_enough_precision, self._samples)
            if resting and not resting.is_random:
                probe.in_eval_mode = True  # For the gradient too.
                return resting
        for other in (found[level] for level in held[1:]):
            findings.faults = other.faults | findings.faults
            findings.rules = other.rules | findings.rules
        return findings

    def _in_enough_precision(self, samples: list[Sample]) -> Findings:
        probe, findings = self._probe, None
        may_fail = (
            not probe.in_lockstep
        )  # If a sharded model failed on one rank, others would wait.
        if may_fail and probe.is_half:
            probe.dtype = torch.float32
            with suppress(CannotAudit):
                findings = self._compare(samples)
        if findings is None:
            probe.dtype = None
            findings = self._compare(samples)
        if may_fail and findings.is_doubtful:
            with probe.using(dtype=torch.float64), suppress(CannotAudit, Unrepeatable):
                return self._compare(samples, least=findings.samples)
        return findings

    def _try(self, sample: Sample) -> Trial:
        return Trial.of(sample if self._trims else sample.without_trimming(), self._probe)

    def _compare(self, samples: list[Sample], least: int = 1) -> Findings:
        """A sample on which the model fails is left out, as long as `least` of them work."""
        probe, attempts = self._probe, Attempts()
        trials = [trial for sample in samples if (trial := attempts.run(self._try, sample))]
        if not (trials or probe.in_lockstep or self._few in samples):
            trials = list(filter(None, [attempts.run(self._try, self._few)]))
        if (count := len(trials)) < least:
            raise CannotAudit(attempts.reason)
        last = trials[-1]
        if any(trial.whole.state for trial in trials) and not probe.in_lockstep:
            uneven = attempts.run(lambda: self._try(self._source.uneven(self._pairs[0])))
            trials += [uneven] if uneven and uneven.has_one_form else []
        findings = Comparison(probe, self._source, trials).findings()
        # One order of the pieces can fit by chance: a maximum as a sum, or rows that are sorted.
        layouts = [fits[0] for fits in findings.layouts.values()]
        is_ordered = last.whole.seen.has_choices or "order" in findings.rules.values()
        is_ordered |= any(each.kind == "rows" and each.per_sample is None for each in layouts)
        orders = [(last, (1, 0))] * is_ordered
        if any(layout.kind == "sum" for layout in layouts):
            orders += [(trial, (side, side)) for trial in trials[:count] for side in (0, 1)]
        if orders and probe.name not in findings.faults:
            trials += filter(None, (attempts.run(x.reordered, probe, sides) for x, sides in orders))
            findings = Comparison(probe, self._source, trials).findings()
        self._first = trials[0]
        return replace(findings, samples=count)

    def _compare_gradients(self, findings: Findings) -> None:
        """A finding must show on two samples, because rounding may have flipped a ReLU."""
        probe, pair, fault = self._probe, self._pairs[-1][::-1], None
        other = self._source.few(pair) if self._rows >= 4 else self._samples[0]
        for sample in (self._few, other):
            attempts, is_known = Attempts(), sample is self._first.sample and not probe.has_drawn
            trial = self._first if is_known else attempts.run(self._try, sample)
            found = trial and attempts.run(
                gradient_fault, probe, trial, findings, self._rows, fault
            )
            if found == "":
                return
            fault = found or fault
        if fault:
            findings.faults[probe.name] = fault
        else:  # The samples had no gradient to compare.
            findings.blank |= self._first.whole.trainable & findings.layouts.keys()
