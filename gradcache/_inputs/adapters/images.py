"""Images or videos beside text, any number for each sample, whole or as one list of patches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradcache._errors import UsageError
from gradcache._inputs import arrays
from gradcache._inputs.adapters import placeholders
from gradcache._inputs.adapters.reading import COLLATE, Reading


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
        return (
            [images] if placeholders.find(batch, lengths, grid, images, kind.token_type) else None
        )
    found = placeholders.find(batch, lengths, grid, images, kind.token_type)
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
