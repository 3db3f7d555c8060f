"""Questions about a tensor's kind and its memory."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._compat import is_transformed


def is_plain(value: Any) -> bool:
    """Whether this is a tensor that a dtype, a shape, strides and bytes describe in full."""
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def is_dense(value: Any) -> bool:
    """Whether this is a tensor with a storage of its own and one shape. It may be a subclass."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or is_transformed(value))
    )


def has_host_bytes(value: Any) -> bool:
    """Whether this is a tensor with an address on the host. One that wraps others has none."""
    return is_dense(value) and value.is_cpu and value.data_ptr() != 0


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage is gone, as a whole parameter's is once a wrapper has sharded it."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def fetch(values: Sequence[Tensor]) -> list[Any]:
    """Bring numbers and vectors to the host as Python's, in one transfer from each device."""
    fetched = {
        device: iter(torch.cat([x.reshape(-1) for x in values if x.device == device]).tolist())
        for device in {value.device for value in values}
    }
    return [
        list(islice(fetched[x.device], len(x))) if x.dim() else next(fetched[x.device])
        for x in values
    ]
