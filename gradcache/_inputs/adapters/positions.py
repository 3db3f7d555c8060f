"""Rotary positions on several axes: `position_ids` of shape [3 or 4, rows, length]."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradcache._inputs import arrays
from gradcache._inputs.adapters.reading import Reading

KEY = "position_ids"


def has_axes(batch: Mapping[Any, Any]) -> bool:
    shape = tuple(getattr(batch.get(KEY), "shape", ()))
    if len(shape) != 3 or shape[0] not in (3, 4):
        return False
    texts = (batch.get(key) for key in ("input_ids", "inputs_embeds", "attention_mask"))
    return any(tuple(getattr(text, "shape", ())[:2]) == shape[1:] for text in texts)


def read(batch: Mapping[Any, Any]) -> Reading | None:
    if not has_axes(batch):
        return None
    ids = batch[KEY]
    return Reading(ids.shape[1], lambda rows: {KEY: arrays.take(ids, list(rows), 1)}, [KEY])


def join(pieces: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    if not all(map(has_axes, pieces)):
        return {}
    return {KEY: arrays.concatenate([piece[KEY] for piece in pieces], 1)}
