"""The only code that calls the user's model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from gradcache import _tree
from gradcache._calling import call_model
from gradcache._errors import UsageError
from gradcache._inputs import transfer
from gradcache._inputs.reader import Reader
from gradcache._options import Device, Forward
from gradcache._process import handle_interrupt
from gradcache._reachable import Reachable
from gradcache._state.buffers import Buffers
from gradcache._state.snapshot import in_modes

Mode = AbstractContextManager[Any] | None  # Surrounds one call, to see or change what it does.


class Encoder:
    """A model, the way to call it, the device for its inputs and everything that it can reach."""

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None,
        device: Device,
        find_reachable: Callable[..., Reachable] = Reachable,
    ) -> None:
        self.model = model
        self.device = resolve_device(model, device)
        self.device_type = "cpu" if self.device is None else self.device.type
        self.reachable = find_reachable(model, forward)
        self.forward = forward or call_model

    def call(self, inputs: list[Any], structure: _tree.Node | None, mode: Mode = None) -> Any:
        """Call the model on a flattened micro-batch that is on the device."""
        handle_interrupt()
        if mode is None:
            return self.forward(self.model, _tree.unflatten(inputs, structure))
        with mode:
            return self.forward(self.model, _tree.unflatten(inputs, structure))

    def call_on_copy(self, batch: Any, mode: Mode = None, protect: bool = True) -> Any:
        """Call the model on any batch. With `protect`, the model cannot write to it."""
        items, structure = _tree.flatten(batch)
        return self.call(transfer.load(items, self.device, protect), structure, mode)

    def initialize_lazy_modules(self, reader: Reader) -> None:
        """Do this before a step, because it draws random numbers that no replay would."""
        modules = self.reachable.modules
        if any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules):
            buffers = Buffers(modules)
            try:
                with in_modes(dict.fromkeys(modules, False)):
                    self.call_on_copy(next(reader.read(put_away=torch.is_grad_enabled())).whole())
            finally:
                buffers.restore()


def resolve_device(model: nn.Module, device: Device) -> torch.device | None:
    if device is not None:
        try:
            return torch.empty(0, device=device).device  # This fills in the device's index.
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(
                f"device={device!r} cannot be used: {error}. Leave it out to use the model's."
            ) from error
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)
