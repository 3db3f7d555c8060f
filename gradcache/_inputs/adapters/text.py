"""Text in which a sample is not one row of dimension 0.

Text without padding has all sequences end to end, in tensors of shape [1, tokens] or [tokens]. The
boundaries come from `cu_seq_lens_q` and its like, from `seq_idx`, or from `position_ids` that start
again for each sequence. Rotary positions on several axes have the shape [3 or 4, rows, length].
"""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache._inputs import arrays
from gradcache._inputs.arrays import COLLATE, Reading

_OFFSETS = re.compile("cu_seq_?lens(_[qk])?")
_LONGEST = re.compile("max_(length_[qk]|seq_?len(_[qk])?)")
POSITIONS = "position_ids"


class FlatText(dict[Any, Any]):
    """A piece of flat text. With a single sequence, nothing else would tell it from one row."""


def read(batch: Mapping[Any, Any], path: str) -> Reading | None:
    lengths = _lengths(batch, path)
    if lengths is None:
        return None
    spans, dims = arrays.spans(lengths), _token_dims(batch, sum(lengths))

    def take(rows: Sequence[int]) -> dict[Any, Any]:
        tokens, piece = [token for row in rows for token in spans[row]], {}
        for key, own in dims.items():
            piece[key] = batch[key]
            for dim in own:
                piece[key] = arrays.take(piece[key], tokens, dim)
        return piece | _boundaries(batch, [lengths[row] for row in rows])

    return Reading(len(lengths), take, {*dims, *_boundaries(batch, lengths)}, lengths)


def join(pieces: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    found = [_lengths(piece, "batch") for piece in pieces]
    if not any(found):
        return {}
    lengths = [
        each or _lengths(FlatText(p), "batch") for each, p in zip(found, pieces, strict=True)
    ]
    dims = [_token_dims(p, sum(each or ())) for p, each in zip(pieces, lengths, strict=True)]
    if not all(lengths):
        raise ValueError("Only some of the micro-batches are flat.")
    joined = {}
    for key in (key for key in dims[0] if all(key in each for each in dims)):
        # A piece of one token fits several dimensions, so the longest piece decides.
        longest = max(range(len(pieces)), key=lambda index: sum(lengths[index] or ()))
        (dim,) = dims[longest][key]
        joined[key] = arrays.concatenate([piece[key] for piece in pieces], dim)
    return joined | _boundaries(pieces[0], [n for each in lengths for n in each or ()])


def _named(batch: Mapping[Any, Any], pattern: re.Pattern[str]) -> list[str]:
    keys = (key for key in batch if isinstance(key, str) and pattern.fullmatch(key))
    return [key for key in keys if batch[key] is not None]


def _lengths(batch: Mapping[Any, Any], path: str) -> list[int] | None:
    """The length of each sequence, or None if this is not flat text."""
    if keys := _named(batch, _OFFSETS):
        return _lengths_from_offsets(batch, keys, path)
    if (owners := _one_row(batch, "seq_idx")) is not None:
        return owners.unique_consecutive(return_counts=True)[1].tolist()
    if "attention_mask" in batch or (positions := _one_row(batch, "position_ids")) is None:
        return None  # A model that is given a mask attends across the whole row.
    starts = positions == positions[0]
    if not (starts[1:] | (positions.diff() == 1)).all():
        return None
    lengths = starts.cumsum(0).unique_consecutive(return_counts=True)[1].tolist()
    labels = _one_row(batch, "labels")  # The flattening collator masks each sequence's first.
    is_flat = isinstance(batch, FlatText) or (labels is not None and labels[0] == -100)
    return lengths if len(lengths) > 1 or is_flat else None


def _one_row(batch: Mapping[Any, Any], key: str) -> Tensor | None:
    """An entry with one number for each token, if the text is a single row."""
    shape = tuple(getattr(batch.get(key), "shape", ()))
    has_text_axis = key == "position_ids" and shape[:-1] == (4, 1)  # The text's axis comes first.
    if not (shape[:-1] == (1,) or has_text_axis) or not shape[-1]:
        return None
    texts = [batch[name] for name in ("input_ids", "inputs_embeds") if batch.get(name) is not None]
    if texts:
        is_one_row = all(tuple(getattr(x, "shape", ())[:2]) == (1, shape[-1]) for x in texts)
    else:  # Alone, it may be a constant that is broadcast over the rows.
        is_one_row = len(_token_dims(batch, shape[-1])) > 1
    numbers = arrays.integers(batch[key]) if is_one_row else None
    return None if numbers is None else numbers.flatten()[: shape[-1]]


def _lengths_from_offsets(batch: Mapping[Any, Any], keys: list[str], path: str) -> list[int]:
    first, *others = (torch.as_tensor(batch[key]).flatten().tolist() for key in keys)
    lengths = [stop - start for start, stop in pairwise(first)]
    if any(other != first for other in others):
        problem = f"{' and '.join(keys)} differ"
    elif not lengths or first[0] != 0 or min(lengths) < 0:
        problem = f"{keys[0]} does not rise from 0"
    elif not _token_dims(batch, first[-1]):
        problem = f"no tensor beside {keys[0]} has its {first[-1]} tokens"
    else:
        return lengths
    raise UsageError(f"{path} is text without padding, but {problem}. To cut it, {COLLATE}")


def _token_dims(batch: Mapping[Any, Any], total: int) -> dict[Any, tuple[int, ...]]:
    """For each entry that runs over the tokens, the dimensions in which it does."""
    found: dict[Any, tuple[int, ...]] = {}
    offsets = _named(batch, _OFFSETS)
    shapes = {
        key: tuple(value.shape)
        for key, value in batch.items()
        if arrays.is_array(value) and key not in offsets
    }
    has_row = any(shape[:2] == (1, total) for shape in shapes.values())
    for key, shape in shapes.items():
        if key == "position_ids" and shape[1:] == (1, total):
            found[key] = (2,)
        elif "mask" in str(key) and shape in ((1, total, total), (1, 1, total, total)):
            found[key] = len(shape) - 2, len(shape) - 1
        elif shape[:2] == (1, total):
            found[key] = (1,)
        elif shape[0] == total and not has_row:
            found[key] = (0,)
    return found


def _boundaries(batch: Mapping[Any, Any], lengths: list[int]) -> dict[Any, Any]:
    """The entries that describe the boundaries, for sequences of these lengths."""
    offsets, longest = torch.tensor(list(accumulate(lengths, initial=0))), max(lengths)
    entries = {}
    for key in _named(batch, _OFFSETS):
        old = batch[key]
        if arrays.is_array(old):
            entries[key] = arrays.like(offsets.reshape(*old.shape[:-1], -1), old)
        else:
            entries[key] = offsets.tolist()
    for key in _named(batch, _LONGEST):
        old = batch[key]
        entries[key] = torch.full_like(old, longest) if isinstance(old, Tensor) else longest
    if arrays.is_array(batch.get("seq_idx")):
        indices: Any = batch["seq_idx"]
        owners = torch.repeat_interleave(torch.tensor(lengths))
        entries["seq_idx"] = arrays.like(owners.reshape(*indices.shape[:-1], -1), indices)
    return entries


def has_axes(batch: Mapping[Any, Any]) -> bool:
    shape = tuple(getattr(batch.get(POSITIONS), "shape", ()))
    if len(shape) != 3 or shape[0] not in (3, 4):
        return False
    texts = (batch.get(key) for key in ("input_ids", "inputs_embeds", "attention_mask"))
    return any(tuple(getattr(text, "shape", ())[:2]) == shape[1:] for text in texts)


def read_positions(batch: Mapping[Any, Any]) -> Reading | None:
    if not has_axes(batch):
        return None
    ids = batch[POSITIONS]
    return Reading(
        ids.shape[1], lambda rows: {POSITIONS: arrays.take(ids, list(rows), 1)}, [POSITIONS]
    )


def join_positions(pieces: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    if not all(map(has_axes, pieces)):
        return {}
    return {POSITIONS: arrays.concatenate([piece[POSITIONS] for piece in pieces], 1)}
