"""Refuses an output whose samples are not on the dimension that is joined."""

from collections.abc import Sequence

import torch

from gradcache._cache.latents import Column
from gradcache._errors import UsageError


def refuse_samples_second(column: Column, inputs: Sequence[Sequence[torch.Size]]) -> None:
    """A recurrent layer's last state is [layers, rows, width], even with `batch_first`."""
    shapes = column.pieces.shapes
    if column.shared or len(shapes) < 2 or len(set(column.rows)) > 1:
        return
    if all(map(_has_samples_second, shapes, inputs)):
        raise UsageError(
            f"{column.name} has shape {tuple(shapes[0])} for {shapes[0][1]} samples, so they seem "
            "to be on dimension 1. Outputs are joined on dimension 0: transpose it in `forward=`."
        )


def _has_samples_second(output: torch.Size, inputs: Sequence[torch.Size]) -> bool:
    return (
        len(output) > 2
        and output[1] == max((shape[0] for shape in inputs if shape), default=None)
        and output[0] % max(output[1], 1) != 0
        and all(shape[1:2] != output[:1] for shape in inputs)  # Or the input is time-major.
    )
