"""`split(batch, tokens=N)`: sort by length, pack and trim, and the way back."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._errors import InexactError, UsageError
from gradcache._inputs import order, rows
from gradcache._inputs.adapters import flat_text, positions
from gradcache._inputs.order import refuse_lost_order as refuse_lost_order
from gradcache._torch.tensors import as_plain_tensors, is_plain

MASK = "attention_mask"
_TOKEN_KEYS = {MASK, "input_ids", "token_type_ids", "position_ids", "inputs_embeds"}
_CHANCE = 1e-3  # Below this, equal values under the padding are no coincidence.
_COPIES = {"to", "cpu", "cuda", "pin_memory", "clone", "contiguous", "detach"}
_COPIES |= {"long", "int", "bool"}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "nbytes", "stride", "dtype", "device"}
_METADATA |= {"layout", "requires_grad", "__len__", "__hash__", "__repr__", "_version"}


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
    note: order.Note | None = None
    sums: Tensor | None = None  # A checksum of each row, which shows a reordering in place.

    def __reduce__(self) -> Any:  # A copy need not bring the whole batch along.
        return Origin, (None, *(getattr(self, field.name) for field in fields(self)[1:]))


class Packed(Tensor):
    """A tensor of sorted rows that knows its origin, and hands that on to its copies.

    Without it the loss would see sorted rows. So it must survive `.to(device)` and a new container.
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
            if name in _COPIES and args and (origin := origin_of(args[0])):
                return Packed.of(result, origin)
            if name not in _METADATA and not name.startswith("is_"):
                for origin in _origins((args, kwargs)):
                    if origin.note is not None:
                        origin.note.touch()
            return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def origin_of(leaf: Any) -> Origin | None:
    return getattr(leaf, "origin", None) if type(leaf) is Packed else None


def has_padded_text(batch: Any) -> bool:
    return next(_encodings(batch), None) is not None


def pack(batch: Any, tokens: int, most_rows: int | None) -> list[Any]:
    total = rows.count(batch)
    encodings = list(_encodings(batch))
    if not encodings:
        raise UsageError(
            f"split(tokens=...) takes lengths from a [rows, length] tensor under the key '{MASK}', "
            "or from the `cu_seq_lens_q` or `position_ids` of text without padding, and found "
            "neither. Tokenize with `padding=True, return_tensors='pt'`, or pass tokenized "
            "samples and `collate=`."
        )
    keys, is_trimmed = zip(*map(_token_level_keys, encodings), strict=True)
    masks = (encoding[MASK] for encoding in encodings)
    own = [_lengths(m if t else torch.ones_like(m)) for m, t in zip(masks, is_trimmed, strict=True)]
    lengths = torch.stack([each.cpu() for each in own], dim=1)
    by_length = lengths.sum(1).argsort(descending=True, stable=True)
    sizes = list(_sizes(lengths[by_length].tolist(), tokens, most_rows or total))
    pieces = rows.cut(batch, total, sizes, by_length.tolist())
    key, groups = time.perf_counter_ns(), [each.tolist() for each in by_length.split(sizes)]
    note = order.take_note(key, groups, encodings[0].get("input_ids"), encodings[0][MASK])
    constants = set(map(id, _tree.flatten(batch).items))
    for index, (piece, members) in enumerate(zip(pieces, groups, strict=True)):
        widths, origin = lengths[members].amax(0).tolist(), Origin(batch, key, members, note=note)
        trimmed = _trim(piece, origin, iter(zip(widths, keys, strict=True)), {})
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
    if origin.note is not None:
        origin.note.arrive()
    if origin.sums is None or not (origin.note and origin.note.was_touched()):
        return
    now, before = _row_sums(tensor).tolist(), origin.sums.tolist()
    if now != before and sorted(now) == sorted(before):
        raise InexactError(
            "The rows of a micro-batch from split(tokens=...) were reordered in place, so they "
            f"cannot be put back in the batch's order. {order.REMEDY}"
        )


def _is_encoding(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get(MASK), Tensor)
        and value[MASK].dim() == 2
        and flat_text.read(value, "batch") is None
    )


def _encodings(value: Any) -> Iterator[Mapping[str, Any]]:
    if _is_encoding(value):
        yield value
    else:
        for child in (_tree.contents_of(value) or ((), ()))[1]:
            yield from _encodings(child)


def _lengths(mask: Tensor) -> Tensor:
    """Up to the last real token. Padding on the left stays: without it, positions would shift."""
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    return ((mask != 0) * places).amax(1).clamp(min=1)


def _token_level_keys(encoding: Mapping[str, Any]) -> tuple[list[str], bool]:
    """The token-level entries, and whether it is safe to trim them.

    A feature may be as wide as the mask by chance. Trimming it would be wrong, and so would be
    trimming all but one of the token-level entries. So if one could be either, none is trimmed.
    """
    is_padding, found, is_safe = encoding[MASK] == 0, [], True
    for key, value in encoding.items():
        if not isinstance(value, Tensor) or value.is_sparse:
            continue
        value = value.detach().movedim(0, 2) if _token_dim(encoding, key) == 2 else value.detach()
        if value.shape[:2] != is_padding.shape:
            continue
        padding = value[is_padding.to(value.device)].flatten()
        if key in _TOKEN_KEYS or not len(padding):
            found.append(key)
        elif (padding == padding[0]).all():
            found.append(key)
            share = (int((value == padding[0]).sum()) - len(padding) + 1) / (
                value.numel() - len(padding) + 1
            )
            is_marked = padding[0].item() == -100 or str(key).endswith(("_mask", "_ids"))
            is_safe &= is_marked or share ** len(padding) < _CHANCE
    return found, is_safe


def _token_dim(encoding: Mapping[str, Any], key: str) -> int:
    return 2 if key == positions.KEY and positions.has_axes(encoding) else 1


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
    value: Any, origin: Origin, trims: Iterator[tuple[int, list[str]]], done: dict[Any, Packed]
) -> Any:
    """`done` has the tensors trimmed so far, so that one that appears twice stays one tensor."""
    contents = _tree.contents_of(value)
    if contents is None:
        return value
    keys, children = contents
    if not _is_encoding(value):
        return _tree.build(type(value), keys, [_trim(x, origin, trims, done) for x in children])
    width, keys_to_trim = next(trims)
    trimmed = dict(value)
    for key in keys_to_trim:
        if key not in value:  # A micro-batch without images has no entries for them.
            continue
        tensor, dim = value[key], _token_dim(value, key)
        if (id(tensor), width) not in done:
            sizes = {"width": tensor.shape[dim], "trimmed_width": width}
            rest = tensor.detach().narrow(dim, width, tensor.shape[dim] - width)
            own = replace(origin, **sizes, padding=rest, dim=dim)
            short = tensor.narrow(dim, 0, width).contiguous()
            if key == "input_ids" and short.dim() == 2:
                own = replace(own, sums=_row_sums(short))
            done[id(tensor), width] = Packed.of(short, own)
        trimmed[key] = done[id(tensor), width]
    return _tree.build(type(value), keys, list(trimmed.values()))


def untrimmed(items: list[Any], origins: Mapping[int, Origin]) -> list[Any]:
    """A packed micro-batch's items, with their padding put back."""
    items = list(items)
    for position, origin in origins.items():
        if origin.width > origin.trimmed_width:
            trimmed = items[position]
            items[position] = torch.cat([trimmed, origin.padding.to(trimmed)], origin.dim)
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
