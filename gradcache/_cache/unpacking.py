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
        self._origins: list[dict[int, Origin]] = []  # Each micro-batch's, by position.
        self._widths: set[tuple[int, ...]] = set()
        # What the model gives for a short row that is not trimmed, if `needs_sample`.
        self.sample: list[Any] | None = None

    @property
    def is_packed(self) -> bool:
        return bool(self._origins and self._origins[0])

    def note(self, leaves: list[Any]) -> None:
        """Take the record off a micro-batch's tensors."""
        found = {i: origin for i, leaf in enumerate(leaves) if (origin := origin_of(leaf))}
        self._origins.append(found)
        if bool(found) != self.is_packed:
            raise UsageError(
                "Only some micro-batches come from split(tokens=...), so the order of the rows is "
                "lost. Pass its tensors as they are, and prepare them in `forward=`."
            )
        if found:
            self._widths.add(tuple(leaves[position].shape[1] for position in found))
            for position in found:
                leaves[position] = leaves[position].as_subclass(Tensor)

    def needs_sample(self, columns: Sequence[Column]) -> bool:
        """Whether an output may be token-level. Only an untrimmed call shows how it is padded."""
        if not self.is_packed:
            return False
        constant = [max(each) for each in zip(*self._widths, strict=True) if len(set(each)) == 1]
        for column in columns:
            widths = {shape[1] for shape in column.pieces.shapes if len(shape) > 1}
            # Near the input's width counts too: a language model drops a position.
            if len(widths) > 1 or any(abs(w - c) <= 2 for w in widths for c in constant):
                return True
        return False

    def untrimmed(self, leaves: list[Any]) -> list[Any]:
        """The last micro-batch, which has the shortest rows, with its padding put back."""
        leaves = list(leaves)
        for position, origin in self._origins[-1].items():
            leaves[position] = _pad(leaves[position].detach(), origin.width, origin.padding)
        return leaves

    def arrange(self, position: int, column: Column, joined: Tensor) -> Tensor:
        if column.shared or not self.is_packed:
            return joined
        origins = [next(iter(found.values())) for found in self._origins]
        if column.rows != [len(origin.rows) for origin in origins]:
            raise UsageError(
                f"{column.name} does not have one row for each sample, so it cannot be put back in "
                "order after split(tokens=...). Keep samples on dimension 0, or split by rows."
            )
        if self.sample is not None and joined.dim() > 1:
            joined = _widen(column, joined, self.sample[position])
        return joined.index_select(0, _order(origins).to(joined.device, non_blocking=True))


def _widen(column: Column, joined: Tensor, sample: Tensor) -> Tensor:
    width = max(sample.shape[1], joined.shape[1])
    is_real = joined.is_floating_point() or joined.is_complex()
    if is_real and (column.last_trainable is not None or joined.dim() > 2):
        return _pad(joined, width, 0)
    # Labels and masks must get back what marks their padding, such as -100.
    pieces = zip(joined.split(column.rows), column.pieces.shapes, strict=True)
    return torch.cat([_pad(piece[:, : shape[1]], width, sample[0, -1]) for piece, shape in pieces])


def _pad(tensor: Tensor, width: int, padding: Any) -> Tensor:
    if width == tensor.shape[1]:
        return tensor
    rest = tensor.new_empty(len(tensor), width - tensor.shape[1], *tensor.shape[2:])
    rest[...] = padding
    return torch.cat([tensor, rest], dim=1)


def _order(origins: Sequence[Origin]) -> Tensor:
    """Pieces of several batches follow one another, each batch in its own order."""
    starts: dict[int, int] = {}
    keys = [
        (starts.setdefault(origin.key, len(starts)), row)
        for origin in origins
        for row in origin.rows
    ]
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__))
