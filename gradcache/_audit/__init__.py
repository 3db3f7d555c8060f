"""The audit: it measures, on a few samples, that micro-batches add up to the full batch.

It calls the model on two small pieces and on both together. The outputs show how each is to be
joined, and whether the model mixes samples. One backward pass shows whether gradients add up.
"""

from collections.abc import Sequence
from dataclasses import replace

from gradcache._audit import messages
from gradcache._audit.examination import Examination, Verdict
from gradcache._audit.memory import Record, record_for
from gradcache._audit.messages import Mismatch
from gradcache._audit.probe import Probe
from gradcache._audit.samples import Sample, is_cut_along_dimension_one, samples_of
from gradcache._audit.stillness import CannotAudit
from gradcache._cache.cache import Cache
from gradcache._cache.layout import Layout
from gradcache._errors import InexactError, is_too_large, warn_once
from gradcache._inputs.reader import MicroBatch
from gradcache._joining import find_layouts
from gradcache._precision import Precision
from gradcache._ranks.communicator import is_known_to_all
from gradcache._ranks.ranks import Ranks
from gradcache._state.snapshot import State
from gradcache._tower import Tower


class Audit:
    """One tower's audit in one step. On most steps it only recalls a verdict.

    Args:
        name: What messages call the tower's output.
        is_from_split: Whether `split` made the micro-batches. Otherwise it is not known that
            their samples are on dimension 0, and the outputs must bear that out.
    """

    def __init__(
        self,
        name: str,
        state: State,
        ranks: Ranks,
        precision: Precision,
        pools_statistics: bool,
        is_from_split: bool,
    ) -> None:
        self._name, self._state, self._ranks, self._precision = name, state, ranks, precision
        self._pools_statistics, self._is_from_split = pools_statistics, is_from_split
        self._record: Record | None = None

    def on_arrival(self, tower: Tower, arrived: Sequence[MicroBatch]) -> None:
        """Audit, if that is due, at a moment when no graph is in the way.

        A single micro-batch is the full batch, so the audit waits for a second, or for one that
        was trimmed. Reading ahead would change the order of a loader's random draws.
        """
        record = self._record
        if record is None:
            known = self._pools_statistics, self._is_from_split
            record = self._record = record_for(tower.encoder, arrived[0], *known)
            if arrived[0].origins and tower.reader.is_in_memory:
                self._try_trimming(tower, record, list(tower.reader.read()))
        if arrived[0].origins:
            self._try_trimming(tower, record, arrived)
        if record.verdict is None and arrived[-1].index > 0:
            record.learn(self._examine(tower, tower.batches[:2]), frozenset())
        if record.verdict and record.verdict.untrims:
            for batch in arrived:
                batch.untrim()

    def _try_trimming(self, tower: Tower, record: Record, batches: Sequence[MicroBatch]) -> None:
        """Audit with micro-batches that, between them, have every packed input trimmed."""
        while not (record.verdict and record.verdict.untrims):
            batch = max(reversed(batches), key=lambda batch: len(batch.trimmed - record.trimmed))
            if batch.trimmed <= record.trimmed:
                return
            before = tower.batches[max(batch.index - 1, 0)]
            record.learn(self._examine(tower, [batch, before, tower.batches[0]]), batch.trimmed)

    def layouts(self, tower: Tower, cache: Cache) -> dict[int, Layout]:
        """How to join the outputs, once all are cached."""
        record = self._record
        assert record is not None
        if len(tower.batches) == 1 and not tower.batches[0].origins:
            return find_layouts(tower, cache, None)
        dims = tuple(len(column.shapes[0]) for column in cache.columns.values())

        def fits(verdict: Verdict | None) -> bool:
            return verdict is not None and (verdict.structure, verdict.dims) == (
                cache.structure,
                dims,
            )

        if record.verdict is None or (
            record.verdict.forms is not None and not fits(record.verdict)
        ):
            record.forget()  # The model has changed in a way that its inventory does not show.
            record.learn(self._examine(tower, tower.batches[:2]), frozenset())
        verdict = record.verdict
        assert verdict is not None
        warnings, forms = verdict.warnings, verdict.forms if fits(verdict) else None
        if forms is None and verdict.forms is not None:
            warnings = self._unaudited(
                tower, "its outputs have another form for fewer samples"
            ).warnings
        layouts = find_layouts(tower, cache, forms)
        for message in warnings:
            warn_once((tower.encoder.model, message[:40]), message)
        if verdict.is_repeatable:
            cache.expect_equal_replays()
        return layouts

    def _examine(self, tower: Tower, batches: Sequence[MicroBatch]) -> Verdict:
        try:
            if self._is_from_split or batches[0].origins:
                return self._examine_along(0, tower, batches)
            if is_cut_along_dimension_one(batches):
                return self._examine_along(1, tower, batches)
            return self._examine_unknown_cut(tower, batches)
        except Mismatch as mismatch:
            raise InexactError(str(mismatch)) from None
        except CannotAudit as reason:
            # Trimming that has not been shown harmless is not done.
            return replace(self._unaudited(tower, str(reason)), untrims=bool(batches[0].trimmed))

    def _examine_unknown_cut(self, tower: Tower, batches: Sequence[MicroBatch]) -> Verdict:
        """Samples are on dimension 0, unless that fails and they are as in a time-major batch."""
        outcome: Verdict | Exception
        try:
            outcome = self._examine_along(0, tower, batches)
            if _has_rows_first(outcome):
                return outcome
        except (Mismatch, CannotAudit) as error:
            outcome = error
        try:
            time_major = self._examine_along(1, tower, batches)
        except (Mismatch, CannotAudit):
            time_major = Verdict()
        if not _has_rows_first(time_major):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        if isinstance(outcome, Verdict):
            raise CannotAudit("its samples could be on dimension 0 or on dimension 1 of the input")
        return time_major

    def _examine_along(self, dim: int, tower: Tower, batches: Sequence[MicroBatch]) -> Verdict:
        """A mismatch that rounding could explain must be confirmed on other samples."""
        probe, failures = Probe(tower, self._state, self._ranks), list[Exception]()
        for sample in samples_of(batches, dim):
            if sample.is_unusual and self._ranks.in_lockstep and len(batches) > 1:
                continue  # If the forward failed on a single sample, other ranks would wait.
            try:
                return self._examine_sample(probe, sample)
            except Mismatch as mismatch:
                if mismatch.is_proven:
                    raise
                failures.insert(0, Mismatch(str(mismatch)))
            except Exception as error:
                if is_known_to_all(error):
                    raise
                failures.append(CannotAudit(_reason(error)))
        raise failures[0] if failures else CannotAudit("no two of its micro-batches can be joined")

    def _examine_sample(self, probe: Probe, sample: Sample) -> Verdict:
        try:
            examination = Examination(probe, sample, self._name, self._precision)
            if not (self._is_from_split or examination.has_rows):
                raise CannotAudit("no output grows with the leading size of its inputs")
            return examination.verdict(self._pools_statistics)
        except Mismatch:
            if sample.untrimmed is None:
                raise
        verdict = self._examine_sample(probe, sample.without_trimming())
        return replace(verdict, untrims=True, warnings=(*verdict.warnings, messages.UNTRIMMED))

    @staticmethod
    def _unaudited(tower: Tower, reason: str) -> Verdict:
        model = type(tower.encoder.model).__name__
        return Verdict(warnings=(messages.NOT_AUDITED.format(model=model, reason=reason),))


def _has_rows_first(verdict: Verdict) -> bool:
    dims = {fits[0].dim for fits in (verdict.forms or {}).values() if fits[0].kind == "rows"}
    return dims == {0}


def _reason(error: Exception) -> str:
    if isinstance(error, CannotAudit):
        return str(error)
    if is_too_large(error):
        return "two samples do not fit on the device together"
    first_line = next(iter(str(error).splitlines()), "")
    return f"it failed on a few samples ({type(error).__name__}: {first_line:.100})"
