"""Packs a stream from `split(tokens=...)` again, this time without its left padding.

Trimming on the left shifts the tokens, which changes the result of some models. So `split` leaves
that padding, and a step trims it once the audit has shown that this changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._errors import UsageError
from gradcache._inputs import encodings, packing, rows
from gradcache._inputs.adapters.text import POSITIONS
from gradcache._inputs.encodings import MASK, Encoding, Trim
from gradcache._inputs.packing import Budget
from gradcache._inputs.reader import Reader


class LeftPadded:
    """One whole batch, some of whose encodings are padded on the left."""

    def __init__(self, batch: Any, budget: Budget) -> None:
        self._batch, self._budget = batch, budget
        found = list(encodings.find(batch))
        self._trims = [Trim.of(each, encodings.is_left_padded(each)) for each in found]
        self._widths = [each[MASK].shape[1] for each in found]
        # For each encoding, the entries that would lose columns on the left.
        self.trimmed = tuple(
            tuple(trim.keys) if trim.is_left and trim.lengths.min() < width else ()
            for trim, width in zip(self._trims, self._widths, strict=True)
        )

    @staticmethod
    def of(reader: Reader) -> "LeftPadded | None":
        """The batch that the stream's micro-batches make up, with whatever was added to them."""
        batches = list(reader.read())
        origins = [next(iter(batch.origins.values())) for batch in batches]
        inputs = {id(proxy): tensor for tensor, proxy in reader.proxies.items()}
        pieces = []
        for batch in batches:
            items = [inputs.get(id(item), item) for item in batch.load()]
            pieces.append(_tree.unflatten(packing.untrimmed(items, batch.origins), batch.structure))
        budgets, order = (
            {origin.budget for origin in origins},
            packing.original_order(origins).tolist(),
        )
        budget, whole = budgets.pop(), rows.join(pieces)
        if budgets or budget is None or whole is None or not packing.has_padded_text(whole):
            return None
        total = len(order)
        try:  # This also shows whether entries that were added to the pieces can be cut.
            (whole,) = rows.cut(whole, total, [total], None if order == sorted(order) else order)
        except UsageError:
            return None
        found = LeftPadded(whole, budget)
        return found if any(found.trimmed) else None

    def with_positions(self) -> "LeftPadded | None":
        """The batch with `position_ids`, by which trimmed tokens can keep their positions.

        None if it has them, or holds more than text: an image may take up positions in its own way.
        """
        found = zip(encodings.find(self._batch), self._trims, strict=True)
        for encoding, trim in found:
            tensors = {key for key, value in encoding.items() if isinstance(value, Tensor)}
            if trim.is_left and (POSITIONS in encoding or not tensors <= set(trim.keys)):
                return None
        return LeftPadded(encodings.rewritten(self._batch, _numbered), self._budget)

    def repacked(self) -> list[Any]:
        return packing.repack(self._batch, self._budget, self._trims)


def _numbered(encoding: Encoding) -> Encoding:
    if not encodings.is_left_padded(encoding):
        return encoding
    mask = encoding[MASK]
    columns = torch.arange(mask.shape[1], device=mask.device)
    return {**encoding, POSITIONS: columns.expand(mask.shape)}
