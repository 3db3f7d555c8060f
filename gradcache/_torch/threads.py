"""What torch keeps for each thread: copied to other threads, and put back after an interrupt."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import overrides
from torch.utils import _python_dispatch

from gradcache._torch.modes import set_function_modes

_C: Any = torch._C


class _Modes:
    """This thread's grad mode, autocast and function modes, which can be set in any thread."""

    def __init__(self, device_types: Iterable[str]) -> None:
        self._grad = torch.is_grad_enabled()
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in filter(torch.amp.is_autocast_available, device_types)
        }
        self._function_modes = overrides._get_current_function_mode_stack()

    def set(self) -> None:
        set_function_modes([])  # They would see the calls below.
        _C._set_grad_enabled(self._grad)
        for kind, (is_enabled, dtype) in self._autocast.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        set_function_modes(self._function_modes)


class ThreadState:
    """The modes of this thread. An interrupted context of torch's may leave its own on."""

    def __init__(self) -> None:
        self._modes = _Modes(("cpu", "cuda", "mps", "xpu"))
        self._caches = torch.is_autocast_cache_enabled()
        self._is_multithreaded = _C._is_multithreading_enabled()
        self._nesting = _autocast_nesting()
        self._dispatch_modes = _C._len_torch_dispatch_stack()
        self._transforms = _C._functorch.get_dynamic_layer_stack_depth()
        self._saving = _C._autograd._top_saved_tensors_default_hooks(True)

    def restore(self) -> None:
        self._modes.set()
        while _C._len_torch_dispatch_stack() > self._dispatch_modes:
            _python_dispatch._pop_mode()
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(self._transforms)
        while _C._autograd._top_saved_tensors_default_hooks(True) not in (self._saving, None):
            _C._autograd._pop_saved_tensors_default_hooks()
        _C._set_multithreading_enabled(self._is_multithreaded)
        torch.set_autocast_cache_enabled(self._caches)
        while _autocast_nesting() > self._nesting:
            torch.autocast_decrement_nesting()


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
