"""What surrounds a first pass, noted so that a deferred replay can have the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from gradcache._precision import autocast_dtype
from gradcache._state.snapshot import State, in_modes


class Settings:
    """What surrounds a call and decides what it computes, for a replay that comes much later."""

    def __init__(self, state: State) -> None:
        self._autocast = {kind: autocast_dtype(kind) for kind in state.device_types}
        self._modes = {m: m.training for m in state.modules if hasattr(m, "training")}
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
