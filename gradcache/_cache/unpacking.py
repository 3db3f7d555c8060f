"""Gives the loss the outputs of packed micro-batches in the batch's own order and width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradcache._batches.packing import Origin, origin_of
from gradcache._cache.latents import Column
from gradcache._errors import UsageError


class Unpacking:
    def __init__(self) -> None:
        self._origins: list[Origin | None] = []  # One for each micro-batch.
        self._inputs: dict[int, Origin] = {}  # The first one's trimmed inputs, by position.
        self._widths: dict[int, list[int]] = {}  # Their widths in every micro-batch.
        self._passed: dict[int, Origin] = {}  # The outputs that are such inputs, by position.

    def note_inputs(self, leaves: list[Any]) -> None:
        found = {i: origin for i, leaf in enumerate(leaves) if (origin := origin_of(leaf))}
        if not self._origins:
            self._inputs = found
        self._origins.append(next(iter(found.values()), None))
        for position in found:
            self._widths.setdefault(position, []).append(leaves[position].shape[1])

    def note_outputs(self, inputs: list[Any], outputs: list[Any]) -> None:
        """Token labels that ride along get their own padding back, which may be -100."""
        for position, origin in self._inputs.items():
            for index, output in enumerate(outputs):
                if position < len(inputs) and output is inputs[position]:
                    self._passed[index] = origin

    def arrange(self, position: int, column: Column, joined: Tensor) -> Tensor:
        if column.shared or not any(self._origins):
            return joined
        origins = [origin for origin in self._origins if origin is not None]
        if len(origins) < len(self._origins):
            raise UsageError(
                "Only some micro-batches come straight from split(tokens=...), so the order of the "
                "rows is lost. Pass its tensors unchanged, and prepare them in `forward=`."
            )
        if column.rows != [len(origin.rows) for origin in origins]:
            raise UsageError(
                f"{column.name} does not have one row for each sample, so it cannot be put back in "
                "order after split(tokens=...). Keep samples on dimension 0, or split by rows."
            )
        joined = self._widen(position, column, joined)
        return joined.index_select(0, _order(origins).to(joined.device, non_blocking=True))

    def _widen(self, position: int, column: Column, joined: Tensor) -> Tensor:
        if joined.dim() < 2:
            return joined
        widths = [shape[1] for shape in column.pieces.shapes]
        source = next((self._inputs.get(i) for i, w in self._widths.items() if w == widths), None)
        origin = self._passed.get(position, source)
        may_be_embedding = (
            joined.dim() == 2 and joined.is_floating_point() and len(set(widths)) == 1
        )
        if origin is None or (may_be_embedding and position not in self._passed):
            return joined
        padding = origin.padding if position in self._passed else 0
        wide = joined.new_full(
            (len(joined), max(origin.width, *widths), *joined.shape[2:]), padding
        )
        if padding == 0:
            wide[:, : joined.shape[1]] = joined
            return wide
        for target, piece, width in zip(
            wide.split(column.rows), joined.split(column.rows), widths, strict=True
        ):
            target[:, :width] = piece[:, :width]
        return wide


def _order(origins: Sequence[Origin]) -> Tensor:
    """Pieces of several batches follow one another, each batch in its own order."""
    starts: dict[int, int] = {}
    keys = [
        (starts.setdefault(origin.key, len(starts)), row)
        for origin in origins
        for row in origin.rows
    ]
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__))
