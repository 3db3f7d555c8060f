"""Finds micro-batches that can answer what the audit's first few samples have left open.

Those samples may have equal labels, a count of zero or no selected rows. The cache shows whether
that matters, and which micro-batches are more telling.
"""

import torch
from torch import Tensor

from gradcache._audit.examination import Verdict
from gradcache._cache.cache import Cache
from gradcache._inputs.reader import MicroBatch
from gradcache._joining import choice_matters
from gradcache._tower import Tower

_MOST_RETRIALS = 3  # For each verdict.


def telling_batches(tower: Tower, cache: Cache, verdict: Verdict) -> list[MicroBatch]:
    """Two micro-batches to examine in full, or none if there is no doubt that matters."""
    if verdict.forms is None or verdict.retrials >= _MOST_RETRIALS or len(tower.batches) < 2:
        return []
    for place, column in cache.columns.items():
        forms, is_blank = verdict.forms[place], place in verdict.blank
        if is_blank or choice_matters(tower, column, forms):
            # Without gradients, the inputs of later micro-batches are gone by now.
            pieces = column.pieces()[: None if tower.is_training else 2]
            first = next((i for i, piece in enumerate(pieces) if piece.any()), 0)
            others = [i for i in range(len(pieces)) if i != first]
            unlike = [i for i in others if _differ(pieces[i], pieces[first])]
            if unlike or not is_blank:
                seconds = unlike or others
                return [tower.batches[i] for i in (first, seconds[verdict.retrials % len(seconds)])]
    return []


def _differ(left: Tensor, right: Tensor) -> bool:
    """In their values, and not only in how often these are repeated."""
    if left.shape == right.shape or left.is_complex():
        return not torch.equal(left, right)
    return not torch.equal(left.unique(), right.unique())
