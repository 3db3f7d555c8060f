"""Refuses a loss that needs more of the model's graph than the cached outputs."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradcache._cache.column import Column
from gradcache._errors import InexactError
from gradcache._torch.autograd import made_at
from gradcache._torch.modules import is_recomputed_weight
from gradcache._tower import Tower


def refuse_side_channels(
    borrowed: Sequence[Any], towers: Sequence[Tower], columns: Sequence[Column], end: int
) -> None:
    """`borrowed` are the nodes that the loss shares with graphs made before the clock read `end`.

    A value left in an attribute or by a hook is overwritten by each micro-batch, so the loss
    would see the last one's alone.
    """
    for column in columns:
        if column.was_differentiated:
            raise InexactError(
                f"The loss takes a gradient with respect to {column.name}, from which the model "
                "computes another output. The cache does not know how they are related. Return "
                "the first alone, and compute the other in the loss."
            )
    if not borrowed:
        return
    clocks = [sorted(call.clock for call in tower.first_calls.values()) for tower in towers]
    stops = [*(starts[0] for starts in clocks[1:]), end]
    for tower, starts, stop in zip(towers, clocks, stops, strict=True):
        weights = _recomputed_weights(tower)
        times = [made_at(node) for node in borrowed if node not in weights]
        read = {bisect_right(starts, time) - 1 for time in times if starts[0] <= time < stop}
        if len(starts) - 1 in read and len(read) < len(tower.batches):
            raise InexactError(
                "The loss reads a tensor that the forward pass left in an attribute or a hook, "
                "such as an auxiliary loss. That holds the last micro-batch's value only. Return "
                "it with one row for each sample: `forward=lambda m, b: (m(b), m.features)`."
            )


def _recomputed_weights(tower: Tower) -> set[Any]:
    """The nodes of weights that each forward computes anew, the same for every micro-batch."""
    return {
        value.grad_fn
        for module in tower.modules
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and is_recomputed_weight(module, name)
    }
