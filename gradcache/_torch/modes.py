"""The modes that see torch's operations, and the stacks on which each thread keeps them."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import overrides
from torch.utils import _python_dispatch

_BelowAutograd = torch._C._AutoDispatchBelowADInplaceOrView


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees each operation below autograd and autocast, in forward and backward passes.

    torch's own base class sets flags for the whole process, and expects modes to nest. These modes
    take turns in several threads, so they touch their own thread's stack and nothing else.
    """

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _python_dispatch._pop_mode()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """In here it sees nothing, if it is the innermost mode."""
        is_on = _python_dispatch._get_current_dispatch_mode() is self
        with _python_dispatch._pop_mode_temporarily() if is_on else nullcontext():
            yield

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under these modes, and the guard is slow.


@functools.cache
def is_mutable(op: Any) -> bool:
    return op._schema.is_mutable


def run_below_autograd(op: Any, args: Any, kwargs: dict[str, Any], grad: bool) -> Any:
    """Run an operation that a `DispatchMode` has caught in another thread."""
    # Some kernels look at the grad mode, to keep more for a backward pass.
    with torch.set_grad_enabled(grad), _BelowAutograd(), torch._C._DisableAutocast():
        return op(*args, **kwargs)


def saves_through(pack: Any) -> bool:
    """Whether autograd hands saved tensors to this hook now. Inside a checkpoint it does not."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and hooks[0] == pack


class ThreadSettings:
    """What torch keeps for each thread, as it is in this one, for others to work in its place."""

    def __init__(self, device_type: str) -> None:
        self._grad = torch.is_grad_enabled()
        self.is_profiled: bool = torch.autograd._profiler_enabled()
        self.has_thread_pool = torch.get_num_threads() > 1
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device_type})
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
        }
        self._function_modes = overrides._get_current_function_mode_stack()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._stream = torch.cuda.current_stream() if device_type == "cuda" else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For a new thread, which ends afterwards. Its backward passes run in it too."""
        torch.set_grad_enabled(self._grad)
        _do_without_a_thread_pool()
        torch.set_autocast_cache_enabled(False)  # It would hold a copy of the weights.
        for kind, (dtype, is_enabled) in self._autocast.items():
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, is_enabled)
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)
        with torch.autograd.set_multithreading_enabled(False), ExitStack() as stack:
            for mode in self._function_modes:
                overrides._push_mode(mode)
                stack.callback(overrides._pop_mode)
            for mode in self._dispatch_modes:
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode, getattr(mode, "_mode_key", None))
            yield

    def can_hand_over(self) -> bool:
        """Whether an operation of the present thread would be the same in the original one."""
        is_same_stream = self._stream is None or torch.cuda.current_stream() == self._stream
        return is_same_stream and not torch.is_inference_mode_enabled()


def _do_without_a_thread_pool() -> None:
    """For this thread alone. OpenMP slows down all its pools once they outnumber the cores."""
    torch.get_num_threads()  # torch sets the number when a thread first asks for it.
    with suppress(AttributeError, OSError):
        _torch_library().omp_set_num_threads(1)


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)
