"""The audit: it measures, now and then, that micro-batches add up to the full batch.

`experiment` calls the model on two pieces and on both together, through a `probe`. `comparison`
finds the rules that turn the first results into the second: how each output is joined, and how
each tensor of state moves. If there is no such rule, the step is refused. This module decides when
the experiment runs and on which micro-batches, and applies what is on `record`.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from torch import nn

from gradcache import _tree
from gradcache._audit import messages
from gradcache._audit.comparison import Findings, Unrepeatable
from gradcache._audit.deterministic import without_zero_weights
from gradcache._audit.experiment import search
from gradcache._audit.messages import CannotAudit, RefusedByAudit
from gradcache._audit.probe import Place, Probe
from gradcache._audit.record import Record, Records
from gradcache._audit.samples import Pair, private_copy
from gradcache._cache.cache import Cache
from gradcache._cache.cached_output import CachedOutput
from gradcache._cache.joining import Joining
from gradcache._cache.layout import Layout
from gradcache._compat import BatchNorm
from gradcache._errors import StartOver, warn_once
from gradcache._inputs.left_padding import LeftPadded
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._options import Options
from gradcache._precision import Precision, distance
from gradcache._reachable import Reachable
from gradcache._state.buffers import Slot
from gradcache._state.weights import WeightWatch
from gradcache._tower import Tower

__all__ = ["Audit", "Records"]

_MOST_RETRIALS = 3  # With other micro-batches, after an audit that has left a doubt.
_remembered = Records()


class Audit:
    """One tower's audit in one step. On most steps it only recalls its findings.

    `records` takes the place of what earlier steps have found. A dry run is undone, so it only
    needs to know which weights the forward writes to.
    """

    def __init__(
        self,
        cache: Cache,
        precision: Precision,
        weights: WeightWatch,
        kept: KeptGraphs,
        options: Options,
        records: Records | None,
        is_dry_run: bool,
    ) -> None:
        self._cache, self._precision, self._weights = cache, precision, weights
        self._records = _remembered if records is None else records
        self._kept, self._options, self._is_dry_run = kept, options, is_dry_run
        self._is_enabled, self._is_recalled, self.has_run = options.check, False, False
        self.record, self.layouts, self.activations = Record(), dict[str, Layout](), set[Place]()

    def _recall(self, tower: Tower, *more: Hashable) -> Record:
        options, reader = self._options, tower.reader
        collate = reader.collation and reader.collation.collate
        known = options.pools_statistics, options.state, reader.is_in_order, _code_of(collate)
        name = self._cache.name  # One model may serve as several towers.
        return self._records.find(tower.encoder, tower.batches[0], name, *known, *more)

    def before_first_pass(self, tower: Tower) -> None:
        """Pack left-padded text again without its padding, if that is shown to change nothing."""
        if self._is_dry_run or not tower.reader.has_left_padding:
            return
        refused = self._recall(tower, "as given").tried  # The ways that have changed the result.
        if len(refused) == 2 or (batch := LeftPadded.of(tower.reader)) is None:
            return
        numbered = None if tower.ranks.in_lockstep else batch.with_positions()
        for way, each in enumerate((batch, numbered)):
            if each is not None and way not in refused:
                given = tower.reader.switch_to(each.repacked())
                if self._may_trim_left(tower, each.trimmed):
                    return
                tower.reader.switch_to(given)
                list(tower.reader.read())
            refused[way] = 0

    def _may_trim_left(self, tower: Tower, kind: Hashable) -> bool:
        """A loss may read padded positions on the left, so their values must be known."""
        batches = list(tower.reader.read())
        self.record = record = self._recall(tower, kind)
        with suppress(RefusedByAudit):  # If trimming is not the cause, the refusal comes again.
            self._audit_if_due(tower, batches)
            findings = record.findings or Findings(untrims=True)
            is_double = all(weight.dtype == torch.float64 for weight in tower.state.weights)
            objections = (
                findings.untrims,
                any(fits[0].is_placeholder for fits in findings.layouts.values()),
                findings.error > (1e-11 if is_double else 0.05),  # As rotary tables in float32 are.
                # The rest depend on which rows share a micro-batch, or on what the loss reads.
                record.written,
                findings.norms and not self._options.pools_statistics,
                findings.faults and not self._is_enabled,
            )
            if not any(objections):
                self._is_recalled = self._is_enabled = True
                return True
        self.record, self.has_run = Record(), False
        return False

    def on_arrival(self, tower: Tower, arrived: Sequence[MicroBatch]) -> None:
        if not (self._is_enabled or self._is_dry_run):
            return
        if not self._is_recalled:
            self.record, self._is_recalled = self._recall(tower), True
        record = self.record
        if arrived[0].index <= 1:
            if self._is_enabled and _is_in_pieces(tower):
                self._audit_if_due(tower, tower.batches)
            elif record.written is None:  # No call may write to a weight that has no copy.
                with suppress(CannotAudit):
                    self._probe(tower)
            if record.written is None:  # It is not known what the model draws from.
                tower.random.claim_all()
            self._apply(tower)
        for batch in arrived if record.findings and record.findings.untrims else ():
            batch.untrim()

    def _apply(self, tower: Tower) -> None:
        record, modules = self.record, tower.modules
        tower.random.spared -= record.generators
        written = (slot.get(modules) for slot in record.written or ())
        tower.state.track(tensor for tensor in written if isinstance(tensor, nn.Parameter))
        if (findings := record.findings) and _is_in_pieces(tower):
            tower.state.moves |= bool(findings.rules)
            tower.rules, tower.sample_dim = findings.rules, findings.sample_dim
            tower.is_linear, tower.written = bool(findings.is_linear), record.written or ()
            tower.constant_norms = {call for call, varies in findings.norms.items() if not varies}
            for name, reason in findings.faults.items():
                self._cache.give_up_on(name, RefusedByAudit(reason))

    def _audit_if_due(self, tower: Tower, batches: Sequence[MicroBatch]) -> None:
        record = self.record
        if record.needs_all_pairs:
            pairs = [(batch, batches[0]) for batch in batches[1:]]
            self._examine(tower, pairs or [(batches[0], batches[0])], is_thorough=True)
            record.needs_all_pairs = False
        untried = list(record.untried(batches))
        pairs = list({frozenset(pair): pair for _, _, pair in untried}.values())
        is_routine = record.is_due and not (self.has_run or pairs)
        if is_routine:
            index = record.audits * 2 % len(batches)
            pairs = [(batches[index], batches[(index + 1) % len(batches)])]
        if pairs:
            self._examine(tower, pairs, is_routine=is_routine)
            untried += record.untried(batches)  # The findings may ask about these very shapes.
            # The first two micro-batches of a loader need not show how it pads.
            is_early = len(batches) == 2 and not (tower.reader.is_in_memory or tower.reader.is_done)
            record.tried |= {x: level for x, level, _ in untried if x != "widths" or not is_early}

    def _examine(
        self, tower: Tower, pairs: list[Pair], is_routine: bool = False, is_thorough: bool = False
    ) -> None:
        record, random, model = self.record, tower.random, tower.encoder.model
        trims, self.has_run = any(batch.trimmed for pair in pairs for batch in pair), True
        try:
            probe, moved = self._probe(tower)
            spared = set(random.spared)
            probe.is_thorough = is_thorough
            with tower.leaving_no_trace():
                tower.start.buffers.restore()
                if self._options.state == "micro" and probe.written:
                    tower.extra_call(
                        private_copy(tower.batches[0])
                    )  # An observer starts from nothing.
                with nullcontext() if probe.in_lockstep else without_zero_weights(model, trims):
                    findings = search(probe, pairs)
            record.generators |= spared - random.spared
        except Unrepeatable:
            if not random.spared:
                raise
            record.generators |= random.spared  # The model may share one with another thread.
            return self._examine(tower, pairs, is_routine, is_thorough)
        except CannotAudit as reason:
            if is_routine and record.findings:
                return record.learn(record.findings, len(pairs), keeps_faults=True)
            raise _not_audited(tower, str(reason)) from None
        if probe.name in findings.faults or (findings.faults and not findings.layouts):
            record.forget()
            raise RefusedByAudit(findings.faults.get(probe.name) or min(findings.faults.values()))
        if self._options.state == "exact":  # More precision may have hidden a change by rounding.
            findings.rules |= {slot: "mean" for slot in moved if slot not in findings.rules}
        record.written = probe.written | (record.written or set())
        record.learn(findings, probe.cost, keeps_faults=not is_routine)

    def _probe(self, tower: Tower) -> tuple[Probe, list[Slot]]:
        """A probe that knows what the model writes to and draws from, and the numbers it moves."""
        record, random = self.record, tower.random
        self._kept.make_room()
        if tower.reader.collation:
            random.track(Reachable(tower.reader.collation.collate).generators)
        probe = Probe(tower, self._cache.name, self._precision, self._options)
        random.spared -= record.generators
        with tower.leaving_no_trace():
            tower.start.buffers.restore()
            if random.spared and record.written is None:
                record.generators |= random.drawn_by(probe.warm_up)
            changes = probe.warm_up().state
        record.written = probe.written | (record.written or set())
        return probe, [slot for slot, x in changes.items() if not x.is_whole and x.shape is None]

    def after_first_pass(self, tower: Tower, ends_were_equal: bool) -> None:
        cache, batches = self._cache, tower.batches
        joining = Joining(cache, tower.reader, partial(_call_for_shapes, tower))
        self._weights.changed_values()
        moved = [
            weight
            for weight in self._weights.written()
            if self._weights.is_watched(weight) and weight not in tower.state.moving_weights
        ]
        if self._is_dry_run:
            self.layouts = {name: _any_layout(cached) for name, cached in cache.tensors.items()}
        elif not (self._is_enabled and _is_in_pieces(tower)):
            self.layouts = joining.layouts(None)
        elif moved and self._options.state == "exact":
            self.record.forget()
            raise RefusedByAudit(messages.LATE_WRITE.format(shape=tuple(moved[0].shape)))
        else:
            findings = self._final_findings(tower, joining)
            self._require_first_pass_to_fit(tower, findings, ends_were_equal)
            self._apply(tower)
            for name, cached in list(cache.tensors.items()):
                if findings.dims.get(name) != len(cached.shapes[0]):
                    reason = f"{name} has another form for the samples that it tried"
                    cache.give_up_on(name, _not_audited(tower, reason))
            self.layouts, self.activations = joining.layouts(findings.layouts), findings.activations
            self.record.count_step(calls=len(batches) * (1 + tower.is_training))
            if findings.is_repeatable:
                cache.expect_equal_replays()

    def _final_findings(self, tower: Tower, joining: Joining) -> Findings:
        """The audit's samples may have been alike, or had equal labels or no selected rows."""
        record, tensors = self.record, self._cache.tensors
        batches = [batch for batch in tower.batches if not batch.is_released]
        dims = record.findings.dims if record.findings else {}
        if not self.has_run and any(dims.get(x) != len(tensors[x].shapes[0]) for x in tensors):
            record.forget()  # The model has changed in a way that its objects do not show.
        if record.findings is None or not tower.reader.is_in_memory:
            self._audit_if_due(tower, batches)
        if not record.steps and record.findings and record.findings.has_choices and batches[2:]:
            # A capacity or a codebook may happen to fit on one pair of micro-batches.
            self._examine(tower, list(pairwise([*batches[1 : _MOST_RETRIALS + 1], batches[0]])))
        for attempt in range(_MOST_RETRIALS):
            assert record.findings is not None
            pairs: list[Pair] = []
            for name, fits in record.findings.layouts.items():
                if name in tensors and joining.is_in_doubt(tensors[name], fits):
                    pairs += islice(joining.telling_pairs(tensors[name], fits, batches), 1)
                elif name in tensors and name in record.findings.blank and self.has_run:
                    pairs += _unlike_pairs(tensors[name], batches)[attempt : attempt + 1]
            if not pairs:
                break
            self._examine(tower, pairs[:1])
        assert record.findings is not None
        # No samples tell how a random mask is ordered. It follows the output whose rows it has.
        layouts = {name: x for name, x in record.findings.layouts.items() if name in tensors}
        rows = {name: [shape[:1] for shape in tensors[name].shapes] for name in layouts}
        for name, fits in layouts.items():
            if len(fits) > 1 and fits[0].kind == "rows" and self.has_run:
                sure = {
                    x[0].views for n, x in layouts.items() if len(x) == 1 and rows[n] == rows[name]
                }
                if len(sure) == 1 and joining.is_in_doubt(tensors[name], fits):
                    fits[:] = [each for each in fits if each.views in sure] or fits
        return record.findings

    def _require_first_pass_to_fit(
        self, tower: Tower, findings: Findings, ends_were_equal: bool
    ) -> None:
        """Later micro-batches may have shown what the first pass should have known."""
        if findings.untrims:
            if any(batch.trimmed for batch in tower.batches):
                raise StartOver(f"{messages.UNTRIMMED} This step was undone: take it again.")
            warn_once((tower.encoder.model, "untrimmed"), messages.UNTRIMMED)
        if self._options.state == "micro" or len(tower.batches) == 1:
            return
        surprises = tower.moving.moved_without_a_rule(findings.rules, self.record.written or ())
        if not ends_were_equal:
            surprises += [slot for slot, rule in findings.rules.items() if rule == "equal"]
        if surprises or not tower.moving.follows(findings.rules):
            self.record.needs_all_pairs = bool(surprises)
            name = next(iter([*surprises, *findings.rules])).describe(tower.modules)
            raise StartOver(f"{messages.STATE.format(name=name)} {messages.END}")


def _is_in_pieces(tower: Tower) -> bool:
    """A single micro-batch is the full batch, unless its rows were sorted and trimmed."""
    return len(tower.batches) > 1 or bool(tower.batches[0].origins)


def _not_audited(tower: Tower, reason: str) -> RefusedByAudit:
    message = messages.NOT_AUDITED.format(model=type(tower.encoder.model).__name__, reason=reason)
    return RefusedByAudit(f"{message} {tower.reader.doubt or ''}".strip())


def _unlike_pairs(cached: CachedOutput, batches: list[MicroBatch]) -> list[Pair]:
    """A micro-batch whose output is not zero, with others that differ from it, or the last."""
    pieces = {batch: cached.piece(batch.index) for batch in batches}
    first = next((batch for batch, piece in pieces.items() if piece.any()), batches[0])
    unlike = [batch for batch, piece in pieces.items() if distance(piece, pieces[first])]
    unlike.sort(key=lambda batch: not pieces[batch].numel())
    spread = unlike[:: len(unlike) // _MOST_RETRIALS + 1]
    return [(first, other) for other in spread or batches[-1:] if other is not first]


def _code_of(function: Any) -> Hashable:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__code__", None) or type(function).__qualname__


def _any_layout(cached: CachedOutput) -> Layout:
    """A dry run's values do not matter, so any layout that reaches every piece will do."""
    return Layout("sum" if len(set(cached.shapes)) == 1 else "rows")


def _call_for_shapes(tower: Tower, batch: Any) -> _tree.Flat:
    norms = [module for module in tower.modules if isinstance(module, BatchNorm)]
    with torch.no_grad(), tower.leaving_no_trace(in_eval_mode=norms):
        return tower.extra_call(batch)
