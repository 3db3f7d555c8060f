"""A trial of two pieces and their whole, and how well a layout or a rule fits some trials."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradcache._audit.probe import Probe, Result
from gradcache._audit.samples import Sample
from gradcache._cache.layout import Layout
from gradcache._precision import distance
from gradcache._state.buffers import Slot
from gradcache._state.moving import Rule

_MOST_VIEWS = 64


@dataclass
class Trial:
    """The pieces of a sample that `sides` names, each in a call of its own, and in one call."""

    sample: Sample
    sides: tuple[int, int]
    whole: Result
    pieces: tuple[Result, Result]
    untrimmed: Callable[[], Result] | None = None  # The first piece with its padding.

    @staticmethod
    def of(sample: Sample, probe: Probe) -> "Trial":
        pieces = probe.call(partial(sample.piece, 0)), probe.call(partial(sample.piece, 1))
        untrimmed = sample.untrimmed and cache(partial(probe.call, partial(sample.untrimmed, 0)))
        return Trial(sample, (0, 1), probe.call(partial(sample.whole, 0, 1)), pieces, untrimmed)

    def reordered(self, probe: Probe, sides: tuple[int, int]) -> "Trial":
        whole = probe.call(partial(self.sample.whole, *sides))
        pieces = self.pieces[sides[0]], self.pieces[sides[1]]
        return replace(self, sides=sides, whole=whole, pieces=pieces)

    @property
    def has_one_form(self) -> bool:
        """A `squeeze()` gives a single row another form."""
        outputs = (result.outputs.items() for result in self.results)
        dims = [{name: x.dim() for name, x in each if isinstance(x, Tensor)} for each in outputs]
        return all(each.get(name, dim) == dim for name, dim in dims[0].items() for each in dims)

    @property
    def is_random(self) -> bool:
        """Whether draws may set the calls apart. Equally many in each call are the same ones."""
        return any(each.is_random or each.unheld != self.whole.unheld for each in self.results)

    @property
    def results(self) -> tuple[Result, Result, Result]:
        return self.whole, *self.pieces

    @property
    def counts(self) -> list[int]:
        return [piece.rows for piece in self.pieces]

    def outputs(self, name: str) -> tuple[Tensor, list[Tensor]]:
        return self.whole.outputs[name], [piece.outputs[name] for piece in self.pieces]

    def parts(self, name: str, layout: Layout, whole: Tensor | None = None) -> Sequence[Tensor]:
        """Each piece's part of the whole's output, or of a tensor of that shape."""
        own, pieces = self.outputs(name)
        shapes = [piece.shape for piece in pieces]
        return replace(layout, counts=self.counts).split(own if whole is None else whole, shapes)


class Fit(NamedTuple):
    """How far the pieces are from the whole under some layouts, the likeliest first."""

    layouts: list[Layout]
    error: float
    trial: Trial  # The one that fits worst.


def fit_output(name: str, trials: Sequence[Trial], rounding: float) -> Fit | None:
    """None if the shapes allow no layout. Errors up to `rounding` do not tell layouts apart."""
    is_feature = name in trials[0].whole.trainable and not is_blank(name, trials)
    errors: dict[Layout, list[float]] = {}
    for layout in (layout for trial in trials for layout in _candidates(name, trial)):
        if layout not in errors and all(has_shapes_for(layout, name, trial) for trial in trials):
            errors[layout] = [_error(layout, name, trial) for trial in trials]
            is_found = (
                is_feature and layout.kind == "rows" and max(errors[layout]) <= rounding / 100
            )
            telling = (x for x in trials if all(map(Tensor.numel, x.outputs(name)[1])))
            if is_found and any(_has_distinct_rows(x.outputs(name)[0], layout) for x in telling):
                break  # Real numbers do not fit in two ways.
    if not errors:
        return None
    best = min(errors, key=lambda layout: max(errors[layout]))
    least = max(errors[best])
    fits = [x for x in errors if max(errors[x]) <= 2 * least + rounding]
    fits = [_with_facts(x, name, trials) for x in fits if x.dim == fits[0].dim]
    return Fit(fits, least, trials[errors[best].index(least)])


def _has_distinct_rows(whole: Tensor, layout: Layout) -> bool:
    rows = whole.movedim(layout.dim, 0)
    sums = rows.reshape(len(rows), rows.shape[1:].numel()).abs().sum(1).sort().values
    return bool((sums.diff() > 1e-6 * sums[1:]).all())


def is_blank(name: str, trials: Sequence[Trial]) -> bool:
    """Whether the pieces show nothing of how an output depends on the samples."""
    pairs = (trial.outputs(name)[1] for trial in trials)
    return all(not (a.numel() or b.numel()) or distance(a, b) == 0 for a, b in pairs)


def _candidates(name: str, trial: Trial) -> Iterator[Layout]:
    """The most usual come first."""
    whole, (left, right) = trial.outputs(name)
    if left.shape == right.shape == whole.shape and whole.numel():
        yield Layout("shared")
        if whole.dtype != torch.bool:
            yield Layout("sum")
    for dim in range(whole.dim()):
        width = slice(int(not dim), int(not dim) + 1)
        is_ragged = len({x.shape[width] for x in (whole, left, right)}) > 1
        if whole.shape[dim] == left.shape[dim] + right.shape[dim]:
            for views in _views(trial, *(x.movedim(dim, 0) for x in (whole, left, right))):
                yield from (Layout("rows", dim, views, False, x) for x in {False, is_ragged})
        elif dim == 0 and len(whole) > len(left) + len(right):
            yield from (Layout(is_flat=True, pads_left=side) for side in (False, True))


def _views(trial: Trial, whole: Tensor, left: Tensor, right: Tensor) -> Iterator[tuple[int, ...]]:
    """The ways to stack views: none, views of one size, or sizes that fit the values."""
    units = math.gcd(len(left), len(right)) or 1
    yield from ((1,) * n for n in range(1, min(units, _MOST_VIEWS) + 1) if units % n == 0)
    a, b = (trial.sample.sizes[side] for side in trial.sides)
    each, is_ragged = len(left) // a, len({x.shape[1:] for x in (whole, left, right)}) > 1
    if is_ragged or not 2 < each <= _MOST_VIEWS or (len(left), len(right)) != (each * a, each * b):
        return
    # Each block of the whole holds the left piece's block, and then the right piece's.
    blocks_from: dict[int, list[tuple[int, ...]]] = {each: [()]}
    for start in reversed(range(each)):
        found = []
        for stop in (stop for stop in range(each, start, -1) if blocks_from[stop]):
            both = torch.cat([left[a * start : a * stop], right[b * start : b * stop]])
            if distance(both, whole[(a + b) * start : (a + b) * stop]) < 0.02:
                found += [(stop - start, *rest) for rest in blocks_from[stop]]
        blocks_from[start] = sorted(found, key=len)[:_MOST_VIEWS]
    for blocks in blocks_from[0]:
        yield tuple(block // math.gcd(*blocks) for block in blocks)


def has_shapes_for(layout: Layout, name: str, trial: Trial) -> bool:
    whole, pieces = trial.outputs(name)
    layout = replace(layout, counts=[*trial.counts, sum(trial.counts)])
    shapes = [x.shape for x in (*pieces, whole)]
    if layout.misfit(shapes) is not None:
        return False
    if layout.kind != "rows":
        return True
    left, right, both = layout.sizes(shapes)
    widest = max(left[1], right[1])
    if (
        both[1] > widest
        and trial.untrimmed
        and trial.untrimmed().structure == trial.whole.structure
    ):
        widest = layout.sizes([trial.untrimmed().outputs[name].shape, *shapes[1:]])[0][1]
    return both == (left[0] + right[0], widest)  # A matrix of pairs is wider than its pieces.


def _error(layout: Layout, name: str, trial: Trial) -> float:
    whole, pieces = trial.outputs(name)
    if not (whole.is_floating_point() or whole.is_complex()):
        floor = 0.0
    else:  # A sum may cancel, and a piece's rows may be nearly zero.
        sizes = [float(x.nan_to_num(0, 0, 0).norm()) for x in pieces]
        floor = max(sizes) * (1 if layout.kind == "sum" else 1e-2)
    if layout.kind == "sum":
        return distance(pieces[0] + pieces[1], whole, floor)
    return max(map(distance, pieces, trial.parts(name, layout), (floor, floor)))


def scale_error(name: str, layout: Layout, trial: Trial) -> float:
    """How far the pieces' scale is from the whole's. Rounding has no direction, and a scale has."""
    whole, pieces = trial.outputs(name)
    if layout.kind != "rows" or not whole.is_floating_point() or whole.numel() < 16:
        return 0.0
    both = (pieces, trial.parts(name, layout))
    ours, theirs = (
        torch.cat([x.flatten() for x in each]).float().nan_to_num(0, 0, 0) for each in both
    )
    return abs(float((ours * theirs).sum() / theirs.square().sum().clamp(min=1e-30)) - 1) * bool(
        theirs.any()
    )


def _with_facts(layout: Layout, name: str, trials: Sequence[Trial]) -> Layout:
    """The layout, with its rows for each sample and what the whole holds beyond the pieces."""
    if layout.kind != "rows":
        return layout
    each, padding = set(), []
    for trial in trials:
        (whole, pieces), own = trial.outputs(name), replace(layout, counts=trial.counts)
        shapes = [piece.shape for piece in pieces]
        each |= {Fraction(x[0], n) for x, n in zip(own.sizes(shapes), trial.counts, strict=True)}
        if whole.numel() > sum(map(Tensor.numel, pieces)):
            padding.append(own.padding_of(whole, shapes).flatten())
    layout = replace(layout, per_sample=each.pop() if len(each) == 1 else None)
    return layout.padded_with(torch.cat(padding)) if padding else layout


def state_error(
    slot: Slot, rule: Rule, trials: Sequence[Trial], with_rounding: bool = False
) -> float:
    """For the rule "order", each trial's second piece must have continued from its first."""
    return max((_state_error(slot, rule, trial, with_rounding) for trial in trials), default=0.0)


def _state_error(slot: Slot, rule: Rule, trial: Trial, with_rounding: bool) -> float:
    changes = [result.state.get(slot) for result in trial.results]
    if not (known := [change for change in changes if change is not None]):
        return 0.0
    whole, first, second = (change and change.shape for change in changes)
    if whole != second or (rule != "order" and whole != first):
        return math.inf
    wanted, left, right = (x.sketch if x else torch.zeros_like(known[0].sketch) for x in changes)
    if rule == "equal" or (rule == "mean" and known[0].is_whole):
        is_equal = rule == "equal" and torch.equal(left, wanted) and torch.equal(right, wanted)
        return 0.0 if is_equal else math.inf
    found = right.lerp(left, trial.counts[0] / sum(trial.counts)) if rule == "mean" else right
    apart = float((found - wanted).norm()) - with_rounding * max(x.rounding for x in known)
    return max(apart, 0) / (max(float(change.sketch.norm()) for change in known) or 1)
