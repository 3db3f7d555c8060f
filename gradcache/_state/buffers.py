"""Copies of modules' buffers, to rewind them for the replay and to roll them back."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradcache._state.contents import Contents
from gradcache._torch.modules import buffer_table, buffers_of, is_persistent


class TensorCopies:
    """The contents of some tensors at one moment."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Version counters miss writes through `.data` and by BatchNorm, so all are copied.
        self._copies = [Contents(x) for x in dict.fromkeys(tensors) if _writable(x)]

    def changed(self) -> set[Tensor]:
        return {copy.tensor for copy in self._copies if copy.has_changed()}

    def restore(self) -> None:
        for copy in self._copies:
            copy.restore()


class Slot(NamedTuple):
    """The place of one buffer."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return buffer_table(self.module)[self.name]


class Buffers:
    """Which tensor each buffer is, and what it holds: a forward may rebind it or write to it."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._owners = [
            (module, dict(buffer_table(module).items()), vars(module).copy()) for module in modules
        ]
        self._values = TensorCopies(buffers_of(modules))

    def changed(self) -> list[Slot]:
        """The buffers that were written to, rebound or added. This waits for the device."""
        written = self._values.changed()
        return [
            Slot(module, name)
            for module, buffers, _ in self._owners
            for name, buffer in buffer_table(module).items()
            if buffers.get(name) is not buffer or buffer in written
        ]

    def restore(self) -> None:
        for module, buffers, attributes in self._owners:
            if buffer_table(module) or buffers:
                _rebind(module, buffers, attributes)
        self._values.restore()


def _rebind(module: nn.Module, buffers: dict[str, Any], attributes: dict[str, Any]) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # Its buffers live in C++.
        for name, buffer in buffers.items():
            buffer_table(module)[name] = buffer
        return
    for name in buffer_table(module).keys() | buffers.keys():
        old, new = buffers.get(name), buffer_table(module).get(name)
        if old is new:
            continue
        is_cache = old is None or new is None or old.shape != new.shape
        if is_cache or not is_persistent(module, name):
            # A cache, such as a rotary table, must agree with the attributes that describe it.
            vars(module).clear()
            vars(module).update(attributes)
    buffer_table(module).clear()
    buffer_table(module).update(buffers)


def _writable(tensor: Tensor) -> bool:
    if is_lazy(tensor) or tensor.is_inference():
        return False
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return True
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
