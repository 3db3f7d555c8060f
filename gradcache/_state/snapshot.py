"""The state that calling a model can change, besides its gradients, and copies of that state."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import is_

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradcache._model.inventory import Inventory
from gradcache._precision import autocast_dtype
from gradcache._random import Randomness
from gradcache._state.buffers import Buffers

Modes = Mapping[nn.Module, bool]  # Whether each module is training.


class State:
    """All modules, weights, devices and random generators of a step's towers and its loss."""

    def __init__(self, inventories: list[Inventory], devices: Iterable[torch.device]) -> None:
        devices = {*devices, *(device for each in inventories for device in each.devices)}
        self.device_types = {"cpu", *(device.type for device in devices)}
        self.modules = list({id(m): m for each in inventories for m in each.modules}.values())
        weights = dict.fromkeys(weight for each in inventories for weight in each.weights)
        self.weights = [x for x in weights if not (is_lazy(x) or x.is_inference())]
        generators = (generator for each in inventories for generator in each.generators)
        self.random = Randomness(generators, devices, self.modules)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leave no trace in buffers, modes or generators, nor in the modules' attributes."""
        snapshot, attributes = Snapshot(self), [vars(module).copy() for module in self.modules]
        try:
            yield
        finally:
            snapshot.restore()
            for module, saved in zip(self.modules, attributes, strict=True):
                now = vars(module)
                if len(now) != len(saved) or not all(map(is_, now.values(), saved.values())):
                    now.clear()
                    now.update(saved)


class Snapshot:
    """Buffers, training modes and random generators, as they are at one moment."""

    def __init__(self, state: State) -> None:
        self.buffers, self.random = Buffers(state.modules), state.random.capture()
        self._modes, self._generators = _modes_of(state.modules), state.random

    def restore(self) -> None:
        self.buffers.restore()
        self._generators.restore(self.random)
        _set_modes(self._modes)


class Settings:
    """What surrounds a call and decides what it computes, for a replay that comes much later."""

    def __init__(self, state: State) -> None:
        self._autocast = {kind: autocast_dtype(kind) for kind in state.device_types}
        self._modes = _modes_of(state.modules)
        self._trainable = {weight: weight.requires_grad for weight in state.weights}

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.enable_grad(), in_modes(self._modes), ExitStack() as stack:
            for kind, dtype in self._autocast.items():
                if torch.amp.is_autocast_available(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            for weight, flag in self._trainable.items():  # A GAN's loop unfreezes before backward.
                if weight.requires_grad != flag:
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(flag)
            yield


@contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    before = _modes_of(modes)
    try:
        _set_modes({module: modes[module] for module in before})
        yield
    finally:
        _set_modes(before)


def _modes_of(modules: Iterable[nn.Module]) -> Modes:
    return {module: module.training for module in modules if hasattr(module, "training")}


def _set_modes(modes: Modes) -> None:
    for module, mode in modes.items():
        if module.training != mode:
            module.training = mode
