"""Makes the batches that the audit tries: two pieces, and the whole of both."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._audit.messages import UNCUT, CannotAudit
from gradcache._cache.layout import is_binary, padded_like_its_rows
from gradcache._compat import base, storage_key
from gradcache._errors import UsageError
from gradcache._inputs import packing, rows
from gradcache._inputs.collating import Collation
from gradcache._inputs.lists import as_samples, has_lists_of_samples
from gradcache._inputs.reader import MicroBatch
from gradcache._random import Randomness
from gradcache._tensors import is_dense

_LARGEST_WHOLE = 2.5  # In micro-batches. Padding can make two of them much more than twice one.
_FEW_ELEMENTS = 256  # A micro-batch of this size fits anywhere.
_MOST_SEARCHED = 16  # Micro-batches that are searched for a padded row.

Pair = tuple[MicroBatch, MicroBatch]
Part = tuple[MicroBatch, range]  # Some of its samples.


@dataclass(frozen=True, eq=False)
class Sample:
    """Two pieces as a step would see them. `whole(0, 1)` is the batch of both, in that order."""

    piece: Callable[[int], Any]
    whole: Callable[..., Any]
    sizes: tuple[int, int]
    untrimmed: Callable[[int], Any] | None = None  # A piece with its padding, if it was trimmed.

    def without_trimming(self) -> "Sample":
        return replace(self, piece=self.untrimmed, untrimmed=None) if self.untrimmed else self


class _Constant:
    """Hides a tensor from the code that cuts and joins."""

    def __init__(self, tensor: Tensor) -> None:
        self.get = tensor.clone

    def __call__(self) -> Tensor:
        return self.get()


class Source:
    """One way to read a stream's micro-batches as samples. A guess must be borne out."""

    dim, is_guess = 0, False

    def __init__(self, batches: Sequence[MicroBatch]) -> None:
        self.batches = batches

    def count(self, batch: MicroBatch) -> int:
        raise NotImplementedError

    def sample(self, first: Part, second: Part) -> Sample:
        raise NotImplementedError

    def few(self, pair: Pair) -> Sample:
        """As many of the last samples as fit in one graph, up to four, but at least two."""
        for batch in pair:
            if (count := self.count(batch)) > 1:
                size = 2 if count >= 4 else 1
                last = range(count)[-2 * size :]
                return self.sample((batch, last[:size]), (batch, last[size:]))
        return self.in_full(pair)

    def uneven(self, pair: Pair) -> Sample:
        """Only pieces of two sizes show how a mean is weighted."""
        first, second = (range(self.count(batch)) for batch in pair)
        if len(second) > 1:
            return self.sample((pair[0], first[-1:]), (pair[1], second[-2:]))
        both = self.in_full(pair)
        sides = ((1,), (0, 1))
        return Sample(
            lambda side: both.whole(*sides[side]),
            lambda *order: both.whole(*(each for side in order for each in sides[side])),
            (both.sizes[1], sum(both.sizes)),
        )

    def in_full(self, pair: Pair, room: float = 2) -> Sample:
        """Two whole micro-batches, or as much of them as stays near that size when joined."""
        spans = [range(self.count(batch)) for batch in pair]
        if pair[0] is pair[1] and (half := len(spans[0]) // 2):
            spans = [spans[0][:half], spans[0][half:]]
        if room < 2:
            rows = max(1, int(room * max(map(self.count, pair))) // 2)
            spans = [span[-rows:] for span in spans]
        most = _LARGEST_WHOLE * max(_FEW_ELEMENTS, *(batch.elements for batch in self.batches))
        each = max(_padded_elements(batch) / self.count(batch) for batch in pair)
        while sum(map(len, spans)) * each > most and max(map(len, spans)) > 2:
            longer = int(len(spans[1]) > len(spans[0]))
            spans[longer] = spans[longer][len(spans[longer]) // 3 :]
        return self.sample((pair[0], spans[0]), (pair[1], spans[1]))


class Collated(Source):
    """The user's samples, collated again."""

    def __init__(self, batches: Sequence[MicroBatch], collation: Collation) -> None:
        super().__init__(batches)
        self._collation, self._samples = collation, dict[MicroBatch, list[Any]]()

    def fetch(self, batches: Sequence[MicroBatch], random: Randomness) -> bool:
        """A micro-batch whose samples were not kept gets those of one of the first two."""
        wanted, collation = list(dict.fromkeys(batches)), self._collation
        with random.undone():  # A sampler may draw.
            found = collation.samples_of([batch.index for batch in wanted])
            for batch, own in zip(wanted, found, strict=True):
                self._samples[batch] = own or collation.samples_of([batch.index % 2])[0] or []
        if not all(self._samples.values()):
            raise CannotAudit(UNCUT)
        collate = partial(collation.collate_copies, self._samples[wanted[0]])
        if random.spared:
            random.drawn_by(collate)
        start, made = random.capture(), _tree.flatten(collate()).items
        random.restore(start)
        if _form(made) != _form(wanted[0].peek()):
            raise CannotAudit("its micro-batches were changed after they were collated")
        return True

    def has_one_row_each(self, batch: MicroBatch) -> bool:
        return batch.count() == self.count(batch)

    def count(self, batch: MicroBatch) -> int:
        return len(self._samples[batch])

    def sample(self, *parts: Part) -> Sample:  # type: ignore[override]
        pieces = [self._samples[batch][span.start : span.stop] for batch, span in parts]

        def whole(*sides: int) -> Any:
            batch = self._collation.collate_copies([x for side in sides for x in pieces[side]])
            # The collator may add a tensor of its own, to which the model must not write.
            return _private(batch, parts[0][0].peek())

        return Sample(whole, whole, (len(pieces[0]), len(pieces[1])))


class Rows(Source):
    """Micro-batches that are cut on `dim`. With `has_lists`, lists hold samples too."""

    def __init__(
        self,
        batches: Sequence[MicroBatch],
        dim: int = 0,
        has_lists: bool = False,
        is_guess: bool = True,
    ) -> None:
        super().__init__(batches)
        self.dim, self._has_lists, self.is_guess = dim, has_lists, is_guess
        self._loaded: dict[tuple[MicroBatch, bool], Any] = {}
        # A tensor that every micro-batch has is a constant, whatever its shape.
        first, last = ([x for x in batches[end].peek() if isinstance(x, Tensor)] for end in (0, -1))
        same = [x for x in first if any(x is other for other in last)]
        self._constants = {id(x): _Constant(x) for x in same if len(same) < len(first)}

    def _load(self, batch: MicroBatch, padded: bool = False) -> Any:
        if (key := (batch, padded and bool(batch.trimmed))) not in self._loaded:
            items = packing.untrimmed(batch.peek(), batch.origins) if key[1] else batch.peek()
            whole = _tree.unflatten([self._constants.get(id(x), x) for x in items], batch.structure)
            self._loaded[key] = self._swap(as_samples(whole) if self._has_lists else whole)
        return self._loaded[key]

    def count(self, batch: MicroBatch) -> int:
        try:
            return rows.count(self._load(batch))
        except UsageError:
            raise CannotAudit(UNCUT) from None

    def _cut(self, part: Part, padded: bool) -> Any:
        batch, span = part
        sizes = [size for size in (span.start, len(span), self.count(batch) - span.stop) if size]
        return rows.cut(self._load(batch, padded), self.count(batch), sizes)[bool(span.start)]

    def sample(self, *parts: Part) -> Sample:  # type: ignore[override]
        pieces, padded = ([self._cut(part, each) for part in parts] for each in (False, True))
        sizes, joinable = (len(parts[0][1]), len(parts[1][1])), padded
        if ragged := _ragged(padded):
            if alike := self._padded_alike(padded, ragged):
                joinable = alike
            else:
                pieces = padded = joinable = _cropped(padded, ragged)
        given = _tree.flatten([pieces, padded]).items

        def whole(*sides: int) -> Any:
            if len(set(sides)) == 1:  # On its own, a piece needs no more padding.
                batch, count = padded[sides[0]], sizes[sides[0]]
                order = [*range(count)] * len(sides)
            else:
                batch, count = rows.join(joinable), sum(sizes)
                order = [side * sizes[0] + row for side in sides for row in range(sizes[side])]
            if batch is None:
                raise CannotAudit(UNCUT)
            if order != [*range(count)]:
                (batch,) = rows.cut(batch, count, [len(order)], order)
            return _private(self._swap(batch), given)

        def piece(among: list[Any], side: int) -> Any:
            return _private(self._swap(among[side]), given)

        untrimmed = partial(piece, padded) if any(batch.trimmed for batch, _ in parts) else None
        return Sample(partial(piece, pieces), whole, sizes, untrimmed)

    def _padded_alike(self, pieces: list[Any], ragged: list[int]) -> list[Any] | None:
        """The pieces at one width, if a mask or rows of zeros show how the loader pads."""
        flats = [_tree.flatten(piece) for piece in pieces]
        others = (_tree.flatten(self._load(each)) for each in self.batches[:_MOST_SEARCHED])
        alike = [*flats, *(flat for flat in others if flat.structure == flats[0].structure)]
        columns = [[flat.items[place] for flat in alike] for place in ragged]
        if any(len({x.shape[2:] for x in column}) > 1 for column in columns):
            return None
        masks = [column for column in columns if is_binary(column)]
        zeros = ([x.reshape(*x.shape[:2], -1).any(2) for x in column] for column in columns)
        masks = masks or list(zeros)
        for place, column in zip(ragged, columns, strict=True):
            if (layout := padded_like_its_rows(column, masks)) is None or layout.is_placeholder:
                return None
            parts = layout.join(column[:2]).split([len(x) for x in column[:2]])
            flats[0].items[place], flats[1].items[place] = parts
        return [_tree.unflatten(*flat) for flat in flats]

    def _swap(self, batch: Any) -> Any:
        """Swap the samples' dimension with dimension 0, in either direction."""
        if not self.dim:
            return batch
        return _tree.map_tensors(
            lambda x: x.transpose(0, 1).contiguous() if x.dim() > 1 else x, batch
        )


class Concatenated(Source):
    """Whole micro-batches, for tensors that have different numbers of rows for a sample."""

    is_guess = True

    def count(self, batch: MicroBatch) -> int:
        return 1

    def sample(self, *parts: Part) -> Sample:  # type: ignore[override]
        items, structure = [batch.peek() for batch, _ in parts], parts[0][0].structure
        others = ((a, b) for a, b in zip(*items, strict=False) if not (is_dense(a) and a.dim()))
        if structure != parts[1][0].structure or any(a is not b for a, b in others):
            raise CannotAudit(UNCUT)

        def whole(*sides: int) -> Any:
            columns = zip(*(items[side] for side in sides), strict=True)
            joined = [torch.cat(x) if is_dense(x[0]) and x[0].dim() else x[0] for x in columns]
            return _private(_tree.unflatten(joined, structure), items[0])

        return Sample(whole, whole, (1, 1))


def readings(batches: Sequence[MicroBatch], is_known: bool) -> Iterator[Source]:
    """The ways in which these micro-batches may have been cut, the likeliest first."""
    if is_known:
        yield Rows(batches, is_guess=False)
    elif _are_views_on_dimension_one(batches):
        yield Rows(batches, dim=1, is_guess=False)
    else:
        first = (_tree.unflatten(x.peek(), x.structure) for x in batches[:_MOST_SEARCHED])
        has_lists = any(map(has_lists_of_samples, first))
        if has_lists or _has_one_leading_size(batches[0], batches[:2][-1]):
            yield Rows(batches, has_lists=has_lists)
        yield Concatenated(batches)
        if not has_lists:
            yield Rows(batches, dim=1)


def _has_one_leading_size(first: MicroBatch, second: MicroBatch) -> bool:
    """Whether no tensor with a single row, which would pass for a constant, varies."""
    sizes = {shape[0] for shape in first.shapes if shape}
    if 1 not in sizes or len(sizes) == 1 or first.count() == 1:
        return True
    pairs = zip(first.peek(), second.peek(), strict=False)
    singles = ((a, b) for a, b in pairs if is_dense(a) and is_dense(b) and a.shape[:1] == (1,))
    return all(a.shape != b.shape or torch.equal(a, b) for a, b in singles)


def _are_views_on_dimension_one(batches: Sequence[MicroBatch]) -> bool:
    """Whether the micro-batches are views of one tensor, which differ only in that dimension."""
    view, other = (next(filter(is_dense, x.peek()), None) for x in (batches[0], batches[-1]))
    if view is None or other is None:
        return False
    whole = base(view)
    if view.dim() != whole.dim() or whole is not base(other):
        return False
    differ = [dim for dim in range(view.dim()) if view.shape[dim] != whole.shape[dim]]
    return differ == [1] and view.storage_offset() != other.storage_offset()


def _ragged(pieces: list[Any]) -> list[int]:
    """The positions of the tensors whose widths keep the pieces from being joined."""
    left, right = map(_tree.flatten, pieces)
    pairs = enumerate(zip(left.items, right.items, strict=False))
    tensors = [(place, a, b) for place, (a, b) in pairs if is_dense(a) and is_dense(b)]
    ragged = [place for place, a, b in tensors if a.dim() == b.dim() and a.shape[1:] != b.shape[1:]]
    return (
        ragged if ragged and left.structure == right.structure and rows.join(pieces) is None else []
    )


def _cropped(pieces: list[Any], ragged: list[int]) -> list[Any]:
    """Without a known padding, the pieces can still be joined where they overlap."""
    flats = [_tree.flatten(piece) for piece in pieces]
    for place in ragged:
        sizes = map(min, *(flat.items[place].shape[1:] for flat in flats))
        overlap = (slice(None), *map(slice, sizes))
        for flat in flats:
            flat.items[place] = flat.items[place][overlap].contiguous()
    return [_tree.unflatten(*flat) for flat in flats]


def private_copy(batch: MicroBatch) -> Any:
    return _private(_tree.unflatten(items := batch.peek(), batch.structure), items)


def _private(batch: Any, given: list[Any]) -> Any:
    """The batch without a graph, and with copies of the tensors that it shares with `given`."""
    shared = {storage_key(item) for item in given if is_dense(item)}

    @cache  # A tensor that appears twice stays one tensor.
    def private(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return tensor.detach().requires_grad_().clone()
        return tensor.clone() if not is_dense(tensor) or storage_key(tensor) in shared else tensor

    items, structure = _tree.flatten(batch)
    items = [x() if type(x) is _Constant else x for x in items]
    return _tree.unflatten([private(x) if isinstance(x, Tensor) else x for x in items], structure)


def _form(items: list[Any]) -> set[tuple[int, bool]]:
    return {(x.dim(), x.is_floating_point()) for x in items if isinstance(x, Tensor)}


def _padded_elements(batch: MicroBatch) -> float:
    growth = (origin.width / max(origin.trimmed_width, 1) for origin in batch.origins.values())
    return batch.elements * max([1, *growth])
