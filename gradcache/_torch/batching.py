"""`torch.vmap` without its handling of nested arguments, which costs more than a small layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

_functorch: Any = torch._C._functorch


class Stack(NamedTuple):
    """Lets code for one tensor run on `width` of them, which are stacked along dimension 0."""

    level: int
    width: int

    def wrap(self, stacked: Tensor) -> Tensor:
        return _functorch._add_batch_dim(stacked, 0, self.level)

    def unwrap(self, tensor: Tensor) -> Tensor:
        return _functorch._remove_batch_dim(tensor, self.level, self.width, 0)


@contextmanager
def stacking(width: int) -> Iterator[Stack]:
    """An operation that draws random numbers, or that torch cannot stack, raises an error."""
    loops = _functorch._is_vmap_fallback_enabled()
    level = _functorch._vmap_increment_nesting(width, "error")
    try:
        _functorch._set_vmap_fallback_enabled(False)  # The loop that it falls back to also warns.
        yield Stack(level, width)
    finally:
        _functorch._set_vmap_fallback_enabled(loops)
        _functorch._vmap_decrement_nesting()


def reshaped_result(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view of a new tensor. Autograd does not track it as one, so a write costs no copy."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)
