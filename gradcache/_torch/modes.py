"""The modes that see torch's operations, and the stacks on which each thread keeps them."""

from typing import Any

import torch
from torch import overrides
from torch.utils import _python_dispatch

kernels_without_autocast = torch._C._DisableAutocast  # Python code still sees autocast on.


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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under these modes, and the guard is slow.


def set_function_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
