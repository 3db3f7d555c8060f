"""Refuses a write to one of two inputs that overlap, because the model gets separate copies."""

from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._errors import InexactError
from gradcache._torch.tensors import is_plain, storage_key, version


def refuse_write_to_shared_memory(
    items: list[Any], copies: list[Any], structure: _tree.Node | None
) -> None:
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
