"""What surrounds a first pass, noted so that a deferred replay can have the same."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.backends import cuda, cudnn, mha, mkldnn, opt_einsum

from gradcache import _compat
from gradcache._compat import backend_switch, float32_switch
from gradcache._precision import autocast_dtype
from gradcache._state.snapshot import State, in_modes

Switch = tuple[Callable[[], Any], Callable[[Any], object]]  # A getter and a setter.


def _attribute(owner: Any, name: str) -> Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _older(read: Callable[[], Any], set_: Callable[[Any], object], default: Any) -> Switch:
    """torch refuses to read an older switch for float32 that the newer ones contradict."""

    def get() -> Any:
        try:
            return read()
        except RuntimeError:
            return default

    return get, set_


# A switch that changes others comes before them.
_SWITCHES: list[Switch] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    _older(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    _older(*_attribute(cudnn, "allow_tf32"), True),
    float32_switch("generic", "all"),
    *(float32_switch(x, y) for x in ("cuda", "mkldnn") for y in ("all", "matmul", "conv", "rnn")),
    backend_switch("cublas_allow_fp16_reduced_precision_reduction"),
    backend_switch("cublas_allow_bf16_reduced_precision_reduction"),
    _attribute(cuda.matmul, "allow_fp16_accumulation"),
    *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(mkldnn, name) for name in ("enabled", "deterministic", "allow_tf32")),
    backend_switch("nnpack_enabled"),
    *(_attribute(opt_einsum, name) for name in ("enabled", "strategy")),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
    backend_switch("sdp_priority_order"),
    (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    (_compat.get_stance, _compat.set_stance),
]


class Settings:
    """What surrounds a call and decides what it computes, for a replay that comes much later.

    A trainer may set any of this around its forward alone, as Lightning does the default dtype.
    Function modes, such as the default device, and hooks for saved tensors never reach a backward
    pass, even if they surround the call of `backward()`.
    """

    def __init__(self, state: State) -> None:
        self._switches, self._function_modes = _read_switches(), _compat.function_modes()
        hooks = _compat.hooks_for_saved_tensors()
        # A checkpoint's hooks count the tensors of one call, and must get no others.
        of_checkpoint = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
        self._hooks = None if of_checkpoint else hooks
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
                stack.callback(_write_switches, switches)
                _write_switches(self._switches)
            if (determinism := torch.get_deterministic_debug_mode()) != self._determinism:
                # Loops lift this around `backward()` for operations whose backward has no
                # deterministic kernel. So such kernels are used, but their lack is no error.
                stack.callback(torch.set_deterministic_debug_mode, determinism)
                torch.set_deterministic_debug_mode("warn")
            for kind, dtype in self._autocast.items():
                if torch.amp.is_autocast_available(kind):
                    is_on = dtype is not None
                    stack.enter_context(torch.autocast(kind, dtype, is_on, self._caches_casts))
            for weight, flag in self._trainable.items():  # A GAN's loop unfreezes before backward.
                if weight.requires_grad != flag:
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(flag)
            stack.callback(_compat.set_function_modes, _compat.function_modes())
            _compat.set_function_modes(self._function_modes)
            if self._hooks:
                stack.enter_context(saved_tensors_hooks(*self._hooks))
            yield


def _read_switches() -> list[Any]:
    return [get() for get, _ in _SWITCHES]


def _write_switches(values: list[Any]) -> None:
    """Sets only what differs, so that a switch which follows a more general one still does."""
    for (get, set_), value in zip(_SWITCHES, values, strict=True):
        if get() != value:
            set_(value)
