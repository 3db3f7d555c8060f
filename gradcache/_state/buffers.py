"""Copies of modules' buffers, to rewind them for the replay and to roll them back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


class Values:
    """The contents of some tensors at one moment."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Version counters miss writes through `.data` and by BatchNorm, so all are copied.
        self._copies = [
            (tensor, tensor.detach().clone()) for tensor in tensors if _writable(tensor)
        ]

    def are_unchanged(self) -> bool:
        return all(
            tensor.shape == copy.shape and torch.equal(_comparable(tensor), _comparable(copy))
            for tensor, copy in self._copies
        )

    def restore(self) -> None:
        # Through `.data`, so that graphs which saved these tensors stay valid.
        for tensor, copy in self._copies:
            if tensor.shape == copy.shape and tensor.layout == torch.strided:
                tensor.data.copy_(copy)
            else:
                tensor.data = copy.clone()


class Buffers:
    """Which tensor each buffer is, and what it holds: a forward may rebind it or write to it."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._owners = [
            (module, dict(module._buffers.items()), vars(module).copy()) for module in modules
        ]
        self._values = Values(
            buffer
            for _, buffers, _ in self._owners
            for buffer in buffers.values()
            if buffer is not None
        )

    def are_unchanged(self) -> bool:
        return self._values.are_unchanged() and all(
            buffers.get(name) is buffer
            for module, buffers, _ in self._owners
            for name, buffer in module._buffers.items()
        )

    def restore(self) -> None:
        for module, buffers, attributes in self._owners:
            if module._buffers or buffers:
                _rebind(module, buffers, attributes)
        self._values.restore()


def _rebind(module: nn.Module, buffers: dict[str, Any], attributes: dict[str, Any]) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # Its buffers live in C++.
        for name, buffer in buffers.items():
            module._buffers[name] = buffer
        return
    for name in module._buffers.keys() | buffers.keys():
        old, new = buffers.get(name), module._buffers.get(name)
        if old is new:
            continue
        is_cache = old is None or new is None or old.shape != new.shape
        if is_cache or name in module._non_persistent_buffers_set:
            # A cache, such as a rotary table, must agree with the attributes that describe it.
            vars(module).clear()
            vars(module).update(attributes)
    module._buffers.clear()
    module._buffers.update(buffers)


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().nan_to_num()


def _writable(tensor: Tensor) -> bool:
    if is_lazy(tensor) or tensor.is_inference():
        return False
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return True
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def power_iteration_vectors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Spectral norm's state, in either API. The full batch advances it once, whatever the data."""
    vectors: list[Tensor] = []
    for module in modules:
        if isinstance(module, _SpectralNorm):
            vectors += module.buffers(recurse=False)
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors += [getattr(module, f"{hook.name}_{side}") for side in "uv"]
    return vectors


def batch_counters(modules: Iterable[nn.Module]) -> list[Tensor]:
    name = "num_batches_tracked"
    counters = (module._buffers[name] for module in modules if name in module._buffers)
    return [counter for counter in counters if counter is not None]


def is_recomputed_weight(module: nn.Module, name: str) -> bool:
    """Weight norm, spectral norm and pruning set an attribute anew in each forward."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters
