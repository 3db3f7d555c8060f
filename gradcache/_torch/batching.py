"""`torch.vmap` without its handling of nested arguments, which costs more than a small layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache._cleanup import SharedSetting, finally_do

_functorch: Any = torch._C._functorch
# For an operation that it cannot stack, torch would fall back on a loop, and warn.
_NO_LOOPS = SharedSetting(
    _functorch._is_vmap_fallback_enabled, _functorch._set_vmap_fallback_enabled, False
)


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
    depth = _functorch.get_dynamic_layer_stack_depth()
    leave = partial(_functorch.pop_dynamic_layer_stack_and_undo_to_depth, depth)
    with _NO_LOOPS.held(), finally_do(leave):
        yield Stack(_functorch._vmap_increment_nesting(width, "error"), width)


def reshaped_result(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view of a new tensor. Autograd does not track it as one, so a write costs no copy."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)
