"""Brings gradients that are already known to a wrapper that expects a backward pass."""

from typing import Any

import torch
from torch import Tensor


def loss_with_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> Tensor:
    """A loss whose backward pass reaches every parameter and adds its gradient, unscaled.

    It empties the list, so that each gradient can be freed once it has been reduced.
    """
    return _Known.apply(gradients, *parameters)


class _Known(torch.autograd.Function):
    """Returns zero, and in the backward pass the gradients that it was given."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, *gradients
