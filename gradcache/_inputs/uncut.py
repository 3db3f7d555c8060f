"""Refuses to give every micro-batch the whole of something that holds the samples' data."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from enum import Enum
from inspect import isroutine
from numbers import Number
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

from gradcache._errors import UsageError
from gradcache._inputs.arrays import COLLATE, integers, is_array

# A data set beside indices is looked up, and is meant to be whole.
_CONSTANTS = (str, bytes, Number, Enum, type, ModuleType, set, frozenset, nn.Module, Dataset)
_COUNTS = ("batch_size", "num_graphs", "num_samples")
_NAMES_OF_SIZES = re.compile("len|size|count|num_|offset|ptr|cu_|split", re.IGNORECASE)
_DEPTH = 4  # How far into an object's attributes the search goes.


def refuse_object_with_samples(value: Any, path: str, rows: int) -> None:
    if rows > 1 and (isinstance(value, PackedSequence) or _has_samples(value, rows, _DEPTH, True)):
        raise UsageError(
            f"{path} is a {type(value).__name__} that seems to hold data for each of the {rows} "
            f"samples, and split() cannot cut it. Put its tensors in a mapping, or {COLLATE} If "
            "it is a constant, pass it to the model in `forward=`."
        )


def _has_samples(value: Any, rows: int, depth: int, counts_lists: bool) -> bool:
    if value is None or isinstance(value, _CONSTANTS) or isroutine(value):
        return False
    if is_array(value):
        return value.shape[0] == rows or _indexes_samples(value, rows)
    # The lists of a tokenizer or a transform are its settings, and so are tuples of numbers.
    counts_lists = counts_lists and not callable(value)
    is_setting = isinstance(value, tuple) and all(isinstance(item, Number) for item in value)
    if counts_lists and isinstance(value, Sized) and not (isinstance(value, Mapping) or is_setting):
        with suppress(TypeError, NotImplementedError):
            if len(value) == rows:
                return True
    if hasattr(value, "to") and any(_count(value, name) == rows for name in _COUNTS):
        return True
    return depth > 0 and any(_has_samples(x, rows, depth - 1, counts_lists) for x in _held(value))


def _count(value: Any, name: str) -> int | None:
    return count if isinstance(count := getattr(value, name, None), int) else None


def _held(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, (list, tuple, deque)):
        yield from value
    else:
        yield from getattr(value, "__dict__", {}).values()
        for kind in type(value).__mro__:
            slots = vars(kind).get("__slots__", ())
            yield from (getattr(value, name, None) for name in slots if name[:2] != "__")


def _indexes_samples(value: Any, rows: int) -> bool:
    """Whether this says where each sample starts in a flat tensor, or whose each entry is."""
    numbers = integers(value) if len(value.shape) == 1 and value.shape[0] > rows else None
    if numbers is None or numbers[0] != 0 or (numbers.diff() < 0).any():
        return False
    return len(numbers) == rows + 1 or int(numbers[-1]) == rows - 1


def refuse_flat_tensors(whole: dict[str, Any], cut: dict[str, Any], totals: set[int]) -> None:
    """Refuse a tensor of shape [1, total], if the samples' lengths add up to that total.

    `whole` and `cut` are the batch's arrays by their paths. `totals` are those known already.
    """
    whole = {path: value for path, value in whole.items() if len(value.shape) > 1}
    only_vectors = all(len(value.shape) == 1 for value in cut.values())
    for path, value in cut.items() if whole else ():
        numbers = integers(value) if len(value.shape) == 1 else None
        if numbers is None or len(numbers) < 2:
            continue
        steps = numbers.diff()
        is_named = _NAMES_OF_SIZES.search(path)
        if numbers[0] == 0 and steps.min() > 0 and steps.max() > 1 and (is_named or only_vectors):
            totals = totals | {int(numbers[-1])}
        elif is_named or (only_vectors and numbers.min() > 0 and numbers.max() > 1):
            totals = totals | {int(numbers.sum())}
    for path, value in whole.items():
        if totals.intersection(value.shape[1:]) - {1}:
            raise UsageError(
                f"{path} has shape {tuple(value.shape)}, and seems to hold all samples end to "
                "end. Put it in one mapping with their `cu_seq_lens_q` or `position_ids`, or "
                f"{COLLATE} If it is a constant, pass it to the model in `forward=`."
            )
