"""Questions about a tensor's kind and its memory."""

import weakref
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

as_plain_tensors = torch._C.DisableTorchFunctionSubclass  # In here, subclasses override nothing.
outside_modes = torch._C.DisableTorchFunction  # This also bypasses every `TorchFunctionMode`.
copy_on_write = torch._lazy_clone
norms = torch._foreach_norm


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
        and not (value.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(value))
    )


def has_host_bytes(value: Any) -> bool:
    """Whether this is a tensor with an address on the host. One that wraps others has none."""
    return (
        is_dense(value)
        and value.is_cpu
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not value._is_zerotensor()
    )


def version(tensor: Tensor) -> int:
    """A count that goes up with every write in place, except those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def storage_key(tensor: Tensor) -> int:
    """A number that is equal for a tensor and its views, while they are alive."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage is gone, as a whole parameter's is once a wrapper has sharded it."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def is_sole_owner(tensor: Tensor) -> bool:
    return users_of(tensor.untyped_storage()) == 1


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors use this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # Python's handle counts too.


def alive(reference: weakref.ref[Tensor]) -> Tensor | None:
    """The tensor, if it exists. It may be one that only torch's C++ still refers to."""
    if (tensor := reference()) is not None:
        tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, or all of any other, without a graph."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def packed(tensor: Tensor) -> Tensor:
    """The same values as `nbytes` bytes in a row from `data_ptr()`. A copy only if need be."""
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone()
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != covered:
            return tensor.clone()
        covered *= size
    return tensor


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
