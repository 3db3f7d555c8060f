"""Averages the gradients that no wrapper does."""

import zlib

import torch
from torch import Tensor

from gradcache._errors import InexactError
from gradcache._ranks.communicator import Communicator

_BUCKET = 2**24  # Elements sent at once.


def align(group: Communicator | None, leaves: list[Tensor], found: set[Tensor]) -> list[Tensor]:
    """Give zeros to the leaves that only other ranks have used. Returns those that none has.

    Leaves that are not among the `found` were met in a graph, perhaps in another order on each
    rank. Their first values must show that they are the same.
    """
    # 0 for no gradient, 1 for a dense one, and more than all ranks' 1s for a sparse one.
    sparse = 1 + (group.size if group else 1)
    kinds = [0 if leaf.grad is None else sparse if leaf.grad.is_sparse else 1 for leaf in leaves]
    if group is not None:
        met = [x.detach().to_dense().flatten()[:8].tolist() for x in leaves if x not in found]
        numbers = len(leaves), sum(x.numel() for x in leaves), zlib.crc32(repr(met).encode())
        rows = group.meet("the gradients' average", *numbers)
        sizes = [row[:2] for row in rows]
        if any(size != sizes[0] for size in sizes):
            raise group.known(
                InexactError(
                    "The ranks train different parameters, so their gradients cannot be averaged: "
                    f"(tensors, elements) are {sizes}. Build the same model and loss on all."
                )
            )
        if any(row != rows[0] for row in rows):
            raise group.known(
                InexactError(
                    "Parameters outside the model and the loss differ between the ranks, or are "
                    "used in different orders. Make them attributes of the model, or of a module "
                    "that `forward` or `loss_fn` names, and start them from the same values."
                )
            )
        kinds = group.sum_(torch.tensor([*kinds, 0], device=group.device)).tolist()[:-1]
    for leaf, kind in zip(leaves, kinds, strict=True):
        if kind and leaf.grad is None:
            leaf.grad = (
                torch.zeros_like(leaf).to_sparse(1) if kind >= sparse else torch.zeros_like(leaf)
            )
    return [leaf for leaf, kind in zip(leaves, kinds, strict=True) if not kind]


def average(group: Communicator | None, grads: list[Tensor]) -> None:
    if group is None:
        return
    bucket: list[Tensor] = []
    size = 0
    for grad in grads:
        if grad.is_sparse:
            grad.copy_((group.sum_(grad.to_dense()) / group.size).to_sparse(grad.sparse_dim()))
            continue
        if bucket and (size >= _BUCKET or _kind(grad) != _kind(bucket[0])):
            _average_bucket(group, bucket)
            bucket, size = [], 0
        bucket.append(grad)
        size += grad.numel()
    if bucket:
        _average_bucket(group, bucket)


def _kind(grad: Tensor) -> tuple[torch.dtype, str]:
    return grad.dtype, grad.device.type


def _average_bucket(group: Communicator, grads: list[Tensor]) -> None:
    device = group.device_for(grads[0])
    flat = group.sum_(torch.cat([grad.flatten().to(device) for grad in grads]).div_(group.size))
    for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(mean.view(grad.shape))
