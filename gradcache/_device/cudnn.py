"""Warns of `cudnn.benchmark` with ever-changing shapes, which looks like a memory leak."""

from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gradcache._errors import warn
from gradcache._tower import Tower

_MANY = 8  # A ragged last micro-batch, or a few crop sizes, stay below this.

# The shapes that each model has shown; None once it has been warned about.
_shapes: WeakKeyDictionary[nn.Module, set[Hashable] | None] = WeakKeyDictionary()


def note_convolutions(tower: Tower, nodes: Iterable[Any]) -> None:
    """From a graph's nodes, which also show widths and resolutions chosen inside the forward."""
    if (
        not torch.backends.cudnn.benchmark
        or (seen := _shapes.setdefault(tower.model, set())) is None
    ):
        return
    convolutions = (node for node in nodes if node.name().startswith("Convolution"))
    if shapes := frozenset(tuple(node._input_metadata[0].shape) for node in convolutions):
        seen.add(shapes)
    if len(seen) >= _MANY:
        _shapes[tower.model] = None
        warn(
            "torch.backends.cudnn.benchmark is on, and the shapes of this model's convolutions "
            "keep changing. cuDNN tunes and stores a plan for each, which costs time and makes "
            "memory grow. Set torch.backends.cudnn.benchmark = False."
        )
