"""Picks the few rows that the audit tries, as one batch and as two pieces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from gradcache import _tree
from gradcache._audit.stillness import CannotAudit
from gradcache._errors import UsageError
from gradcache._inputs import packing, rows
from gradcache._inputs.reader import MicroBatch
from gradcache._torch.tensors import base, is_dense

_UNCUT = (
    "its micro-batches cannot be cut into samples or put together. Make them with "
    "`split(batch, size)`, or with `split(samples, size, collate=...)`"
)


@dataclass(frozen=True)
class Sample:
    """Two pieces of `size` samples each, as a step would see them, and the batch of both."""

    whole: Any
    pieces: tuple[Any, Any]
    untrimmed: tuple[Any, Any] | None  # The pieces with their padding back, if any was trimmed.
    size: int
    is_oversized: bool  # Whether `whole` is larger than a micro-batch.
    is_unusual: bool  # Whether a piece has one sample although the micro-batches have more.
    twice: Callable[[int], Any]  # The batch that holds one of the pieces twice.

    def without_trimming(self) -> "Sample":
        return replace(self, pieces=self.untrimmed or self.pieces, untrimmed=None)


def samples_of(batches: Sequence[MicroBatch], dim: int = 0) -> Iterator[Sample]:
    """A sample from the first of these micro-batches, and then another to confirm a finding.

    Their tensors are taken to have the samples on dimension `dim`.
    """
    try:
        sources = [_Source(batch, dim) for batch in batches[:2]]
    except UsageError as error:
        raise CannotAudit(_UNCUT) from error
    first, other = sources[0], sources[-1]
    plans = [((first, 0), (other, 0), min(first.count, other.count, 2))]
    for source in reversed(sources):
        if source.count >= 4 or (source.count > 1 and source is first):
            size = 2 if source.count >= 4 else 1
            plans.insert(0, ((source, size), (source, 0), size))
    most, found = max(batch.elements for batch in batches), 0
    for left, right, size in plans:
        pieces = tuple(source.take(size, skip) for source, skip in (left, right))
        full = tuple(source.take(size, skip, untrimmed=True) for source, skip in (left, right))
        # Rows of one micro-batch are cut out of it, since not all that can be cut can be joined.
        is_one = left[0] is right[0] and left[1] > 0
        whole = left[0].take(2 * size, 0, untrimmed=True) if is_one else rows.join(full)
        if whole is None or found == 2:
            continue
        found += 1
        restore, is_trimmed = first.restore, left[0].is_trimmed or right[0].is_trimmed
        yield Sample(
            whole=restore(whole),
            pieces=(restore(pieces[0]), restore(pieces[1])),
            untrimmed=(restore(full[0]), restore(full[1])) if is_trimmed else None,
            size=size,
            is_oversized=2 * size > first.count if not is_trimmed else _elements(whole) > most,
            is_unusual=size == 1 and first.count > 1,
            twice=partial(_twice, first, whole, size),
        )
    if not found:
        raise CannotAudit(_UNCUT)


def is_cut_along_dimension_one(batches: Sequence[MicroBatch]) -> bool:
    """Whether the micro-batches are views of one tensor, which differ only in that dimension."""
    firsts = [next(filter(is_dense, batch.peek()), None) for batch in batches[:2]]
    if len(firsts) < 2 or firsts[0] is None or firsts[1] is None:
        return False
    view, whole = firsts[0], base(firsts[0])
    if view.dim() != whole.dim() or whole is not base(firsts[1]):
        return False
    differ = [dim for dim in range(view.dim()) if view.shape[dim] != whole.shape[dim]]
    return differ == [1] and view.storage_offset() != firsts[1].storage_offset()


class _Source:
    """One micro-batch, with its samples on dimension 0."""

    def __init__(self, batch: MicroBatch, dim: int) -> None:
        items, self._dim = [_cut_off(item) for item in batch.peek()], dim
        self.is_trimmed = bool(batch.trimmed)
        self._batch, self._untrimmed = (
            self.restore(_tree.unflatten(each, batch.structure), contiguous=False)
            for each in (items, packing.untrimmed(items, batch.origins))
        )
        self.count = rows.count(self._batch)

    def take(self, size: int, skip: int, untrimmed: bool = False) -> Any:
        """The last `size` samples before the last `skip`. In packed text those are the shortest."""
        order = list(range(self.count - skip - size, self.count - skip))
        return rows.cut(self._untrimmed if untrimmed else self._batch, self.count, [size], order)[0]

    def restore(self, batch: Any, contiguous: bool = True) -> Any:
        """Swap the samples' dimension with dimension 0, in either direction."""

        def swap(x: Tensor) -> Tensor:
            swapped = x.transpose(0, self._dim) if x.dim() > self._dim else x
            return swapped.contiguous() if contiguous else swapped

        return _tree.map_tensors(swap, batch) if self._dim else batch


def _twice(source: _Source, whole: Any, size: int, side: int) -> Any:
    order = list(range(side * size, (side + 1) * size)) * 2
    return source.restore(rows.cut(whole, 2 * size, [2 * size], order)[0])


def _cut_off(item: Any) -> Any:
    """The audit's backward passes must not reach the leaf that stands in for an input."""
    is_trainable = isinstance(item, Tensor) and item.requires_grad
    return item.detach().requires_grad_() if is_trainable else item


def _elements(batch: Any) -> int:
    return sum(item.numel() for item in _tree.flatten(batch).items if isinstance(item, Tensor))
