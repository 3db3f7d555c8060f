"""Reads the user's micro-batches once, and keeps them for the replay."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import permutations
from operator import length_hint
from typing import Any

import torch
from torch import Tensor

from gradcache import _cudagraphs, _tree
from gradcache._compat import storage_key, version
from gradcache._errors import InexactError, UsageError
from gradcache._inputs import rows, subclasses
from gradcache._inputs.collating import Collation, iterate
from gradcache._inputs.loaders import unshared, without_refills
from gradcache._inputs.packing import Origin, Packed, lost_order, origin_of, receive, untrimmed
from gradcache._memory.files import Files, about_to_use, owner_of, trim_heap
from gradcache._memory.store import OffloadStore, Stored
from gradcache._process import handle_interrupt
from gradcache._random import RandomState
from gradcache._tensors import is_plain


class MicroBatch:
    """One micro-batch, flattened into its items, and how it was cut from the whole batch."""

    def __init__(
        self,
        stream: int,
        index: int,
        flat: _tree.Flat,
        origins: dict[int, Origin],
    ) -> None:
        self.files = owner_of(flat.items)  # Those of `group`, if it lies in one.
        self._stream, self.index, self.structure = stream, index, flat.structure
        self.drawn: RandomState | None = None  # Where a loader left the generators after it.
        self.is_released = False
        self._hold(flat.items, origins)

    def _hold(self, items: list[Any], origins: dict[int, Origin]) -> None:
        self._items, self.origins = items, origins  # Origins are those of its packed items.
        self._arrived: list[Any] | None = None
        self._labels: dict[Stored, Callable[[Tensor], Tensor]] = {}  # For stored subclasses.
        self.shapes = tuple(
            [x.shape for x in self._items if isinstance(x, Tensor) and not x.is_nested]
        )
        self.kind: Hashable = self._stream, self.shapes  # Graphs of one kind usually have one size.
        self.elements = sum(map(torch.Size.numel, self.shapes))
        self.rows = max([shape[0] for shape in self.shapes if shape], default=None)  # The most.

    def count(self, dim: int = 0) -> int:
        """Its samples, as far as they show."""
        if self.origins:
            return len(next(iter(self.origins.values())).rows)
        if self.is_released:
            return self.rows or 1
        return rows.count_or_largest(_tree.unflatten(self.peek(), self.structure), dim)

    def load(self) -> list[Any]:
        """Its items, fetched from the offload store if they wait there."""
        if self.files and about_to_use(4 * self.elements):
            trim_heap()  # The model's copies of its inputs leave gaps in the heap too.
        if self._arrived is not None:
            items, self._arrived = self._arrived, None
            return items
        if Stored not in map(type, self._items):
            return self._items
        loaded = {item: item.load() for item in self._items if type(item) is Stored}
        loaded |= {item: attach(loaded[item]) for item, attach in self._labels.items()}
        return [loaded[item] if type(item) is Stored else item for item in self._items]

    def peek(self) -> list[Any]:
        """Its items, for a look that leaves the next `load` as cheap as it is."""
        return self.load() if self._arrived is None else self._arrived

    @property
    def trimmed(self) -> frozenset[int]:
        """Which of its packed items, counted in order, are narrower than in the whole batch."""
        origins = enumerate(self.origins.values())
        return frozenset(n for n, origin in origins if origin.trimmed_width < origin.width)

    @property
    def is_left_trimmed(self) -> bool:
        """Whether it comes from a stream that was packed again without its left padding."""
        return any(origin.is_left for origin in self.origins.values())

    def untrim(self) -> None:
        if self.trimmed:
            items = untrimmed(self.load(), self.origins)
            origins = {p: replace(o, trimmed_width=o.width) for p, o in self.origins.items()}
            self._hold(items, origins)

    def whole(self) -> Any:
        """The micro-batch as the user made it."""
        return _tree.unflatten(self.load(), self.structure)

    def put_away(self, store: OffloadStore, has_device: bool) -> None:
        """Move its tensors to the offload store. One from a device needs a device to go back to."""
        stored: dict[int, Stored] = {}
        for item in self._items:
            is_data = isinstance(item, Tensor) and not item.requires_grad and id(item) not in stored
            if is_data and subclasses.is_labelled(item) and (item.is_cpu or has_device):
                stored[id(item)] = store.put(subclasses.plain(item), compact=False)
                self._labels[stored[id(item)]] = subclasses.label_of(item)
            elif is_data and (type(item) is Tensor if item.is_cpu else has_device):
                stored[id(item)] = store.put(item, compact=False)
        # The next `load` takes the originals, rather than fetch what was just put away.
        self._arrived, self._items = self._items, [stored.get(id(x), x) for x in self._items]

    def note_write(self, inputs: list[Any]) -> None:
        """The model has written to some of these copies of its items."""
        if len(self.shapes) > 1:
            _refuse_write_to_shared_memory(self._items, inputs, self.structure)

    def drop_originals(self) -> None:
        self._arrived = None

    def release(self) -> None:
        self._items, self._labels, self.files = [], {}, None
        self.is_released = True


class Reader:
    """One stream of micro-batches.

    An input that requires a gradient is replaced by a proxy, a leaf with the same values. Whatever
    made the input is then backpropagated once, after all replays.
    """

    def __init__(self, source: Iterable[Any], store: OffloadStore, has_device: bool) -> None:
        self.batches: list[MicroBatch] = []  # Those read so far.
        self.proxies: dict[Tensor, Tensor] = {}
        self.is_in_memory = isinstance(source, (list, tuple, range))
        self.is_in_order = getattr(source, "is_in_order", False)  # As `split` by rows says.
        self.doubt: str | None = getattr(source, "doubt", None)  # About how `split` read a list.
        self.collation: Collation | None = getattr(source, "collation", None)
        self._length = length_hint(source)
        if isinstance(files := getattr(source, "files", None), Files):
            store.lead(files)
        if _cudagraphs.in_use() and self.is_in_memory:
            source = _cudagraphs.rescue_inputs(source)
        self._source, self._store, self._has_device = source, store, has_device
        self.is_done = False  # Whether it has been read to its end.
        self._unread: Iterator[Any] | None = None

    def __length_hint__(self) -> int:
        return len(self.batches) if len(self.batches) > self._length else self._length

    def read(self, put_away: bool = True) -> Iterator[MicroBatch]:
        """All micro-batches. With `put_away`, those that a loader makes wait in the store."""
        index = 0
        while index < len(self.batches) or self._read_next(put_away and not self.is_in_memory):
            yield self.batches[index]
            self.batches[index].drop_originals()
            index += 1
        if not self.batches:
            raise UsageError(
                "There are no micro-batches. Pass at least one. A generator is empty the second "
                "time it is read, so make a new one for each step."
            )

    @property
    def has_left_padding(self) -> bool:
        """Whether this is a list from `split(tokens=...)`, which has left such padding in place."""
        origins = next(self.read()).origins.values() if self.is_in_memory else ()
        return any(origin.budget for origin in origins)

    def switch_to(self, source: Iterable[Any]) -> Iterable[Any]:
        """Read other micro-batches of the same samples instead. Returns the present ones."""
        present, self._source, self._unread = self._source, source, None
        self._length = length_hint(source)
        self.batches.clear()
        self.proxies.clear()
        return present

    def _read_next(self, put_away: bool) -> bool:
        if put_away:
            handle_interrupt()
        if self._unread is None:
            source, collation = iterate(self._source)
            self.collation = self.collation or collation
            source = without_refills(source) if put_away else source
            self._unread = iter(source) if self.is_in_memory else unshared(source)
        for given in self._unread:
            batch = self._record(given)
            if put_away:
                batch.put_away(self._store, self._has_device)
            return True
        self.is_done = True
        return False

    def _record(self, given: Any) -> MicroBatch:
        flat, origins = _tree.flatten(given), {}
        plain: dict[int, tuple[Tensor, Tensor]] = {}  # A tensor that appears twice stays one.
        for position, item in enumerate(flat.items):
            if type(item) is Packed:
                origin = origin_of(item)
                _, item = plain.setdefault(id(item), (item, item.as_subclass(Tensor)))
                flat.items[position] = item
                if origin:
                    origins[position] = origin
                    receive(item, origin)
            if isinstance(item, Tensor) and item.requires_grad and torch.is_grad_enabled():
                flat.items[position] = self.proxies.setdefault(item, item.detach().requires_grad_())
        if plain and not origins:
            raise lost_order()
        if origins:  # Those of the text. The others matter only if nothing else has the order.
            of_text = {position: origin for position, origin in origins.items() if origin.width}
            origins = of_text or dict([origins.popitem()])
        if self.batches and bool(origins) != bool(self.batches[0].origins):
            raise UsageError(
                "Only some micro-batches come from split(tokens=...), so the order of the rows is "
                "lost. Pass its tensors as they are, and prepare them in `forward=`."
            )
        self.batches.append(MicroBatch(id(self), len(self.batches), flat, origins))
        if files := self.batches[-1].files:  # The group itself is gone after `zip(*batches)`.
            self._store.lead(files)
        return self.batches[-1]


def _refuse_write_to_shared_memory(
    items: list[Any], copies: list[Any], structure: _tree.Node | None
) -> None:
    """The model gets separate copies of inputs that overlap, so a write would reach only one."""
    places = [place for place, item in enumerate(items) if is_plain(item) and item.numel()]
    for written, other in permutations(places, 2):
        is_apart = copies[written] is not copies[other]
        if is_apart and version(copies[written]) and _overlap(items[written], items[other]):
            paths = _tree.paths(structure, "batch")
            raise InexactError(
                f"The forward writes to {paths[written]}, which shares memory with {paths[other]}. "
                "Each is copied on its own, so the write would not reach the other as it does in "
                "the full batch. Compute out of place, or pass one tensor and take its views in "
                "`forward=`."
            )


def _overlap(left: Tensor, right: Tensor) -> bool:
    """Whether they have an element in common. Two columns of one matrix have none."""
    if storage_key(left) != storage_key(right) or left.element_size() != right.element_size():
        return False
    starts = [int(x.storage_offset()) for x in (left, right)]
    stops = [start + _extent(x) for start, x in zip(starts, (left, right), strict=True)]
    if max(starts) >= min(stops):
        return False
    marks = torch.zeros(max(stops) - min(starts), dtype=torch.bool, device="cpu")
    first, second = (
        marks.as_strided(x.shape, x.stride(), start - min(starts))
        for start, x in zip(starts, (left, right), strict=True)
    )
    first.fill_(True)
    return bool(second.any())


def _extent(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
