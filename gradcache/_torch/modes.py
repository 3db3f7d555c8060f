"""The modes that see torch's operations, and the stacks on which each thread keeps them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import overrides
from torch.utils import _python_dispatch

kernels_without_autocast = torch._C._DisableAutocast  # Python code still sees autocast on.
_BelowAutograd = torch._C._AutoDispatchBelowADInplaceOrView


class FunctionMode(overrides.TorchFunctionMode):
    """Sees each call of torch's Python interface.

    torch takes a mode off the stack while that handles a call. After Ctrl-C it may still be off.
    """

    def __exit__(self, *exception: Any) -> None:
        if overrides._get_current_function_mode() is self:
            overrides._pop_mode()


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


def set_function_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
