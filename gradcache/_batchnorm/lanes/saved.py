"""What graphs save for their backward passes: counted and dropped, or kept in the stash."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradcache._batchnorm.lanes.lane import CannotTakeTurns, Lane
from gradcache._batchnorm.lanes.paging import SMALL, Layout
from gradcache._errors import InexactError
from gradcache._memory.stash import Stash, Stored
from gradcache._torch.tensors import (
    alive,
    base,
    is_dense,
    is_plain,
    outside_modes,
    storage_key,
    version,
)


def storages_of(tensors: Iterable[Tensor]) -> set[int]:
    return {storage_key(tensor) for tensor in tensors if is_dense(tensor)}


class Dropped:
    """For forwards that get no backward pass from us. `resident` storages are not counted."""

    def __init__(self, resident: Container[int]) -> None:
        self.size = 0  # The bytes that the graphs would have held.
        self._resident = resident
        self._boxes: list[list[Tensor]] = []

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self.pack, _unbox)

    def pack(self, tensor: Tensor) -> list[Tensor]:
        self._boxes.append([tensor])  # Until the turn ends, for a gradient inside the forward.
        return self._boxes[-1]

    def end_turn(self) -> None:
        with outside_modes():
            tensors = (box.pop() for box in self._boxes if box)
            sizes = {storage_key(x): x.nbytes for x in tensors if is_dense(x)}
        self.size += sum(size for key, size in sizes.items() if key not in self._resident)
        self._boxes.clear()


def _unbox(box: list[Tensor]) -> Tensor:
    if not box:
        raise CannotTakeTurns("its forward takes a gradient across a BatchNorm call")
    return box[0]


@dataclass(eq=False)
class _Span:
    """A stretch of one storage, which several saved tensors may share."""

    owner: ref[Tensor]
    stored: Stored | None
    is_original: bool  # Whether the stash holds that memory itself, and not a copy.
    device: torch.device
    length: int
    call: int  # The number of the model's call that saved it.
    at_hand: Tensor | None = None
    version: int = 0  # Of the stash's tensor, where that is the original.
    uses: int = 0


class _Saved(NamedTuple):
    """One saved tensor."""

    span: _Span
    layout: Layout


class Stashed:
    """Keeps the saved tensors of many graphs in the stash, each storage once.

    `weights` stay where they are. `buffers` are copied, as something may write to them before the
    backward pass: once, or in every call if they are among those that a forward `changes`.
    """

    def __init__(
        self, stash: Stash, weights: set[int], buffers: set[int], changes: set[int]
    ) -> None:
        self._stash, self._weights, self._buffers, self._changes = stash, weights, buffers, changes
        self._spans: dict[Hashable, _Span] = {}  # Those of this call and the one before.
        self._call = 0
        self._loaded: WeakSet[_Span] = WeakSet()
        self._lane: Lane | None = None

    def for_next_call(self) -> saved_tensors_hooks:
        self._spans = {key: span for key, span in self._spans.items() if span.call == self._call}
        self._call += 1
        return saved_tensors_hooks(self.pack, self._unpack)

    def serve(self, lane: Lane | None) -> None:
        """Load for this lane from now on, and let go of what was loaded for another."""
        self._spans.clear()
        self._lane = lane
        while self._loaded:
            self._loaded.pop().at_hand = None

    def pack(self, tensor: Tensor) -> _Saved | tuple[Tensor, int | None]:
        with outside_modes():
            owner, tensor = base(tensor), tensor.detach()
            if not is_plain(tensor) or (storage := storage_key(tensor)) in self._weights:
                return tensor, None
            if storage in self._buffers and tensor.nbytes < SMALL:
                return tensor.clone(), None
            if tensor.nbytes < SMALL or tensor.is_complex():
                return tensor, version(tensor)
            return self._save(tensor, owner, storage)

    def _save(self, tensor: Tensor, owner: Tensor, storage: int) -> _Saved:
        """Only the views of one `owner` share a span, since only they count each other's writes."""
        (start, length), whole = _extent(tensor), _extent(owner)
        is_most = owner.dtype == tensor.dtype and whole[1] <= 3 * length  # As q, k and v each are.
        is_inside = whole[0] <= start and start + length <= sum(whole)
        first, length = whole if is_most and is_inside else (start, length)
        call = self._call if storage in self._changes else None
        key = storage, id(owner), version(tensor), tensor.dtype, first, length, call
        span = self._spans.get(key)
        span = span if span and alive(span.owner) is owner else None
        if span is None or (span.call != self._call and span.stored is not None):
            flat = tensor.as_strided((length,), (1,), first)
            flat = flat.clone() if storage in self._buffers else flat
            if span is None:
                stored = self._stash.put(flat, may_stay=True)
                span = _Span(
                    ref(owner), stored, stored.holds(flat), flat.device, length, self._call
                )
                self._spans[key] = span
            else:  # All micro-batches share it, as they do autocast's copy of a weight.
                span.stored, span.at_hand = None, flat
            span.version = version(flat)
        span.call = self._call
        span.uses += 1
        return _Saved(span, (tensor.shape, tensor.stride(), start - first))

    def _unpack(self, saved: _Saved | tuple[Tensor, int | None]) -> Tensor:
        with outside_modes():
            if not isinstance(saved, _Saved):
                return _unchanged(*saved)
            span, flat = saved.span, saved.span.at_hand
            span.uses -= 1
            if span.stored is None:
                assert flat is not None
                _unchanged(flat, span.version)
            else:  # The next node often needs it too.
                flat = self._load(span, span.stored) if flat is None else flat
                span.at_hand = flat if span.uses > 0 and self._lane else None
                if span.at_hand is not None:
                    self._loaded.add(span)
            return flat.as_strided(*saved.layout[:2], flat.storage_offset() + saved.layout[2])

    def _load(self, span: _Span, stored: Stored) -> Tensor:
        if (flat := stored.at_hand(span.device)) is not None:
            return _unchanged(flat, span.version if span.is_original else None)
        if self._lane is None:
            return stored.load_to(span.device)
        return self._lane.load(stored, span.device, span.length)


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Where in its storage it starts, and the number of elements from there to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()), 1 + sum((size - 1) * stride for size, stride in steps)


def _unchanged(tensor: Tensor, expected: int | None) -> Tensor:
    """Autograd leaves this check to whoever takes its saved tensors."""
    if expected is not None and version(tensor) != expected:
        raise InexactError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a saved tensor is at version {version(tensor)}, and not at {expected}. "
            "Compute out of place in the forward, as in `x = x + y` for `x += y`."
        )
    return tensor
