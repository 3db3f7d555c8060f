"""What is known about a model, and when it is due for another audit."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcache._audit.comparison import Findings
from gradcache._audit.samples import Pair
from gradcache._encoder import Encoder
from gradcache._inputs.reader import MicroBatch
from gradcache._precision import autocast_dtype
from gradcache._state.buffers import Slot
from gradcache._tree import Node

_MOST_RECORDS = 32  # For each model. The one that was used least recently goes first.
_MOST_ROUTES = 8  # Strings that take more values than this are data, and share one record.
_SECOND_AUDIT = 10  # By this step, layers that started near zero no longer hide anything.
_LEAST_INTERVAL = 20  # Steps. For a tiny model, an audit takes far longer than its calls.
_CALLS_FOR_ONE = 125  # The calls of the steps that pay for one call of an audit.


@dataclass
class Record:
    """What is known about one model in one situation."""

    findings: Findings | None = None
    written: set[Slot] | None = None  # The state that the forward writes to, once that is known.
    generators: set[int] = field(default_factory=set)  # The global ones that it draws from.
    tried: dict[Hashable, int] = field(default_factory=dict)  # See `untried`.
    needs_all_pairs: bool = False  # Whether some micro-batch has moved the state unexpectedly.
    steps: int = 0
    audits: int = 0
    audited_at: int = 0  # The number of steps before the last audit.
    debt: int = 0  # The calls that steps must make before the next audit.
    routes: dict[tuple[str, ...], "Record"] = field(default_factory=dict)

    def forget(self) -> None:
        self.findings, self.written, self.tried = None, None, {}

    def count_step(self, calls: int) -> None:
        self.steps, self.debt = self.steps + 1, self.debt - calls

    @property
    def is_due(self) -> bool:
        is_paid_for = self.debt <= 0 and self.steps >= self.audited_at + _LEAST_INTERVAL
        return self.findings is None or is_paid_for or self.steps == _SECOND_AUDIT

    def untried(self, batches: Sequence[MicroBatch]) -> Iterator[tuple[Hashable, int, Pair]]:
        """What these micro-batches have more of than any that were audited, and a pair to try."""

        def with_neighbour(batch: MicroBatch) -> Pair:
            return batch, batches[batches.index(batch) - 1] if batch.index else batches[:2][-1]

        kinds = list({batch.kind: batch for batch in reversed(batches)}.values())[::-1]
        by_rows = sorted(batches, key=lambda batch: -(batch.rows or 0))
        largest = by_rows[0], by_rows[:2][-1]
        found = [("rows", sum(batch.rows or 0 for batch in set(largest)), largest)]
        if by_rows[-1].rows == 1:
            found.append(("one row", 1, with_neighbour(by_rows[-1])))
        widths = {tuple(shape[1:] for shape in batch.shapes): batch for batch in kinds}
        if len(widths) > 1 and not batches[0].origins:
            by_width = sorted(widths.values(), key=lambda x: x.elements / (x.rows or 1))
            found.append(("widths", 1, (by_width[0], by_width[-1])))
        layouts = self.findings.layouts.values() if self.findings else ()
        if any(len(set(fits[0].views)) > 1 for fits in layouts):  # Their ratio may follow a shape.
            found.append((f"views of {hash(frozenset(widths))}", 1, found[0][2]))
        for batch in reversed(kinds):  # Rotary tables, for one, are scaled beyond some width.
            width = max((origin.width for origin in batch.origins.values()), default=0)
            found += [
                (f"trimmed {number}", width, with_neighbour(batch)) for number in batch.trimmed
            ]
        firsts = {each[0]: each for each in reversed(found)}
        return (x for x in reversed(firsts.values()) if x[1] > self.tried.get(x[0], -1))

    def learn(self, findings: Findings, cost: int, keeps_faults: bool) -> None:
        """Add these findings to what earlier samples have shown."""
        old, self.findings = self.findings, findings
        self.debt, self.audits = max(self.debt, 0) + _CALLS_FOR_ONE * cost, self.audits + 1
        self.audited_at = self.steps
        if len(self.tried) > _MOST_RECORDS:
            self.tried.clear()
        if old is None:
            return
        for name, fits in findings.layouts.items():
            before = old.layouts.get(name, []) if old.dims.get(name) == findings.dims[name] else []
            known = {replace(x, pads_left=False): x for x in reversed(before)}
            if name in findings.blank and before:
                fits[:] = [layout for layout in before if layout in fits] or before
            for index, layout in enumerate(fits):
                if (earlier := known.get(layout)) and layout.padding is None:
                    each = earlier.per_sample and layout.per_sample
                    fits[index] = replace(earlier, per_sample=each)
            fits[:] = [x for x in fits if replace(x, pads_left=False) in known] or fits
            if before and len(before) == 1 and before[0].is_flat and fits[0].padding is None:
                fits[:] = before  # Pieces of one width do not show that rows are flattened.
        surer = {  # Samples that leave the state alike fit any rule.
            slot: rule
            for slot, rule in old.rules.items()
            if rule == "order" or findings.rules.get(slot) in (None, "equal")
        }
        findings.rules |= surer
        findings.faults |= old.faults if keeps_faults else {}
        findings.activations |= old.activations
        findings.blank &= old.blank
        if findings.is_linear is None or old.is_linear is False:
            findings.is_linear = old.is_linear
        findings.untrims |= old.untrims


class Records(WeakKeyDictionary[nn.Module, OrderedDict[int, Record]]):
    """The records of each model, which go when it does."""

    def find(self, encoder: Encoder, batch: MicroBatch, *more: Hashable) -> Record:
        """The record for this model, code, mode and kind of batch."""
        reachable, items = encoder.reachable, batch.peek()
        key = hash(
            (
                tuple(reachable.switches),
                tuple([(type(each), getattr(each, "training", 0)) for each in reachable.modules]),
                tuple([(weight.requires_grad, weight.dtype) for weight in reachable.weights]),
                (torch.is_grad_enabled(), autocast_dtype(encoder.device_type), bool(batch.origins)),
                frozenset(_containers(batch.structure)),
                frozenset(map(_kind, items)),
                more,
            )
        )
        records = self.setdefault(encoder.model, OrderedDict())
        record = records[key] = records.pop(key) if key in records else Record()
        if len(records) > _MOST_RECORDS:
            records.popitem(last=False)
        route = _route(encoder.forward, items, batch.structure)
        if route and (route in record.routes or len(record.routes) < _MOST_ROUTES):
            return record.routes.setdefault(route, Record())
        return record


def _containers(node: Node | None) -> list[Hashable]:
    """The kinds of container. A list's length is left out, since it may count the samples."""
    if node is None:
        return []
    own = node.kind, () if issubclass(node.kind, list) else tuple(node.keys)
    return [own, *(kind for child in node.children for kind in _containers(child))]


def _kind(item: object) -> object:
    if isinstance(item, Tensor):
        return item.dtype, item.dim(), item.requires_grad
    return item if isinstance(item, bool) else type(item)


def _route(forward: Any, items: Sequence[Any], structure: Node | None) -> tuple[str, ...]:
    """The strings that may choose the way through a model, such as the name of a task."""
    bound = [] if forward is None else list(_bound_values(forward))
    bound += [item for value in bound if type(value) is tuple for item in value]
    in_batch = _outside_lists(iter(items), structure) if str in map(type, items) else ()
    return tuple([value for value in (*bound, *in_batch) if type(value) is str])


def _bound_values(function: Any) -> Iterator[Any]:
    if isinstance(function, partial):
        yield from (*function.args, *function.keywords.values(), *_bound_values(function.func))
    elif isinstance(function, FunctionType):
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has not been assigned yet.
                yield cell.cell_contents
    elif not isinstance(function, nn.Module):
        yield from getattr(function, "__dict__", {}).values()


def _outside_lists(items: Iterator[Any], node: Node | None) -> list[Any]:
    """A list usually has an entry for each sample, such as its text."""
    if node is None:
        return [next(items)]
    found = [item for child in node.children for item in _outside_lists(items, child)]
    return [] if issubclass(node.kind, list) else found
