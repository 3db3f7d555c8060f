"""Refuses a loss that needs more of the model's graph than the cached outputs."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradcache._errors import InexactError
from gradcache._state.buffers import is_recomputed_weight
from gradcache._tower import Tower


def refuse_side_channels(borrowed: Sequence[Any], towers: Sequence[Tower], end: int) -> None:
    """`borrowed` are the nodes that the loss shares with graphs made before the clock read `end`.

    A value left in an attribute or by a hook is overwritten by each micro-batch, so the loss
    would see the last one's alone.
    """
    for column in (column for tower in towers for column in tower.latents.columns.values()):
        if column.was_differentiated:
            raise InexactError(
                f"The loss takes a gradient with respect to {column.name}, from which the model "
                "computes another output. The cache does not know how they are related. Return "
                "the first alone, and compute the other in the loss."
            )
    if not borrowed:
        return
    stops = [*(tower.batches[0].clock for tower in towers[1:]), end]
    for tower, stop in zip(towers, stops, strict=True):
        starts = [batch.clock for batch in tower.batches]
        weights = _recomputed_weights(tower)
        read = {
            bisect_right(starts, node._sequence_nr()) - 1
            for node in borrowed
            if starts[0] <= node._sequence_nr() < stop and node not in weights
        }
        if len(starts) - 1 in read and len(read) < len(starts):
            raise InexactError(
                "The loss reads a tensor that the forward pass left in an attribute or a hook, "
                "such as an auxiliary loss. That holds the last micro-batch's value only. Return "
                "it with one row for each sample: `forward=lambda m, b: (m(b), m.features)`."
            )


def _recomputed_weights(tower: Tower) -> set[Any]:
    """These are the same for every micro-batch."""
    return {
        value.grad_fn
        for module in tower.reach.modules
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and is_recomputed_weight(module, name)
    }
