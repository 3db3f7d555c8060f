"""Gives each cached output its layout for one step: as the audit found, or by fixed rules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import chain, pairwise, permutations
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._cache.cache import Cache
from gradcache._cache.cached_output import CachedOutput
from gradcache._cache.layout import Layout, is_binary, padded_like_its_rows
from gradcache._errors import UsageError
from gradcache._inputs import packing, rows
from gradcache._inputs.reader import MicroBatch, Reader
from gradcache._precision import LIMITS, distance


class Joining:
    """`call` gives the model's outputs for any batch, and leaves no trace."""

    def __init__(self, cache: Cache, reader: Reader, call: Callable[[Any], _tree.Flat]) -> None:
        self._cache, self._reader, self._call = cache, reader, call
        self._batches = reader.batches
        self._is_packed = bool(self._batches[0].origins)

    def layouts(self, measured: Mapping[str, Sequence[Layout]] | None) -> dict[str, Layout]:
        """`measured` has the layouts that fit each output, or is None if there was no audit."""
        found = {}
        for name, cached in list(self._cache.tensors.items()):
            with self._cache.deferring_errors(name):
                fits = [self._by_rule(cached)] if measured is None else measured[name]
                if self.is_in_doubt(cached, fits):
                    raise UsageError(
                        f"The rows that the audit tried do not show how to join {name}. If it "
                        "stacks views, return them as a tuple. If it is a sum over samples, return "
                        "one value for each sample."
                    )
                if not (possible := self._possible(cached, fits)):
                    index = replace(fits[0], counts=self._counts).misfit(cached.shapes) or 0
                    first, other = tuple(cached.shapes[0]), tuple(cached.shapes[index])
                    raise cached.unjoinable(f"shape {first}", other, index)
                found[name] = self._completed(cached, possible[0])
        return found

    def telling_pairs(
        self, cached: CachedOutput, fits: Sequence[Layout], batches: Sequence[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, MicroBatch]]:
        """Micro-batches that would tell these layouts apart."""
        near = chain(((batch, batches[0]) for batch in batches[1:]), pairwise(batches[1:]))
        pairs = chain.from_iterable(map(permutations, near))
        if len(batches) == 1:  # It was sorted, and is tried in two halves.
            return iter([(batches[0], batches[0])])
        return ((a, b) for a, b in pairs if self.is_in_doubt(cached, fits, (a, b)))

    def is_in_doubt(
        self, cached: CachedOutput, fits: Sequence[Layout], batches: Sequence[MicroBatch] = ()
    ) -> bool:
        """Whether layouts that the audit could not tell apart join these micro-batches unalike."""
        if len(fits) == 1 or len(fits := self._possible(cached, fits)) <= 1:
            return False
        indices = [batch.index for batch in batches or self._batches]
        pieces = list(map(cached.piece, indices))
        if fits[0].kind != "rows":  # It was zero, as a constant and a sum can both be.
            return any(piece.any() for piece in pieces)
        counts = [self._counts[index] for index in indices] if fits[0].is_flat else ()
        step: dict[str, Any] = {"pads_left": False, "counts": counts}
        if self._is_packed and all(map(_has_whole_samples, fits)):
            each = {Fraction(cached.shapes[i][fits[0].dim], self._counts[i]) for i in indices}
            if each == {layout.per_sample for layout in fits}:
                step["order"] = _original_order(batches or self._batches)
        first, *others = dict.fromkeys(replace(layout, **step) for layout in fits)
        # Equal samples may differ by rounding.
        allowed = LIMITS[torch.float64 if cached.dtype == torch.float64 else torch.float32].replay
        return any(distance(first.join(pieces), other.join(pieces)) > allowed for other in others)

    def _possible(self, cached: CachedOutput, fits: Sequence[Layout]) -> Sequence[Layout]:
        """Those of the layouts that the shapes of all micro-batches allow."""
        fits = [replace(x, counts=self._counts) if x.is_flat else x for x in fits]
        possible = [layout for layout in fits if layout.misfit(cached.shapes) is None]
        return sorted(possible, key=lambda x: x.pads_left != self._batches[0].is_left_trimmed)

    @cached_property
    def _counts(self) -> list[int]:
        """One sample with several passages would pass for that many samples beside a constant."""
        first, counts = self._batches[0], [batch.count() for batch in self._batches]
        place = next((n for n, x in enumerate(first.shapes) if x[:1] == (counts[0],)), None)
        for index, batch in enumerate(self._batches):
            is_alike = batch.structure == first.structure and len(batch.shapes) == len(first.shapes)
            if place is not None and is_alike and batch.shapes[place][:1] == (1,):
                counts[index] = 1
        return counts

    def _completed(self, cached: CachedOutput, layout: Layout) -> Layout:
        """The layout with this step's order, width and padding."""
        if layout.kind != "rows":
            return layout
        sizes = layout.sizes(cached.shapes)
        if (self._is_packed or len(set(layout.views)) > 1) and not layout.is_flat:
            each = {Fraction(size[0], n) for size, n in zip(sizes, self._counts, strict=True)}
            if each != {layout.per_sample} or (self._is_packed and not _has_whole_samples(layout)):
                raise _no_order(cached, self._is_packed)
        if self._is_packed:
            layout = replace(layout, order=_original_order(self._batches))
            if layout.padding is not None and all(batch.trimmed for batch in self._batches):
                few = replace(layout, counts=[min(2, self._counts[-1])])
                layout = replace(
                    layout, width=few.sizes([self._untrimmed[cached.name].shape])[0][1]
                )
        if layout.padding is None and len({width for _, width in sizes}) > 1:
            found = self._padding_from_a_mask(cached, layout)
            layout = replace(found, views=layout.views, order=layout.order)
        return layout

    def _padding_from_a_mask(self, cached: CachedOutput, layout: Layout) -> Layout:
        """For micro-batches that were each padded on their own, in a way that is not known."""
        shapes = [shape[:2] for shape in cached.shapes]
        others = (c for c in self._cache.tensors.values() if c.last_trainable is None)
        masks = [c for c in others if c.shapes == shapes and is_binary(c.pieces())]
        if layout.dim or layout.is_flat or not masks:
            widths = [width for _, width in layout.sizes(cached.shapes)]
            index = next(index for index, width in enumerate(widths) if width != widths[0])
            first, other = tuple(cached.shapes[0]), tuple(cached.shapes[index])
            raise cached.unjoinable(f"shape {first}", other, index)
        found = padded_like_its_rows(cached.pieces(), [mask.pieces() for mask in masks])
        if found is None and cached in masks:  # If it is false throughout, true marks padding.
            return Layout(padding=cached.dtype == torch.bool and not cached.values().any())
        found = found or Layout(padding=0, is_placeholder=True)
        if found.is_placeholder and not (cached.dtype.is_floating_point or cached.dtype.is_complex):
            raise UsageError(
                f"No micro-batch shows how {cached.name} is padded. Pass the samples and their "
                "collator, as in `split(samples, size, collate=fn)`, or pad all to one length."
            )
        return found

    @cached_property
    def _untrimmed(self) -> dict[str, Any]:
        """The outputs for up to two of the shortest rows, with their padding put back."""
        batch, count = self._batches[-1], self._counts[-1]
        whole = _tree.unflatten(packing.untrimmed(batch.load(), batch.origins), batch.structure)
        (few,) = rows.cut(whole, count, [min(2, count)], list(range(min(2, count))))
        return self._cache.named(self._call(few))

    def _by_rule(self, cached: CachedOutput) -> Layout:
        """Without an audit, outputs are constants, or rows on dimension 0."""
        if cached.is_constant or self._only_looks_like_rows(cached):
            is_known = cached.is_parameter or len(set(cached.shapes)) > 1  # Later checks see to it.
            if not is_known and cached.varies().any():
                raise cached.not_shared()
            return Layout("shared")
        _refuse_samples_second(cached, self._batches)
        layout = Layout(per_sample=Fraction(1))
        if not self._is_packed or len(cached.shapes[0]) < 2 or not self._may_be_trimmed(cached):
            return layout
        wide = self._untrimmed.get(cached.name)
        if not (isinstance(wide, Tensor) and wide.numel()):
            return layout
        is_feature = wide.is_floating_point() and (
            cached.last_trainable is not None or wide.dim() > 2
        )
        # Labels and masks must get back what marks their padding, such as -100.
        return replace(layout, padding=0 if is_feature else wide[0, -1], width=wide.shape[1])

    def _may_be_trimmed(self, cached: CachedOutput) -> bool:
        widths = {shape[1:2] for shape in cached.shapes}
        inputs = {origin.trimmed_width for origin in self._batches[0].origins.values()}
        # Near the input's width counts too, because a language model drops a position.
        return len(widths) > 1 or any(abs(cached.shapes[0][1] - width) <= 2 for width in inputs)

    def _only_looks_like_rows(self, cached: CachedOutput) -> bool:
        """Whether this is a constant with a leading dimension: a scale of shape [1], prototypes."""
        if len(set(cached.shapes)) > 1:
            return False
        sizes, is_trainable = cached.rows, cached.last_trainable is not None
        others = [other for other in self._cache.tensors.values() if not other.is_constant]
        has_other_rows = (
            (cached.dtype.is_floating_point or sizes[0] == 1)
            and any(other.rows != sizes for other in others if other.dtype.is_floating_point)
            and sizes != [batch.rows for batch in self._batches]
            # Weights or labels that happen to be equal have the rows of what they belong to.
            and (
                is_trainable or all(c.rows != sizes for c in others if c.last_trainable is not None)
            )
        )
        return (has_other_rows or cached.resembles_parameter) and not cached.varies().any()


def _original_order(batches: Sequence[MicroBatch]) -> Tensor:
    return packing.original_order([next(iter(batch.origins.values())) for batch in batches])


def _has_whole_samples(layout: Layout) -> bool:
    """Whether each sample has the same rows in each view, so that they can be put in order."""
    return layout.per_sample is not None and not layout.per_sample % sum(layout.views)


def _refuse_samples_second(cached: CachedOutput, batches: Sequence[MicroBatch]) -> None:
    """A recurrent layer's last state is [layers, rows, width], even with `batch_first`."""

    def has_samples_second(output: torch.Size, batch: MicroBatch) -> bool:
        return (
            len(output) > 2
            and output[1] == batch.rows
            and output[0] % max(output[1], 1) != 0
            and all(shape[1:2] != output[:1] for shape in batch.shapes)  # Or it is time-major.
        )

    shapes = cached.shapes
    is_regular = len(shapes) > 1 and len(set(cached.rows)) == 1
    if is_regular and all(map(has_samples_second, shapes, batches)):
        raise UsageError(
            f"{cached.name} has shape {tuple(shapes[0])} for {shapes[0][1]} samples, so they seem "
            "to be on dimension 1. Outputs are joined on dimension 0: transpose it in `forward=`."
        )


def _no_order(cached: CachedOutput, is_packed: bool) -> UsageError:
    if is_packed:
        return UsageError(
            f"{cached.name} does not have one row for each sample, so it cannot be put back in "
            "order after split(tokens=...). Keep samples on dimension 0, or split by rows."
        )
    return UsageError(
        f"{cached.name} stacks several views, and the micro-batches differ in more than their "
        "number of samples, so the views cannot be told apart. Return them as a tuple."
    )
