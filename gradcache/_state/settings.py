"""What surrounds a first pass, noted so that a deferred replay can have the same."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from gradcache._cleanup import finally_do
from gradcache._precision import autocast_dtype
from gradcache._state.snapshot import State, in_modes
from gradcache._torch.settings import ARITHMETIC, COMPILER
from gradcache._torch.surroundings import Surroundings

_SWITCHES = {**ARITHMETIC, **COMPILER}


class Settings:
    """What surrounds a call and decides what it computes, for a replay that comes much later.

    A trainer may set any of this around its forward alone, as Lightning does the default dtype.
    """

    def __init__(self, state: State) -> None:
        self._switches, self._surroundings = _read_switches(), Surroundings()
        self._determinism = torch.get_deterministic_debug_mode()
        self._autocast = {kind: autocast_dtype(kind) for kind in state.device_types}
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._modes = {m: m.training for m in state.modules if hasattr(m, "training")}
        self._trainable = {weight: weight.requires_grad for weight in state.weights}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Upholds invariant 1. Afterwards, everything is as this found it."""
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(in_modes(self._modes))
            if (switches := _read_switches()) != self._switches:
                _at_exit(stack, _write_switches, switches)
                _write_switches(self._switches)
            if (determinism := torch.get_deterministic_debug_mode()) != self._determinism:
                # Loops lift this around `backward()` for operations whose backward has no
                # deterministic kernel. So such kernels are used, but their lack is no error.
                _at_exit(stack, torch.set_deterministic_debug_mode, determinism)
                torch.set_deterministic_debug_mode("warn")
            for kind, dtype in self._autocast.items():
                if torch.amp.is_autocast_available(kind):
                    is_on = dtype is not None
                    stack.enter_context(torch.autocast(kind, dtype, is_on, self._caches_casts))
            for weight, flag in self._trainable.items():  # A GAN's loop unfreezes before backward.
                if weight.requires_grad != flag:
                    _at_exit(stack, weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(flag)
            stack.enter_context(self._surroundings.restored())
            yield


def _at_exit(stack: ExitStack, set_: Callable[[Any], object], value: Any) -> None:
    stack.enter_context(finally_do(partial(set_, value)))


def _read_switches() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _SWITCHES.items()}


def _write_switches(values: dict[str, Any]) -> None:
    """Sets only what differs, so that a switch which follows a more general one still does."""
    for name, (get, set_) in _SWITCHES.items():
        if get() != values[name]:
            set_(values[name])
