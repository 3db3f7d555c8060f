"""How a tensor's values lie in memory."""

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether a dtype, a shape, strides and bytes say all there is to say about it."""
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def packed(tensor: Tensor) -> Tensor:
    """The same values as `nbytes` bytes in a row from `data_ptr()`. A copy only if need be."""
    lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor if _is_dense(tensor) and not lazy else tensor.clone()


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions."""
    if tensor.is_contiguous():
        return True
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return True
