"""Finds whose each image is, from the runs of one repeated token that stand for it in the text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache._inputs import arrays

_MERGES = (1, 4, 9, 16)  # The patches that become one token.
_MANY = 16  # Ordinary text does not repeat a token this often, in runs alone.


class Run(NamedTuple):
    """Equal tokens in a row."""

    sample: int
    length: int


def find(
    batch: Mapping[Any, Any], lengths: list[int], grid: Tensor | None, images: int, token_type: int
) -> set[tuple[int, ...]]:
    """The number of images for each sample, by each of the tokens that fit them best."""
    ids, mask = torch.as_tensor(batch["input_ids"]).cpu(), batch.get("attention_mask")
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if has_mask := arrays.is_array(mask) and batch["attention_mask"].shape == ids.shape:
        is_real = torch.as_tensor(mask).cpu() != 0
    types = arrays.integers(batch.get("mm_token_type_ids"))
    if is_typed := types is not None and types.shape == ids.shape:
        is_real &= torch.as_tensor(types) == token_type
    runs, edges = _runs(ids, is_real, lengths, has_mask)
    fits: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for token, own in runs.items():
        total = sum(run.length for run in own)
        if grid is not None:
            ways = _by_grid(own, grid, total)
        else:
            # Text beside one image for each row, or one for all, is usually just text. So the
            # token must look special: repeated often, or numbered apart from the words.
            is_apart = token in (min(runs), max(runs)) and total >= 4
            is_special = is_apart or total >= max(_MANY, 4 * images)
            is_likely = token not in edges and (is_special or images not in (1, len(lengths)))
            ways = _by_runs(own, images, total, is_typed) if is_typed or is_likely else iter(())
        for sizes in ways:
            if (counts := _owners(own, sizes, len(lengths))) is not None:
                fits[total].add(counts)
                break
    return fits[max(fits)] if fits else set()


def _runs(
    ids: Tensor, is_real: Tensor, lengths: list[int], has_mask: bool
) -> tuple[dict[int, list[Run]], set[int]]:
    """Each token's runs, and the tokens that fill a whole row or may be unmasked padding."""
    samples = torch.repeat_interleave(torch.tensor(lengths))
    tokens = ids.flatten().long().where(is_real.flatten(), -1)
    starts = torch.ones_like(tokens, dtype=torch.bool)
    starts[1:] = (tokens.diff() != 0) | (samples.diff() != 0)
    sizes = starts.cumsum(0).unique_consecutive(return_counts=True)[1]
    runs, rows = defaultdict(list), defaultdict(list)
    for token, sample, size in torch.stack([tokens[starts], samples[starts], sizes], 1).tolist():
        if token != -1:
            runs[token].append(Run(sample, size))
            rows[sample].append(token)
    may_be_padded = not has_mask and len(ids) > 1
    return runs, {row[-1] for row in rows.values() if may_be_padded or len(row) == 1}


def _by_grid(runs: list[Run], grid: Tensor, total: int) -> Iterator[list[int]]:
    """The tokens for each image, if every run ends where an image or a video's frame does."""
    patches = int(grid.prod(1).sum())
    if patches % total or patches // total not in _MERGES:
        return
    merge, shapes = patches // total, grid.tolist()
    frames = [shape[0] if len(shape) == 3 else 1 for shape in shapes]
    areas = [shape[-2] * shape[-1] for shape in shapes]
    ends = accumulate(area for area, count in zip(areas, frames, strict=True) for _ in range(count))
    if set(accumulate(run.length * merge for run in runs)) <= set(ends):
        yield [area * count // merge for area, count in zip(areas, frames, strict=True)]


def _by_runs(runs: list[Run], images: int, total: int, is_certain: bool) -> Iterator[list[int]]:
    """The tokens for each image: the same number for all, or one run each."""
    shortest, each = 1 if is_certain else 2, total // max(images, 1)
    if each >= shortest and each * images == total and all(run.length % each == 0 for run in runs):
        yield [each] * images
    if len(runs) == images and all(run.length >= 2 * shortest for run in runs):
        yield [run.length for run in runs]


def _owners(runs: list[Run], sizes: list[int], samples: int) -> tuple[int, ...] | None:
    """The images for each sample, or None if one would lie across two samples."""
    tokens = [0] * samples
    for run in runs:
        tokens[run.sample] += run.length
    ends = {end: count for count, end in enumerate(accumulate(sizes, initial=0))}
    if not ends.keys() >= set(accumulate(tokens)):
        return None
    return tuple(ends[span.stop] - ends[span.start] for span in arrays.spans(tokens))
