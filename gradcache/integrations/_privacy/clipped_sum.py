"""The sum of the units' clipped gradients, which Opacus's optimizer holds, and its release."""

from typing import Any

import torch
from torch import Tensor

from gradcache._precision import without_autocast
from gradcache._process import shadowed


class ClippedSum:
    """Takes gradients with one row for each unit, and leaves out the rows that are not finite."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.parameters: list[Any] = optimizer.params
        self.device: torch.device = self.parameters[0].device
        self._optimizer = optimizer
        self._layers = list(model.modules())

    def add(self, gradients: list[Tensor]) -> Tensor:
        """Add one tensor for each parameter, and return which of its rows were finite."""
        # Opacus would take the norms in autocast's dtype, and let them exceed the bound.
        wide = [g.to(p.dtype) for g, p in zip(gradients, self.parameters, strict=True)]
        with torch.no_grad(), without_autocast(self.device.type):
            norms = [g.reshape(len(g), -1).norm(dim=1).to(self.device) for g in wide]
            is_finite = torch.stack(norms).norm(dim=0).isfinite()
            for parameter, gradient in zip(self.parameters, wide, strict=True):
                mask = ~is_finite.to(gradient.device).view(-1, *[1] * parameter.dim())
                parameter.grad_sample = gradient.masked_fill_(mask, 0)
            self._optimizer.clip_and_accumulate()
        self.forget_pass()
        return is_finite

    def forget_pass(self) -> None:
        """Drop the raw gradients, and what Opacus noted in a forward that got no backward."""
        for layer in self._layers:
            vars(layer).pop("max_batch_len", None)
            if isinstance(vars(layer).get("activations"), list):
                layer.activations = []
        for parameter in self.parameters:
            parameter.grad = parameter.grad_sample = None
            parameter._forward_counter = 0
            vars(parameter).pop("_current_grad_sample", None)

    def clear(self) -> None:
        self.forget_pass()
        self._optimizer.zero_grad(set_to_none=True)

    def release(self, **settings: Any) -> None:
        """Add the noise, count the step and update the weights, even if the sum is of nothing."""
        for parameter in self.parameters:
            parameter.grad_sample = parameter.new_zeros(0, *parameter.shape)
        with shadowed(self._optimizer, **settings), without_autocast(self.device.type):
            self._optimizer.step()
