"""The audit: it measures, now and then, that micro-batches add up to the full batch.

`experiment` calls the model on two pieces and on both together, through a `probe`. `inference`
finds the rules that turn the first results into the second: how each output is joined, and how
each tensor of state moves. If there is no such rule, the step is refused. This module decides when
the experiment runs and on which `samples`, and applies what is on `record`.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._audit import messages, samples
from gradcache._audit.comparison import Unrepeatable, Verdict
from gradcache._audit.experiment import Experiment
from gradcache._audit.messages import CannotAudit, RefusedByAudit
from gradcache._audit.probe import VARIABLE, Attempts, Probe, without_zero_weights
from gradcache._audit.record import Record, Records
from gradcache._audit.samples import Pair
from gradcache._cache.cache import Cache
from gradcache._cache.column import Column
from gradcache._cache.joining import Joining
from gradcache._cache.layout import Layout
from gradcache._errors import StartOver, UsageError, warn_once
from gradcache._inputs.left_padding import LeftPadded
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._model.inventory import variables_of
from gradcache._options import Options
from gradcache._precision import Precision, distance
from gradcache._ranks.ranks import Ranks
from gradcache._state.buffers import Slot
from gradcache._state.snapshot import State
from gradcache._state.weights import WeightWatch
from gradcache._torch.modules import BatchNorm, batch_counters, is_persistent
from gradcache._tower import Tower

__all__ = ["Audit", "Records"]

_MOST_RETRIALS = 3  # With other micro-batches, after an audit that has left a doubt.
_remembered = Records()


class Audit:
    """One tower's audit in one step. On most steps it only recalls a verdict.

    `records` takes the place of what earlier steps have found. A rehearsal is undone, so it only
    needs to know which weights the forward writes to.
    """

    def __init__(
        self,
        cache: Cache,
        state: State,
        ranks: Ranks,
        precision: Precision,
        weights: WeightWatch,
        kept: KeptGraphs,
        options: Options,
        records: Records | None,
        is_rehearsal: bool,
    ) -> None:
        self._cache, self._state, self._ranks, self._precision = cache, state, ranks, precision
        self._weights, self._kept, self._options = weights, kept, options
        self._records = _remembered if records is None else records
        self._is_enabled, self._is_rehearsal = options.check, is_rehearsal
        self._is_recalled = self.has_run = False
        self._tables: list[Any] = []
        self.record, self.layouts = Record(), dict[str, Layout]()

    def _recall(self, tower: Tower, *more: Hashable) -> Record:
        options, reader = self._options, tower.reader
        collate = reader.collation and reader.collation.collate
        known = options.pools_statistics, options.state, reader.is_in_order, _code_of(collate)
        return self._records.find(tower.encoder, tower.batches[0], *known, *more)

    def before_first_pass(self, tower: Tower) -> None:
        """Pack left-padded text again without its padding, if that is shown to change nothing."""
        if self._is_rehearsal or not tower.reader.has_left_padding:
            return
        refused = self._recall(tower, "as given").tried  # The ways that have changed the result.
        if len(refused) == 2 or (batch := LeftPadded.of(tower.reader)) is None:
            return
        numbered = None if self._ranks.in_lockstep else batch.with_positions()
        for way, each in enumerate((batch, numbered)):
            if each is not None and way not in refused:
                given = tower.reader.switch_to(each.repacked())
                if self._may_trim_left(tower, each.trimmed):
                    return
                tower.reader.switch_to(given)
                list(tower.reader.read())
            refused[way] = 0

    def _may_trim_left(self, tower: Tower, kind: Hashable) -> bool:
        """On the left, a loss may read padded positions, so no placeholder may stand in for them."""
        batches = list(tower.reader.read())
        self.record = self._recall(tower, kind)
        with suppress(RefusedByAudit):  # If trimming is not the cause, the refusal comes again.
            self._audit_if_due(tower, batches)
            verdict = self.record.verdict or Verdict(untrims=True)
            is_inexact = any(fits[0].is_placeholder for fits in verdict.layouts.values())
            # In float64, float32 rotary tables are no reason to lose digits.
            is_double = all(x.dtype == torch.float64 for x in self._state.weights)
            is_inexact |= verdict.error > (1e-11 if is_double else 0.05)
            is_moved = self.record.written or (not self._options.pools_statistics and verdict.norms)
            if not (
                verdict.untrims
                or is_inexact
                or is_moved
                or (verdict.faults and not self._is_enabled)
            ):
                self._is_recalled = self._is_enabled = True
                return True
        self.record, self.has_run = Record(), False
        return False

    def on_arrival(self, tower: Tower, arrived: Sequence[MicroBatch]) -> None:
        """Audit, if that is due. A single micro-batch is the full batch, unless it was packed."""
        if not (self._is_enabled or self._is_rehearsal):
            return
        if not self._is_recalled:
            self.record, self._is_recalled = self._recall(tower), True
        record, batches = self.record, tower.batches
        if arrived[0].index <= 1:
            if self._is_enabled and (len(batches) > 1 or batches[0].origins):
                self._audit_if_due(tower, batches)
            elif record.written is None:
                with suppress(CannotAudit):
                    self._probe(
                        tower
                    )  # The first call must not write to a weight that has no copy.
            if record.written is None:  # It is not known what the model draws from.
                self._state.random.claim_all()
            self._apply(tower)
        for batch in arrived if record.verdict and record.verdict.untrims else ():
            batch.untrim()

    def _apply(self, tower: Tower) -> None:
        record, modules = self.record, tower.modules
        self._state.random.spared -= record.generators
        written = (slot.get(modules) for slot in record.written or ())
        self._state.track(tensor for tensor in written if isinstance(tensor, nn.Parameter))
        if (verdict := record.verdict) and (len(tower.batches) > 1 or tower.batches[0].origins):
            self._state.moves |= bool(verdict.rules)
            tower.rules, tower.sample_dim = verdict.rules, verdict.sample_dim
            tower.constant_norms = {call for call, varies in verdict.norms.items() if not varies}
            for name, reason in verdict.faults.items():
                self._cache.withhold(name, RefusedByAudit(reason))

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
            untried += record.untried(batches)  # The verdict may ask about these very shapes.
            # The first two micro-batches of a loader need not show how it pads.
            is_early = len(batches) == 2 and not (tower.reader.is_in_memory or tower.reader.is_done)
            record.tried |= {x: level for x, level, _ in untried if x != "widths" or not is_early}

    def _examine(
        self, tower: Tower, pairs: list[Pair], is_routine: bool = False, is_thorough: bool = False
    ) -> None:
        record, random, model = self.record, self._state.random, tower.encoder.model
        trims, self.has_run = any(batch.trimmed for pair in pairs for batch in pair), True
        try:
            probe, moved = self._probe(tower)
            probe.is_thorough = is_thorough
            with tower.leaving_no_trace():
                tower.start.buffers.restore()
                with nullcontext() if probe.in_lockstep else without_zero_weights(model, trims):
                    verdict = self._search(probe, pairs)
        except Unrepeatable:
            if not random.spared:
                raise
            record.generators |= random.spared  # The model may share one with another thread.
            return self._examine(tower, pairs, is_routine, is_thorough)
        except CannotAudit as reason:
            if is_routine and record.verdict:
                return record.learn(record.verdict, len(pairs), keeps_faults=True)
            raise _not_audited(tower, str(reason)) from None
        if self._cache.name in verdict.faults or (verdict.faults and not verdict.layouts):
            record.forget()
            raise RefusedByAudit(
                verdict.faults.get(self._cache.name, next(iter(verdict.faults.values())))
            )
        if self._options.state == "exact":  # More precision may have hidden a change by rounding.
            verdict.rules = dict.fromkeys(moved, "mean") | verdict.rules
        record.written = probe.written | (record.written or set())
        record.learn(verdict, probe.cost, keeps_faults=not is_routine)

    def _probe(self, tower: Tower) -> tuple[Probe, list[Slot]]:
        """A probe that knows what the model writes to and draws from, and the numbers it moves."""
        record, random = self.record, self._state.random
        self._kept.make_room()
        probe = Probe(
            tower, self._cache.name, self._state, self._ranks, self._precision, self._options
        )
        random.spared -= record.generators
        with tower.leaving_no_trace():
            tower.start.buffers.restore()
            if random.spared and record.written is None:
                record.generators |= random.drawn_by(probe.warm_up)
            changes = probe.warm_up().state
        record.written = probe.written | (record.written or set())
        return probe, [slot for slot, x in changes.items() if not x.is_whole and x.shape is None]

    def _search(self, probe: Probe, pairs: list[Pair]) -> Verdict:
        """Where it is not known how the micro-batches were cut, the outputs must bear that out."""
        reader, attempts = probe.tower.reader, Attempts()
        batches = [batch for batch in reader.batches if not batch.is_released]

        def run(source: samples.Source) -> Verdict | None:
            return attempts.run(lambda: Experiment(probe, source, pairs).verdict())

        if reader.collation is not None:
            collated = samples.Collated(batches, reader.collation)
            with self._state.preserved():  # Reading and collating samples may draw.
                is_known = attempts.run(collated.fetch, [x for pair in pairs for x in pair])
            verdict = run(collated) if is_known else None
            if verdict and not (verdict.is_random and collated.has_one_row_each(pairs[0][0])):
                return verdict
        first = None
        is_cut = (reader.is_in_order and not reader.collation) or bool(batches[0].origins)
        for source in samples.readings(batches, is_cut):
            if first and isinstance(source, samples.Concatenated):
                continue
            if (verdict := run(source)) is None:
                continue
            is_clean = not verdict.faults if source.dim else self._cache.name not in verdict.faults
            if is_clean and verdict.has_rows_first and source.dim and first and not first.faults:
                raise CannotAudit("its samples could be on dimension 0 or 1 of the input")
            if not source.is_guess or (is_clean and verdict.has_rows_first):
                return verdict
            first = first or (verdict if source.dim == 0 else None)
        if first is None:
            raise CannotAudit(attempts.reason)
        return first

    def after_first_pass(self, tower: Tower, ends_were_equal: bool) -> None:
        record, cache, batches = self.record, self._cache, tower.batches
        joining = Joining(cache, tower.reader, partial(_call_for_shapes, tower))
        moved = [x for x in self._weights.changed_values() if x not in self._state.moving_weights]
        if self._is_rehearsal:
            self.layouts = {name: _any_layout(column) for name, column in cache.columns.items()}
            return
        if not self._is_enabled or (len(batches) == 1 and not batches[0].origins):
            self.layouts = joining.layouts(None)
            return
        if moved and self._options.state == "exact" and len(batches) > 1:
            record.forget()
            raise RefusedByAudit(messages.LATE_WRITE.format(shape=tuple(moved[0].shape)))
        at_hand = [batch for batch in batches if not batch.is_released]
        if not self._has_seen_these_outputs():
            record.forget()  # The model has changed in a way that its inventory does not show.
        if record.verdict is None or not tower.reader.is_in_memory:
            self._audit_if_due(tower, at_hand)
        self._settle_doubts(tower, joining, at_hand)
        verdict = record.verdict
        assert verdict is not None
        self._require_known_state(tower, verdict, ends_were_equal)
        if verdict.untrims:
            if any(batch.trimmed for batch in batches):
                raise StartOver(f"{messages.UNTRIMMED} This step was undone: take it again.")
            warn_once((tower.encoder.model, "untrimmed"), messages.UNTRIMMED)
        self._apply(tower)
        for name, column in list(cache.columns.items()):
            if verdict.dims.get(name) != len(column.shapes[0]):
                reason = f"{name} has another form for the samples that it tried"
                cache.withhold(name, _not_audited(tower, reason))
        self.layouts = joining.layouts(verdict.layouts)
        self._tables, self._count = (
            tower.encoder.inventory.tables if verdict.activations else [],
            len(batches),
        )
        record.steps += 1
        record.debt -= len(batches) * (1 + tower.is_training)
        if verdict.is_repeatable:
            cache.expect_equal_replays()

    def _has_seen_these_outputs(self) -> bool:
        dims = self.record.verdict.dims if self.record.verdict else {}
        columns = self._cache.columns.items()
        return self.has_run or all(dims.get(name) == len(x.shapes[0]) for name, x in columns)

    def _settle_doubts(self, tower: Tower, joining: Joining, batches: list[MicroBatch]) -> None:
        """The audit's samples may have been alike, or had equal labels or no selected rows."""
        for attempt in range(_MOST_RETRIALS):
            verdict, pairs = self.record.verdict or Verdict(), []
            for name, column in self._cache.columns.items():
                with suppress(UsageError, KeyError):
                    fits = verdict.layouts[name]
                    if joining.is_in_doubt(column, fits):
                        each = (
                            pair for x in batches[1:] for pair in [(x, batches[0]), (batches[0], x)]
                        )
                        pairs += islice(
                            (x for x in each if joining.is_in_doubt(column, fits, x)), 1
                        )
                    elif name in verdict.blank and self.has_run:
                        pairs += _unlike_pairs(column, batches)[attempt : attempt + 1]
            if not pairs or len(batches) == 1:
                return
            self._examine(tower, pairs[:1])

    def _require_known_state(self, tower: Tower, verdict: Verdict, ends_were_equal: bool) -> None:
        """Some micro-batch may have moved the state in a way that the audit's samples did not."""
        if self._options.state == "micro" or len(tower.batches) == 1:
            return
        modules, start = tower.modules, tower.start.buffers
        touched = [
            x for x in start.touched(modules, self.record.written or ()) if x not in verdict.rules
        ]
        counters = set(batch_counters(modules)) if touched else set()
        surprises = [
            slot
            for slot in touched
            if slot.get(modules) not in counters and not isinstance(modules[slot.module], BatchNorm)
            if is_persistent(modules[slot.module], slot.name) or _keeps_its_shape(tower, slot)
            if start.has_changed(modules, slot)
        ]
        if not ends_were_equal:
            surprises += [slot for slot, rule in verdict.rules.items() if rule == "equal"]
        if surprises or not tower.moving.follows(verdict.rules):
            self.record.needs_all_pairs = bool(surprises)
            name = next(iter([*surprises, *verdict.rules])).describe(modules)
            raise StartOver(f"{messages.STATE.format(name=name)} {messages.END}")

    def activations(self) -> list[tuple[Any, Any]]:
        """The entries in which the last micro-batch has left a value that depends on its samples."""
        found = []
        for number, key in self.record.verdict.activations if self._tables else ():  # type: ignore[union-attr]
            table = self._tables[number] if 0 <= number < len(self._tables) else None
            if isinstance(table, dict) and key in table:
                found.append((table, key))
            elif isinstance(table, list) and len(table) < key * self._count:  # Or it has them all.
                found += [(table, index) for index in range(len(table))]
        return [(table, key) for table, key in found if _holds_numbers(table[key])]

    def shares_a_variable_with(self, loss_fn: Any) -> bool:
        """Whether a hook leaves an activation in a variable that this function names."""
        if not (self._tables and self.record.verdict and isinstance(loss_fn, FunctionType)):
            return False
        left = {name for number, name in self.record.verdict.activations if number == VARIABLE}
        return any(name in left and _holds_numbers(x) for name, x in variables_of(loss_fn))


def _not_audited(tower: Tower, reason: str) -> RefusedByAudit:
    message = messages.NOT_AUDITED.format(model=type(tower.encoder.model).__name__, reason=reason)
    return RefusedByAudit(f"{message} {tower.reader.doubt or ''}".strip())


def _unlike_pairs(column: Column, batches: list[MicroBatch]) -> list[Pair]:
    """A micro-batch whose output is not zero, with others that differ from it or are far from it."""
    pieces = {batch: column.piece(batch.index) for batch in batches}
    first = next((batch for batch, piece in pieces.items() if piece.any()), batches[0])
    unlike = [batch for batch, piece in pieces.items() if distance(piece, pieces[first])]
    unlike.sort(key=lambda batch: not pieces[batch].numel())
    spread = unlike[:: len(unlike) // _MOST_RETRIALS + 1]
    return [(first, other) for other in spread or batches[-1:] if other is not first]


def _holds_numbers(value: Any) -> bool:
    return any(isinstance(item, (Tensor, float)) for item in _tree.flatten(value).items)


def _keeps_its_shape(tower: Tower, slot: Any) -> bool:
    both = slot.get(tower.modules), tower.start.buffers.value(tower.modules, slot)
    return len({getattr(tensor, "shape", None) for tensor in both}) == 1


def _code_of(function: Any) -> Hashable:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__code__", type(function))


def _any_layout(column: Column) -> Layout:
    """A rehearsal's values do not matter, so any layout that reaches every piece will do."""
    return Layout("sum" if len(set(column.shapes)) == 1 else "rows")


def _call_for_shapes(tower: Tower, batch: Any) -> _tree.Flat:
    norms = [module for module in tower.modules if isinstance(module, BatchNorm)]
    with torch.no_grad(), tower.leaving_no_trace(in_eval_mode=norms):
        return tower.extra_call(batch)
