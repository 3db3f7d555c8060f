"""Measures the tensors that are alive, to show that steps leave none behind."""

import gc

import torch
from torch import nn


def live_tensor_bytes():
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
