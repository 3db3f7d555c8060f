"""The private names that a trace of exact BatchNorm needs."""

from typing import Any

import torch
from torch import Tensor


def reshaped_result(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view of a new tensor. Autograd does not track it as one, so a write costs no copy."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def forward_class(node: Any) -> Any:
    """The custom autograd function that made this node. No public attribute gives it."""
    return node._forward_cls
