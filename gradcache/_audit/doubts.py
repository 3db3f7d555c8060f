"""Examines more telling micro-batches, where the audit's first few samples leave a doubt.

Those samples may be alike, or have equal labels, a count of zero or no selected rows. The cache
shows whether that matters, and which micro-batches differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcache._audit.examination import Verdict
from gradcache._cache.cache import Cache
from gradcache._cache.column import Column
from gradcache._inputs.reader import MicroBatch
from gradcache._joining import choice_matters
from gradcache._torch.tensors import is_dense
from gradcache._tower import Tower

_MOST_RETRIALS = 3  # For each verdict.
_MOST_INPUTS = 4  # Micro-batches whose inputs are searched for a difference.


def settled(
    verdict: Verdict, tower: Tower, cache: Cache, examine: Callable[[Sequence[MicroBatch]], Verdict]
) -> Verdict:
    """`examine` audits with all rows of the first two micro-batches that it is given."""
    # Without gradients, the inputs of later micro-batches are gone by now.
    batches = tower.batches[: None if tower.is_training else 2]
    while len(batches) > 1 and verdict.retrials < _MOST_RETRIALS:
        if not (pair := _telling_pair(verdict, tower, cache, batches)):
            break
        verdict = _amended(verdict, examine([batches[index] for index in (*pair, 0)]))
    # Only an output that is still empty is worth a look on later steps.
    empty = (place for place in verdict.blank if not cache.columns[place].values().numel())
    return replace(verdict, blank=frozenset(empty)) if verdict.blank else verdict


def _telling_pair(
    verdict: Verdict, tower: Tower, cache: Cache, batches: Sequence[MicroBatch]
) -> tuple[int, int] | None:
    for place, forms in (verdict.forms or {}).items():
        column = cache.columns[place]
        is_open = choice_matters(tower, column, forms)
        if is_open or (place in verdict.blank and column.values().numel()):
            first, unlike = _unlike_outputs(column, len(batches))
            if unlike:
                return first, unlike[verdict.retrials % len(unlike)]
            if is_open:
                return first, int(first == 0)
    # Weights of zero can make the step's outputs alike too. Then only the inputs differ.
    rows = {place for place, fits in (verdict.forms or {}).items() if fits[0].kind == "rows"}
    trainable = {place for place in rows if cache.columns[place].last_trainable is not None}
    if trainable and trainable <= verdict.blank and not verdict.retrials:
        for index, batch in enumerate(batches[1:_MOST_INPUTS], 1):
            pairs = zip(batches[0].peek(), batch.peek(), strict=False)
            if any(is_dense(a) and is_dense(b) and not torch.equal(a, b) for a, b in pairs):
                return 0, index
    return None


def _unlike_outputs(column: Column, count: int) -> tuple[int, list[int]]:
    """A micro-batch whose output is not all zeros, and those whose outputs differ from it."""
    pieces = column.pieces()[:count]
    first = next((index for index, piece in enumerate(pieces) if piece.any()), 0)
    return first, [index for index, piece in enumerate(pieces) if _differ(piece, pieces[first])]


def _differ(left: Tensor, right: Tensor) -> bool:
    """In their values, and not only in how often these are repeated."""
    if left.shape == right.shape or left.is_complex():
        return not torch.equal(left, right)
    return not torch.equal(left.unique(), right.unique())


def _amended(verdict: Verdict, retrial: Verdict) -> Verdict:
    """The verdict, with the retrial's forms for the outputs that were in doubt."""
    verdict = replace(verdict, retrials=verdict.retrials + 1)
    if not (verdict.forms and retrial.forms and retrial.fits(verdict.structure, verdict.dims)):
        return verdict
    found = dict(verdict.forms)
    for place, fits in retrial.forms.items():
        if place in verdict.blank or len(found[place]) > 1:
            has_seen_padding = fits[0].padding is not None
            known = (form for form in found[place] if form.padding is not None)
            old = None if has_seen_padding else next(known, None)
            found[place] = tuple(form.padded_like(old) if old else form for form in fits)
    return replace(
        verdict,
        forms=found,
        blank=verdict.blank & retrial.blank,
        untrims=verdict.untrims or retrial.untrims,
        warnings=(*verdict.warnings, *retrial.warnings),
    )
