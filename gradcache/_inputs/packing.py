"""`split(batch, tokens=N)`: sort by length, pack and trim, and the way back."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._compat import as_plain_tensors, version
from gradcache._errors import InexactError, UsageError
from gradcache._inputs import encodings, rows
from gradcache._inputs.encodings import MASK, Encoding, Trim
from gradcache._tensors import is_plain

_COPIES = {"to", "cpu", "cuda", "pin_memory", "clone", "contiguous", "detach"}
_COPIES |= {"long", "int", "bool"}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "nbytes", "stride", "dtype", "device"}
_METADATA |= {"layout", "requires_grad", "__len__", "__hash__", "__repr__", "_version"}
_MOST_NOTES = 256
_REMEDY = (
    "Pass the micro-batches as split() made them, and pad, flatten or convert each in `forward=`. "
    "Or split by rows, or with `collate=`."
)


@dataclass
class _Note:
    """A split whose values have left its marked tensors, as through `tolist` or a model.

    A stream without origins is refused if it has the same sizes. Many do by chance, so that counts
    only in the next step, and beside the packed stream if rows of features have left it.
    """

    sizes: tuple[int, ...]
    is_suspect: bool = True
    has_features: bool = False

    @property
    def is_distinct(self) -> bool:
        return len(self.sizes) > 5 and len(set(self.sizes)) > 2


_notes: dict[int, _Note] = {}  # By the key of the split.


class Budget(NamedTuple):
    """The most that one micro-batch may hold."""

    tokens: int
    rows: int | None


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a packed tensor came from."""

    batch: Any
    key: int  # Tells one call of `split` from another.
    rows: list[int]
    width: int = 0  # Before trimming.
    trimmed_width: int = 0
    padding: Any = None  # What was trimmed off.
    dim: int = 1  # The dimension that was trimmed.
    sizes: tuple[int, ...] = ()  # The rows of each micro-batch, if sorting has changed their order.
    sums: Tensor | None = None  # A checksum of each row, which shows a reordering in place.
    is_left: bool = False  # The side that was trimmed.
    budget: Budget | None = None  # Given only if the batch has left padding, which a step may trim.

    def __reduce__(self) -> Any:  # A copy need not bring the whole batch along.
        return Origin, (None, *(getattr(self, field.name) for field in fields(self)[1:]))


class Packed(Tensor):
    """A tensor of sorted rows that knows its origin, and hands that on to its copies.

    Without it the loss would see sorted rows. So it must survive `.to(device)` and a new container.
    Whole numbers that are computed from it are marked too, with an origin that has no rows.
    """

    origin: Origin

    @staticmethod
    def of(tensor: Tensor, origin: Origin) -> "Packed":
        packed = tensor.as_subclass(Packed)
        packed.origin = origin
        return packed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            result = func(*args, **(kwargs or {}))
            name = getattr(func, "__name__", "")
            name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
            if name in _COPIES and args and (origin := _mark_of(args[0])):
                return Packed.of(result, origin)
            if name in _METADATA or name.startswith("is_"):
                return result
            marks = filter(None, map(_mark_of, _tree.flatten((args, kwargs)).items))
            origin = next((mark for mark in marks if mark.sizes), None)
            return result if origin is None else _marked_as_computed(result, origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A computed one is saved as a plain tensor, so that it loads without this library."""
        with as_plain_tensors():
            tensor = self if origin_of(self) else self.as_subclass(Tensor)
            return Tensor.__reduce_ex__(tensor, protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def _mark_of(leaf: Any) -> Origin | None:
    return getattr(leaf, "origin", None) if type(leaf) is Packed else None


def origin_of(leaf: Any) -> Origin | None:
    return origin if (origin := _mark_of(leaf)) and origin.rows else None


def _marked_as_computed(result: Any, origin: Origin) -> Any:
    """Activations stay plain, so that a model outside a step runs as usual."""
    if type(result) is Packed or result is None:  # It was written to in place.
        return result
    if (
        is_plain(result)
        and result.dim()
        and not (result.is_floating_point() or result.is_complex())
    ):
        return Packed.of(result, Origin(None, origin.key, [], sizes=origin.sizes))
    if type(result) is tuple and all(map(is_plain, result)):
        return tuple(_marked_as_computed(each, origin) for each in result)
    note = _notes.setdefault(origin.key, _Note(origin.sizes))
    note.is_suspect = True
    note.has_features |= isinstance(result, Tensor) and result.dim() > 0
    for key in list(_notes)[:-_MOST_NOTES]:
        _notes.pop(key, None)
    return result


def refuse_lost_order(outputs: Iterable[Sequence[int]]) -> None:
    """`outputs` has the rows in each micro-batch, for each output of a stream without origins."""
    suspects = [sorted(x.sizes) for x in list(_notes.values()) if x.is_suspect or x.is_distinct]
    if suspects and any(sorted(sizes) in suspects for sizes in outputs):
        raise lost_order()


@contextmanager
def one_step() -> Iterator[None]:
    yield
    for note in list(_notes.values()):
        note.is_suspect = False


def lost_order() -> InexactError:
    return InexactError(
        "These micro-batches seem to be computed from those of split(tokens=...), which sorts the "
        "rows by length. The record of their order is lost, so the loss would see them sorted. "
        f"{_REMEDY} If you have put the rows back in order, pass "
        "`split(rows.as_subclass(torch.Tensor), size)`."
    )


def has_padded_text(batch: Any) -> bool:
    return next(encodings.find(batch), None) is not None


def pack(batch: Any, budget: Budget) -> list[Any]:
    """What `split` returns. Padding on the left stays, as only a step can tell if it may go."""
    found = list(encodings.find(batch))
    if not found:
        raise UsageError(
            f"split(tokens=...) takes lengths from a [rows, length] tensor under the key '{MASK}', "
            "or from the `cu_seq_lens_q` or `position_ids` of text without padding, and found "
            "neither. Tokenize with `padding=True, return_tensors='pt'`, or pass tokenized "
            "samples and `collate=`."
        )
    trims, key = [Trim.of(encoding) for encoding in found], time.perf_counter_ns()
    groups = _groups(trims, budget)
    order = [row for members in groups for row in members]
    sizes = () if order == sorted(order) else tuple(map(len, groups))
    may_repack = any(map(encodings.is_left_padded, found))
    origin = Origin(batch, key, [], sizes=sizes, budget=budget if may_repack else None)
    return _pieces(batch, trims, groups, origin)


def repack(batch: Any, budget: Budget, trims: Sequence[Trim]) -> list[Any]:
    """Micro-batches for a step's own use, which therefore cannot lose their order."""
    return _pieces(batch, trims, _groups(trims, budget), Origin(None, time.perf_counter_ns(), []))


def _groups(trims: Sequence[Trim], budget: Budget) -> list[list[int]]:
    """The rows of each micro-batch, the longest first."""
    lengths = torch.stack([trim.lengths for trim in trims], dim=1)
    by_length = lengths.sum(1).argsort(descending=True, stable=True)
    sizes = _sizes(lengths[by_length].tolist(), budget.tokens, budget.rows or len(lengths))
    return [each.tolist() for each in by_length.split(list(sizes))]


def _pieces(batch: Any, trims: Sequence[Trim], groups: list[list[int]], like: Origin) -> list[Any]:
    by_length = [row for members in groups for row in members]
    pieces = rows.cut(batch, len(by_length), list(map(len, groups)), by_length)
    constants = set(map(id, _tree.flatten(batch).items))
    for index, (piece, members) in enumerate(zip(pieces, groups, strict=True)):
        origin = replace(like, rows=members)
        trimmed = encodings.rewritten(piece, partial(_trim, origin, iter(trims), {}))
        pieces[index] = _tag_the_rest(trimmed, origin, constants)
    return pieces


def _tag_the_rest(piece: Any, origin: Origin, constants: set[int]) -> Any:
    """The other tensors are sorted too, and may become a stream of their own, as images do."""
    items, structure = _tree.flatten(piece)
    own = (x for x in items if is_plain(x) and id(x) not in constants)
    tagged = {id(x): Packed.of(x, origin) for x in own if x.shape[:1] == (len(origin.rows),)}
    return _tree.unflatten([tagged.get(id(item), item) for item in items], structure)


def _row_sums(ids: Tensor) -> Tensor:
    return (ids * torch.arange(1, ids.shape[1] + 1, device=ids.device)).sum(1)


def receive(tensor: Tensor, origin: Origin) -> None:
    """A step has got this packed tensor. Refuse it if its rows were reordered in place."""
    if note := _notes.get(origin.key):
        note.is_suspect = note.has_features or len(set(note.sizes[:-1])) > 1
    if origin.sums is None or not (tensor.is_cpu or version(tensor)):
        return
    now, before = _row_sums(tensor).tolist(), origin.sums.tolist()
    if now != before and sorted(now) == sorted(before):
        raise InexactError(
            "The rows of a micro-batch from split(tokens=...) were reordered in place, so they "
            f"cannot be put back in the batch's order. {_REMEDY}"
        )


def _sizes(lengths: list[list[int]], tokens: int, most_rows: int) -> Iterator[int]:
    """Fill each micro-batch, unless the next rows are so much shorter that a new one is cheaper."""
    overhead = tokens // 16  # What a further micro-batch is taken to cost.
    size, widths = 0, lengths[0]
    for index, row in enumerate(lengths):
        wider = list(map(max, widths, row))
        room = min(tokens // sum(wider), most_rows) - size
        waste = (sum(wider) - sum(row)) * min(room, len(lengths) - index)
        if size and (room < 1 or waste > overhead):
            yield size
            size, wider = 0, row
        size, widths = size + 1, wider
    yield size


def _trim(
    origin: Origin, trims: Iterator[Trim], done: dict[Any, Packed], encoding: Encoding
) -> Encoding:
    """`done` has the tensors trimmed so far, so that one that appears twice stays one tensor."""
    trim, trimmed = next(trims), dict(encoding)
    width = int(trim.lengths[origin.rows].max())
    for key in trim.keys:
        if key not in encoding:  # A micro-batch without images has no entries for them.
            continue
        tensor, dim = encoding[key], encodings.token_dim(encoding, key)
        if (which := (id(tensor), width, trim.is_left)) not in done:
            short, rest = trim.apply(tensor, dim, width)
            sizes = {"width": tensor.shape[dim], "trimmed_width": width}
            own = replace(origin, **sizes, padding=rest, dim=dim, is_left=trim.is_left)
            if key == "input_ids" and short.dim() == 2:
                own = replace(own, sums=_row_sums(short))
            done[which] = Packed.of(short, own)
        trimmed[key] = done[which]
    return trimmed


def untrimmed(items: list[Any], origins: Mapping[int, Origin]) -> list[Any]:
    """A packed micro-batch's items, with their padding put back."""
    items = list(items)
    for position, origin in origins.items():
        if origin.width > origin.trimmed_width:
            parts = [items[position], origin.padding.to(items[position])]
            items[position] = torch.cat(parts[::-1] if origin.is_left else parts, origin.dim)
    return items


def original_order(origins: Sequence[Origin]) -> Tensor:
    """Where each row is among the packed ones. Several batches follow one another."""
    starts: dict[int, int] = {}
    keys = [(starts.setdefault(o.key, len(starts)), row) for o in origins for row in o.rows]
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__))


def whole_batch(batches: Sequence[Any]) -> Any:
    """The batch of which these are all the packed pieces, or None."""
    origins = [origin for batch in batches for origin in _origins(batch)[:1]]
    if len(origins) < len(batches) or len({origin.key for origin in origins}) != 1:
        return None
    whole, total = origins[0].batch, sum(len(origin.rows) for origin in origins)
    return whole if whole is not None and total == rows.count(whole) else None


def _origins(batch: Any) -> list[Origin]:
    return [origin for leaf in _tree.flatten(batch)[0] if (origin := origin_of(leaf))]
