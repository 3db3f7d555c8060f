"""Cutting and joining one tensor or array."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._inputs import subclasses

COLLATE = "pass a list of samples and a collate function: `split(samples, size, collate=fn)`."


def is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ())) and hasattr(value, "__getitem__")


def leading_sizes(value: Any) -> set[int]:
    return {leaf.shape[0] for leaf in _tree.flatten(value).items if is_array(leaf)}


def integers(value: Any) -> Tensor | None:
    """A dense tensor or NumPy array of whole numbers as a tensor on the host, otherwise None."""
    if type(value).__name__ == "ndarray" and value.dtype.kind in "iu":
        return torch.from_numpy(value.astype("int64"))
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return None
    return value.as_subclass(Tensor).cpu().long()


def like(numbers: Tensor, model: Any) -> Any:
    """The numbers in the form of another tensor or array."""
    if isinstance(model, Tensor):
        return numbers.to(model.device, model.dtype)
    return numbers.numpy().astype(model.dtype)


def spans(sizes: Sequence[int]) -> list[range]:
    """Consecutive ranges of the given sizes."""
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def cut(value: Any, sizes: Sequence[int], order: list[int] | None) -> list[Any]:
    """Consecutive pieces of the rows, taken in the given order."""
    if subclasses.has_metadata_for_each_row(value):
        rows = range(len(value)) if order is None else order
        return [subclasses.take_rows(value, rows[s.start : s.stop]) for s in spans(sizes)]
    rows = value if order is None else take(value, order)
    if not isinstance(rows, Tensor):
        return [getattr(rows, "iloc", rows)[span.start : span.stop] for span in spans(sizes)]
    if rows.is_sparse:
        return [rows.narrow_copy(0, span.start, len(span)) for span in spans(sizes)]
    pieces = rows[: sum(sizes)] if sum(sizes) < len(rows) else rows
    # `split` makes one autograd node, where slicing would make one for each piece.
    parts = pieces.split(list(sizes))
    return list(parts) if type(value) is Tensor else [subclasses.rewrap(x, value) for x in parts]


def take(value: Any, indices: list[int], dim: int = 0) -> Any:
    if isinstance(value, Tensor):
        return value.index_select(dim, torch.tensor(indices, dtype=torch.long, device=value.device))
    if isinstance(value, (list, tuple)):
        return type(value)(value[index] for index in indices)
    if dim:
        return value[(*[slice(None)] * dim, indices)]
    return getattr(value, "iloc", value)[indices]  # A data frame would take them for columns.


def concatenate(pieces: Sequence[Any], dim: int = 0) -> Any:
    first = pieces[0]
    if subclasses.has_metadata_for_each_row(first):
        return subclasses.join_rows(pieces)
    if isinstance(first, Tensor):
        return subclasses.rewrap(torch.cat(list(pieces), dim), first)
    if isinstance(first, (list, tuple)):
        return type(first)(item for piece in pieces for item in piece)
    return first.__array_namespace__().concat(pieces, axis=dim)


class Reading(NamedTuple):
    """How many samples a part holds, and how to take some of them.

    An adapter for a mapping takes care of `keys` alone, and its `take` returns those entries. The
    other entries are cut as usual. An adapter for an object has no keys, and returns an object.
    """

    rows: int
    take: Callable[[Sequence[int]], Any]
    keys: Collection[Any] = ()
    lengths: Sequence[int] = ()  # Each sample's number of tokens, if they lie end to end.
