"""Decides each output's layout: by what the audit has measured, or else by fixed `rules`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from gradcache._cache.cache import Cache
from gradcache._cache.column import Column
from gradcache._cache.layout import Layout
from gradcache._errors import UsageError, warn_once
from gradcache._inputs.order import refuse_lost_order
from gradcache._inputs.packing import original_order
from gradcache._joining import rules
from gradcache._joining.form import Form
from gradcache._joining.padding import padded_like_its_rows
from gradcache._tower import Tower

Forms = Mapping[int, Sequence[Form]]  # For each position, the forms that fit. The first is taken.


def find_layouts(tower: Tower, cache: Cache, forms: Forms | None) -> dict[int, Layout]:
    """A layout for each tensor that the tower has returned, by its position among the items."""
    layouts = rules.layouts(tower, cache) if forms is None else _measured(tower, cache, forms)
    if not (tower.batches[0].origins or tower.reader.is_in_order):
        for position, layout in layouts.items():
            if layout.kind == "rows":
                sizes = [shape[layout.dim] for shape in cache.columns[position].shapes]
                refuse_lost_order(sizes, tower.batches)
    tower.wait_for_other_ranks()
    return layouts


def _measured(tower: Tower, cache: Cache, forms: Forms) -> dict[int, Layout]:
    layouts, untrimmed = {}, None
    for position, column in cache.columns.items():
        form, *others = forms[position]
        layout = _layout(tower, column, form, list(cache.columns.values()))
        if tower.batches[0].origins and form.padding is not None:
            untrimmed = untrimmed or rules.untrimmed_outputs(tower)
            layout = replace(layout, width=untrimmed[position].shape[0 if form.dim else 1])
        for other in others:
            _warn_if_it_matters(tower, column, layout, _layout(tower, column, other, []))
        if len(form.blocks) > 1:
            warn_once(
                (tower.encoder.model, "stacked views"),
                f"{column.name} stacks {len(form.blocks)} views of each micro-batch. The loss gets "
                "them in the full batch's order, one view of all samples after another, so the "
                "result is exact. Return the views as a tuple to silence this.",
            )
        layouts[position] = layout
    return layouts


def _layout(tower: Tower, column: Column, form: Form, columns: list[Column]) -> Layout:
    first, dim = column.shapes[0], form.dim
    free = {dim, 0 if dim else 1} if form.kind == "rows" else set()
    for index, shape in enumerate(column.shapes):
        if shape != first and (len(shape) != len(first) or not _differences(shape, first) <= free):
            raise column.unjoinable(f"shape {tuple(first)}", tuple(shape), index)
    if form.kind != "rows":
        return form.layout()
    layout = _arranged(tower, column, form)
    ragged = [i for i, shape in enumerate(column.shapes) if _differences(shape, first) - {dim}]
    if not ragged or form.padding is not None:
        return layout
    if dim or layout.order is not None or not (found := padded_like_its_rows(column, columns)):
        raise column.unjoinable(f"shape {tuple(first)}", tuple(column.shapes[ragged[0]]), ragged[0])
    layout, is_known = found
    if not is_known and not column.dtype.is_floating_point:
        warn_once(
            (tower.encoder.model, "padding"),
            f"No micro-batch shows how {column.name} is padded, so it reaches the loss padded with "
            "zeros. If it holds labels, apply the mask to them in the loss.",
        )
    return layout


def _differences(shape: torch.Size, other: torch.Size) -> set[int]:
    if shape == other:
        return set()
    return {dim for dim, sizes in enumerate(zip(shape, other, strict=True)) if len(set(sizes)) > 1}


def _arranged(tower: Tower, column: Column, form: Form) -> Layout:
    """The layout that puts rows in the full batch's order, after packing or stacking."""
    batches, sizes = tower.batches, [shape[form.dim] for shape in column.shapes]
    if batches[0].origins:
        origins = [next(iter(batch.origins.values())) for batch in batches]
        samples = [len(origin.rows) for origin in origins]
        blocks = form.blocks if len(form.blocks) > 1 else (sizes[0] // samples[0],)
        if not form.blocks or sizes != [count * sum(blocks) for count in samples]:
            raise rules.not_one_row_each(column)
        return replace(form, blocks=blocks).layout(samples, original_order(origins))
    if len(form.blocks) < 2:
        return form.layout()
    each, widths = sum(form.blocks), {tuple(shape[1:] for shape in b.shapes) for b in batches}
    if any(size % each for size in sizes) or len(widths) > 1:
        raise UsageError(
            f"{column.name} stacks several views, and the micro-batches differ in more than their "
            "number of samples, so the views cannot be told apart. Return them as a tuple."
        )
    return form.layout([size // each for size in sizes])


def _warn_if_it_matters(tower: Tower, column: Column, taken: Layout, other: Layout) -> None:
    if not torch.equal(taken.join(column.pieces()), other.join(column.pieces())):
        warn_once(
            (tower.encoder.model, "unknown order"),
            f"The rows that the audit tried had equal values in {column.name}, so it could not "
            "tell whether that output stacks several views. Its rows are joined micro-batch by "
            "micro-batch. If it does stack views, return them as a tuple.",
        )
