"""Images or videos beside text, any number for each sample, whole or as one list of patches.

Whose each image is shows in the text, where runs of one repeated token stand for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache._inputs import arrays
from gradcache._inputs.arrays import COLLATE, Reading

_MERGES = (1, 4, 9, 16)  # The patches that become one token.
_MANY = 16  # Ordinary text does not repeat a token this often, in runs alone.


class Kind(NamedTuple):
    """The keys under which processors keep images, or videos."""

    pixels: str
    grids: tuple[str, ...]  # The number of patches along each axis, for each image.
    counts: tuple[str, ...]  # The number of images for each sample.
    others: tuple[str, ...]  # Further entries with one row for each image or patch.
    token_type: int  # What marks its tokens in `mm_token_type_ids`.


KINDS = (
    Kind(
        "pixel_values",
        ("image_grid_thw", "image_grid_hws", "grid_thw"),
        ("num_images_per_sample", "num_images", "image_counts"),
        ("image_sizes", "pixel_attention_mask", "pixel_mask", "spatial_shapes"),
        token_type=1,
    ),
    Kind(
        "pixel_values_videos",
        ("video_grid_thw",),
        ("num_videos_per_sample", "num_videos", "video_counts"),
        ("second_per_grid_ts", "video_second_per_grid", "image_sizes_videos"),
        token_type=2,
    ),
)


def read(batch: Mapping[Any, Any], path: str, kind: Kind, text: Reading | None) -> Reading | None:
    pixels = batch.get(kind.pixels)
    if pixels is None or not arrays.is_array(pixels):
        return None
    grid = next((arrays.integers(batch[k]) for k in kind.grids if batch.get(k) is not None), None)
    grid = grid if grid is not None and grid.dim() == 2 else None
    patches = [1] * len(pixels) if grid is None else grid.prod(1).tolist()
    is_flat = len(pixels) == sum(patches) != len(patches)
    if not is_flat and len(pixels) != len(patches):
        return None
    counts = _counts(batch, path, kind, text, grid, len(patches), is_flat)
    if counts is None or (not is_flat and set(counts) == {1}):
        return None
    images_of, patches_of = arrays.spans(counts), arrays.spans(patches)
    keys = [key for key in _keys(batch, kind) if len(batch[key]) in (len(patches), len(pixels))]

    def take(rows: Sequence[int]) -> dict[Any, Any]:
        images = [image for row in rows for image in images_of[row]]
        own = [patch for image in images for patch in patches_of[image]] if is_flat else images
        # A processor leaves these keys out of a batch without images, and models rely on that.
        return {
            key: arrays.take(batch[key], images if len(batch[key]) == len(patches) else own)
            for key in (keys if images else ())
        }

    return Reading(len(counts), take, keys)


def join(pieces: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    joined = {}
    for kind in KINDS:
        having = [piece for piece in pieces if arrays.is_array(piece.get(kind.pixels))]
        is_constant = len(having) > 1 and len({id(piece[kind.pixels]) for piece in having}) == 1
        for key in _keys(having[0], kind) if having and not is_constant else ():
            joined[key] = arrays.concatenate([piece[key] for piece in having])
    return joined


def _keys(batch: Mapping[Any, Any], kind: Kind) -> list[str]:
    keys = kind.pixels, *kind.grids, *kind.others
    return [k for k in keys if arrays.is_array(batch.get(k)) or isinstance(batch.get(k), list)]


def _counts(
    batch: Mapping[Any, Any],
    path: str,
    kind: Kind,
    text: Reading | None,
    grid: Tensor | None,
    images: int,
    is_flat: bool,
) -> list[int] | None:
    """The number of images for each sample, or None if they are rows like any others."""
    for key in kind.counts:
        if arrays.is_array(given := batch.get(key)) or isinstance(given, list):
            counts = [int(count) for count in batch[key]]
            if sum(counts) == images:
                return counts
    ids = arrays.integers(batch.get("input_ids"))
    if ids is None or ids.dim() != 2 or not ids.numel():
        return [1] * images if is_flat else None
    lengths = list(text.lengths) if text and text.lengths else [ids.shape[1]] * len(ids)
    is_stack = kind is KINDS[0] and len(batch[kind.pixels].shape) > 4 and "image_sizes" not in batch
    if is_stack and images == len(lengths):  # Each row holds its own images, padded to one number.
        return None
    if len(lengths) == 1:  # One text with its images, or a prompt that all images share.
        return [images] if _find(batch, lengths, grid, images, kind.token_type) else None
    found = _find(batch, lengths, grid, images, kind.token_type)
    if len(found) == 1:
        return list(found.pop())
    is_one_each = images == len(lengths) and not (found and is_flat)
    if is_one_each and (not found or (1,) * images in found):
        return [1] * images
    if images == 1 and not is_flat and not found:
        return None
    raise UsageError(
        f"{path}[{kind.pixels!r}] holds {images} for {len(lengths)} samples, and the text does not "
        f"show whose each one is. Add `{kind.counts[0]}` with a number for each sample, or "
        f"{COLLATE}"
    )


class Run(NamedTuple):
    """Equal tokens in a row."""

    sample: int
    length: int


def _find(
    batch: Mapping[Any, Any], lengths: list[int], grid: Tensor | None, images: int, token_type: int
) -> set[tuple[int, ...]]:
    """The number of images for each sample, by each of the placeholder tokens that fit best."""
    ids, mask = torch.as_tensor(batch["input_ids"]).cpu(), batch.get("attention_mask")
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if has_mask := arrays.is_array(mask) and batch["attention_mask"].shape == ids.shape:
        is_real = torch.as_tensor(mask).cpu() != 0
    types = arrays.integers(batch.get("mm_token_type_ids"))
    if is_typed := types is not None and types.shape == ids.shape:
        is_real &= torch.as_tensor(types) == token_type
    table = _runs(ids, is_real, lengths)
    if not len(table):
        return set()
    ends = int(table[:, 0].min()), int(table[:, 0].max())
    fillers = _fillers(table, may_be_padded=not has_mask and len(ids) == len(lengths))
    fits: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for token in _candidates(table, grid, is_typed):
        own = [Run(*run) for run in table[table[:, 0] == token, 1:].tolist()]
        total = sum(run.length for run in own)
        if grid is not None:
            ways = _by_grid(own, grid, total)
        else:
            # Text beside one image for each row, or one for all, is usually just text. So the
            # token must look special: repeated often, or numbered apart from the words.
            is_special = (token in ends and total >= 4) or total >= max(_MANY, 4 * images)
            is_plausible = len(lengths) > 1 and images not in (1, len(lengths))
            is_likely = token not in fillers and (is_special or is_plausible)
            ways = _by_runs(own, images, total, is_typed) if is_typed or is_likely else iter(())
        for sizes in ways:
            if (counts := _owners(own, sizes, len(lengths))) is not None:
                fits[total].add(counts)
                break
    return fits[max(fits)] if fits else set()


def _runs(ids: Tensor, is_real: Tensor, lengths: list[int]) -> Tensor:
    """A row for each run of real tokens: the token, the sample and the length."""
    samples = torch.repeat_interleave(torch.tensor(lengths))
    tokens = ids.flatten().long().where(is_real.flatten(), -1)
    starts = torch.ones_like(tokens, dtype=torch.bool)
    starts[1:] = (tokens.diff() != 0) | (samples.diff() != 0)
    sizes = starts.cumsum(0).unique_consecutive(return_counts=True)[1]
    table = torch.stack([tokens[starts], samples[starts], sizes], 1)
    return table[table[:, 0] != -1]


def _fillers(table: Tensor, may_be_padded: bool) -> set[int]:
    """The tokens that fill a whole row, or that may be padding without a mask."""
    runs = table[:, 1].unique_consecutive(return_counts=True)[1]
    last = table[runs.cumsum(0) - 1, 0]
    return set((last if may_be_padded else last[runs == 1]).tolist())


def _candidates(table: Tensor, grid: Tensor | None, is_typed: bool) -> list[int]:
    """The few tokens worth a look: those with the right total, or that never stand alone."""
    tokens, places = table[:, 0].unique(return_inverse=True)
    if grid is not None:
        totals = torch.zeros_like(tokens).index_add_(0, places, table[:, 2])
        return tokens[
            (totals[:, None] * torch.tensor(_MERGES) == grid.prod(1).sum()).any(1)
        ].tolist()
    alone = torch.zeros_like(tokens).index_add_(0, places, (table[:, 2] == 1).long())
    return (tokens if is_typed else tokens[alone == 0]).tolist()


def _by_grid(runs: list[Run], grid: Tensor, total: int) -> Iterator[list[int]]:
    """The tokens for each image, if every run ends where an image or a video's frame does."""
    merge, shapes = int(grid.prod(1).sum()) // total, grid.tolist()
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
