"""Notices rows that `split(tokens=...)` has sorted, and that arrive without their origin.

An origin survives copies, but not a computation. So each call of `split` leaves a note here: the
rows in each micro-batch, and a few token ids. A stream without origins is compared with the notes.

Many streams have the same numbers of rows by chance. So those numbers count only until the end of
the next step. After that, the token ids must be there too, in the sorted order.
"""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import InexactError
from gradcache._inputs import arrays

_MOST_NOTES = 256
_PROBES, _PROBE_TOKENS = 8, 24  # The most rows, and tokens of each, that a note holds.

REMEDY = (
    "Pass the micro-batches as split() made them, and pad, flatten or convert each in `forward=`. "
    "Or split by rows, or with `collate=`."
)


@dataclass(eq=False)
class Note:
    """What one call of `split` has made."""

    key: int
    sizes: list[int]
    probes: list[tuple[int, bytes]]  # Some rows' numbers and token ids, in the sorted order.
    is_recent: bool = True  # No step has ended since it was made or touched.
    is_touched: bool = False  # Something was computed from one of its tensors.
    has_arrived: bool = False  # A step has received it with its origins since then.
    refused: set[Hashable] = field(default_factory=set)  # The shapes of streams, for a retry.

    def touch(self) -> None:
        note = _notes.pop(self.key, self)  # This one may be a copy, from another process.
        note.is_recent, note.is_touched, note.has_arrived = True, True, False
        _keep(note)

    def was_touched(self) -> bool:
        return self.is_touched or _notes.get(self.key, self).is_touched

    def arrive(self) -> None:
        _notes.get(self.key, self).has_arrived = True


_notes: dict[int, Note] = {}


def _keep(note: Note) -> None:
    _notes[note.key] = note
    for key in list(_notes)[:-_MOST_NOTES]:
        _notes.pop(key, None)


def take_note(key: int, members: list[list[int]], ids: Any, mask: Tensor) -> Note | None:
    """`members` has the rows of each micro-batch. None, if they have kept their order."""
    order = [row for rows in members for row in rows]
    if order == sorted(order):
        return None
    probes = []
    if isinstance(ids, Tensor) and ids.shape == mask.shape:
        # High and low row numbers take turns, so that the original order looks different.
        chosen = [(min if i % 2 else max)(rows) for i, rows in enumerate(members[:_PROBES])]
        for row in chosen if len(members) > 1 else order[:_PROBES]:
            probes.append((row, _as_bytes(ids[row].cpu()[mask[row].cpu() != 0][:_PROBE_TOKENS])))
    _keep(note := Note(key, list(map(len, members)), probes))
    return note


@contextmanager
def one_step() -> Iterator[None]:
    """After this, the notes are no longer recent."""
    try:
        yield
    finally:
        for note in list(_notes.values()):
            note.is_recent = False


def refuse_lost_order(rows_of_each_micro_batch: list[int], batches: Sequence[Any] = ()) -> None:
    """Refuse a stream without origins that is made of packed micro-batches.

    `batches` are the stream's `MicroBatch` objects. Without them, only the rows are compared.
    """
    rows = rows_of_each_micro_batch
    if not _notes:
        return
    shapes, tokens = hash((*rows, *(batch.shapes for batch in batches))), None
    for note in reversed(list(_notes.values())):
        is_suspect = note.is_recent and note.is_touched and not note.has_arrived
        # Beside the packed stream itself, another tower's even cut may have its sizes by chance.
        is_irregular = _is_irregular(note.sizes) and (_is_irregular(rows) or not note.has_arrived)
        has_its_rows = len(rows) == len(note.sizes) and sorted(rows) == sorted(note.sizes)
        is_lost = has_its_rows and (is_suspect or (note.is_recent and is_irregular))
        if not is_lost and (is_suspect or (note.is_touched and _contains(rows, note.sizes))):
            tokens = _tokens(batches) if tokens is None else tokens
            is_lost = _follow(note.probes, tokens) and not _follow(sorted(note.probes), tokens)
        if is_lost or shapes in note.refused:
            note.refused = {*list(note.refused)[:_PROBES], shapes}
            raise InexactError(
                "These micro-batches seem to be computed from those of split(tokens=...), which "
                "sorts the rows by length. The record of their order is lost, so the loss would "
                f"see them sorted. {REMEDY}"
            )


def _is_irregular(sizes: list[int]) -> bool:
    return len(set(sizes[:-1])) > 1 or sizes[-1] > sizes[0]


def _contains(rows: list[int], sizes: list[int]) -> bool:
    starts = range(len(rows) - len(sizes) + 1)
    return any(rows[i] == sizes[0] and rows[i : i + len(sizes)] == sizes for i in starts)


def _tokens(batches: Sequence[Any]) -> bytes:
    """All whole numbers in the micro-batches, end to end."""
    found = []
    for batch in batches:
        items = batch.load()
        numbers = (arrays.integers(x) for x in items if 0 < len(getattr(x, "shape", ())) < 3)
        found += [_as_bytes(each) for each in numbers if each is not None]
        with suppress(ValueError, RuntimeError, OverflowError):
            found.append(_as_bytes(torch.tensor([x for x in items if type(x) is int])))
    return b"".join(found)


def _as_bytes(numbers: Tensor) -> bytes:
    return array("q", numbers.long().flatten().tolist()).tobytes()


def _follow(probes: list[tuple[int, bytes]], tokens: bytes) -> bool:
    """Whether the probes are among the tokens, one after another."""
    start = 0
    for _, probe in probes:
        if (start := tokens.find(probe, start)) < 0:
            return False
        start += len(probe)
    return bool(probes)
