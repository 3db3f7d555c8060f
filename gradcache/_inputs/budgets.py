"""`split(tokens=N)` where the samples keep their order: flat text, and samples to be collated."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from gradcache import _tree
from gradcache._errors import UsageError
from gradcache._inputs.adapters import flat_text
from gradcache._inputs.arrays import is_array

Shape = tuple[int, ...]


def flat_lengths(value: Any) -> Iterator[Sequence[int]]:
    """The length of each sequence, for each text without padding in the batch."""
    if isinstance(value, Mapping) and (reading := flat_text.read(value, "batch")):
        yield reading.lengths
    else:
        for child in (_tree.contents_of(value) or ((), ()))[1]:
            yield from flat_lengths(child)


def sample_lengths(samples: Sequence[Any]) -> list[list[int]]:
    """For each sample, the length of each of its texts."""
    found = [list(_encoded(sample)) or list(_bare(sample)) for sample in samples]
    if not all(found) or len(set(map(len, found))) > 1:
        raise UsageError(
            "split(tokens=..., collate=...) needs the length of each sample before it is collated. "
            "Tokenize first, so that each sample has `input_ids` or is a sequence, or split by "
            "rows: `split(samples, size, collate=fn)`."
        )
    lengths = [_along_the_sequence(shapes) for shapes in zip(*found, strict=True)]
    return [list(row) for row in zip(*lengths, strict=True)]


def _along_the_sequence(shapes: Sequence[Shape]) -> list[int]:
    """The sizes in the first dimension that varies, as in [1, length] or [channels, frames]."""
    dims = [list(sizes) for sizes in zip(*shapes, strict=False)]
    return max(dims, key=lambda sizes: (len(set(sizes)) > 1, sizes[0] > 1))


def _encoded(value: Any) -> Iterator[Shape]:
    if isinstance(value, Mapping) and (keys := [k for k in value if str(k).endswith("input_ids")]):
        for ids in (value[key] for key in keys):
            yield (math.prod(ids.shape) if is_array(ids) else len(_tree.flatten(ids).items),)
    else:
        for child in (_tree.contents_of(value) or ((), ()))[1]:
            yield from _encoded(child)


def _bare(value: Any) -> Iterator[Shape]:
    if is_array(value):
        yield tuple(value.shape)
    elif isinstance(value, list) and all(isinstance(item, Integral) for item in value):
        yield (len(value),)
    elif isinstance(value, (tuple, list)):
        for child in value:
            yield from _bare(child)


def sizes_in_order(
    lengths: Sequence[Sequence[int]], tokens: int, most_rows: int | None, is_padded: bool
) -> Iterator[int]:
    """Fill each micro-batch with the next samples. One that is too long gets its own."""
    size, total, widths = 0, 0, lengths[0]
    for row in lengths:
        widths, total = list(map(max, widths, row)), total + sum(row)
        cost = (size + 1) * sum(widths) if is_padded else total
        if size and (cost > tokens or size == most_rows):
            yield size
            size, total, widths = 0, sum(row), row
        size += 1
    yield size
