"""The Python code that a thread has put around torch's calls, and that a backward pass lacks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import overrides
from torch.autograd.graph import saved_tensors_hooks

from gradcache._torch.modes import set_function_modes


class Surroundings:
    """The function modes and the hooks for saved tensors that are in force in this thread.

    The default device is such a mode. None is in force in a backward pass, even if it surrounds
    the call of `backward()`. Dispatch modes do reach a backward pass, and are left alone.
    """

    def __init__(self) -> None:
        self._modes = overrides._get_current_function_mode_stack()
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        # A checkpoint's hooks count the tensors of one call, and must get no others.
        of_checkpoint = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
        self._hooks = None if of_checkpoint else hooks

    @contextmanager
    def restored(self) -> Iterator[None]:
        before = overrides._get_current_function_mode_stack()
        try:
            set_function_modes(self._modes)
            with saved_tensors_hooks(*self._hooks) if self._hooks else nullcontext():
                yield
        finally:
            set_function_modes(before)
