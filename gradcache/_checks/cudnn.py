"""Warns of `cudnn.benchmark` with ever-changing shapes, which looks like a memory leak."""

from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gradcache._errors import warn_once
from gradcache._torch.autograd import result_shape

_MANY = 8  # A ragged last micro-batch, or a few crop sizes, stay below this.

_shapes: WeakKeyDictionary[nn.Module, set[Hashable]] = WeakKeyDictionary()  # For each model.


def note_convolutions(model: nn.Module, nodes: Iterable[Any]) -> None:
    """From a graph's nodes, which also show widths and resolutions chosen inside the forward."""
    if not torch.backends.cudnn.benchmark or len(seen := _shapes.setdefault(model, set())) >= _MANY:
        return
    if shapes := frozenset(result_shape(n) for n in nodes if n.name().startswith("Convolution")):
        seen.add(shapes)
    if len(seen) >= _MANY:
        warn_once(
            (model, "cudnn.benchmark"),
            "torch.backends.cudnn.benchmark is on, and the shapes of this model's convolutions "
            "keep changing. cuDNN tunes and stores a plan for each, which costs time and makes "
            "memory grow. Set torch.backends.cudnn.benchmark = False.",
        )
