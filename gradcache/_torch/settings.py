"""The settings of the whole process that decide what torch computes, and where messages go."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn

Access = tuple[Callable[[], Any], Callable[[Any], object]]  # A getter and a setter.


def _attribute(owner: Any, name: str) -> Access:
    return partial(getattr, owner, name), partial(setattr, owner, name)


ARITHMETIC: dict[str, Access] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul precision": _attribute(cuda.matmul, "fp32_precision"),
    "convolution precision": _attribute(cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "recurrent precision": _attribute(cudnn.rnn, "fp32_precision"),  # type: ignore[attr-defined]
    "cuDNN": (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    "cuDNN benchmark": (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    "cuDNN deterministic": (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
    "oneDNN": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "plain attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
}
PROCESS_SETTINGS = {
    **ARITHMETIC,
    "warning filters": _attribute(warnings, "filters"),
    "output": _attribute(sys, "stdout"),
    "error output": _attribute(sys, "stderr"),
}
