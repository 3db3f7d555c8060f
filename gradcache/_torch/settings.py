"""The settings of the whole process that decide what torch computes, and where messages go."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, mha, opt_einsum

Access = tuple[Callable[[], Any], Callable[[Any], object]]  # A getter and a setter.


def _attribute(owner: Any, name: str) -> Access:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _private(name: str) -> Access:
    """Some getters return several values, which their setters take as several arguments."""
    get, set_ = getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")
    return get, lambda value: set_(*value) if isinstance(value, tuple) else set_(value)


def _float32(backend: str, operation: str) -> Access:
    get, set_ = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    return partial(get, backend, operation), partial(set_, backend, operation)


def _older_float32(name: str, default: Any) -> Access:
    """torch refuses to read an older switch that the newer ones contradict."""
    read, set_ = _private(name)

    def get() -> Any:
        try:
            return read()
        except RuntimeError:
            return default

    return get, set_


def _get_stance() -> Any:
    """What `torch.compiler.set_stance` chose. None while the compiler is not loaded."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)


def _set_stance(stance: Any) -> None:
    compiler = sys.modules["torch._dynamo.eval_frame"]
    compiler._set_stance(stance or compiler.DynamoStance())


# A setting that changes others comes before them.
ARITHMETIC: dict[str, Access] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "float32 matmul precision": _older_float32("float32_matmul_precision", "highest"),
    "cuDNN TF32": _older_float32("cudnn_allow_tf32", True),
    "float32 precision": _float32("generic", "all"),
    **{
        f"float32 precision of {backend} {operation}": _float32(backend, operation)
        for backend in ("cuda", "mkldnn")
        for operation in ("all", "matmul", "conv", "rnn")
    },
    "float16 reductions": _private("cublas_allow_fp16_reduced_precision_reduction"),
    "bfloat16 reductions": _private("cublas_allow_bf16_reduced_precision_reduction"),
    "float16 accumulation": _private("cublas_allow_fp16_accumulation"),
    "cuDNN": (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    "cuDNN benchmark": (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    "cuDNN deterministic": (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
    "oneDNN": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    "oneDNN deterministic": _private("mkldnn_deterministic"),
    "oneDNN TF32": _private("onednn_allow_tf32"),
    "NNPACK": _private("nnpack_enabled"),
    "einsum planning": _attribute(opt_einsum, "enabled"),
    "einsum strategy": _attribute(opt_einsum, "strategy"),
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "plain attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "plain attention's reductions": _private("math_sdp_allow_fp16_bf16_reduction"),
    "other devices' attention": (
        torch._C._get_overrideable_sdp_enabled,
        torch._C._set_sdp_use_overrideable,
    ),
    "order of attention kernels": _private("sdp_priority_order"),
    "transformer fast path": (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
}
COMPILER: dict[str, Access] = {"stance": (_get_stance, _set_stance)}
PROCESS_SETTINGS = {
    **ARITHMETIC,
    "warning filters": _attribute(warnings, "filters"),
    "output": _attribute(sys, "stdout"),
    "error output": _attribute(sys, "stderr"),
}
