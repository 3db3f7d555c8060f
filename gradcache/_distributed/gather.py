"""`gather`, and the other collectives that autograd can see through.

One convention holds for all: the objective is the mean, over ranks, of what each rank calls
`backward` on. So the mean of the ranks' gradients, which the wrappers take, is one process's.

Autograd runs a device's nodes in the reverse of the order in which they were made. Collectives in
the backward pass therefore pair up, provided that each is in every rank's graph.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from gradcache._distributed.collectives import Communicator, communicator_for
from gradcache._errors import UsageError


def gather(tensor: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The rows of all ranks, rank after rank. Without a process group, `tensor` itself.

    Ranks may hold different numbers of rows, or none. If each computes the same loss from the
    result and calls `backward`, the mean of their gradients is the gradient of one process.

    >>> gather(torch.arange(3))
    tensor([0, 1, 2])

    Args:
        tensor: `[rows, ...]`, of any dtype. All ranks must agree in everything but `rows`.
        group: The ranks to gather from. By default all, and inside a step those over which the
            model's wrapper averages.
    """
    if group is not None and not is_process_group(group):
        raise UsageError(
            f"`group` must be a process group that this rank belongs to, but got {group!r}. Leave "
            "it out to gather from all ranks."
        )
    ranks = communicator_for(group)
    if ranks is None:
        _check_rows(tensor)
        return tensor
    with ranks.sharing_errors():
        _check_rows(tensor)
        form = f"{tensor.dtype} rows of shape {list(tensor.shape[1:])}"
        wants_grad = tensor.requires_grad and torch.is_grad_enabled()
        counts, wanted = agree(ranks, "gather", form, len(tensor), wants_grad)
    return gather_rows(ranks, with_grad(tensor) if any(wanted) else tensor, counts)


def is_process_group(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def agree(group: Communicator, place: str, form: str, *numbers: int) -> list[tuple[int, ...]]:
    """Each number's value on all ranks, once these are known to describe their input as `form`."""
    form += "" if torch.is_grad_enabled() else ", under no_grad"
    statuses = group.gather_status(place, zlib.crc32(form.encode()), *numbers)
    codes, *values = zip(*statuses, strict=True)
    if len(set(codes)) == 1:
        return values
    forms = group.all_gather_object(form)
    other = next(rank for rank, code in enumerate(codes) if code != codes[0])
    raise group.known(
        UsageError(
            f"The ranks disagree at {place}. Rank 0 has {forms[0]}; rank {other} has "
            f"{forms[other]}. Make the same call on all: only the number of rows may differ."
        )
    )


def with_grad(tensor: Tensor) -> Tensor:
    """Where one rank needs a gradient, all must take part in the backward pass."""
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def gather_rows(group: Communicator, tensor: Tensor, counts: Sequence[int]) -> Tensor:
    """`gather`, for ranks that already agree on the form, on `counts` and on `requires_grad`."""
    own = slice(start := sum(counts[: group.rank]), start + len(tensor))

    def compute(tensor: Tensor) -> Tensor:
        with group.sharing_errors():  # Memory may run out, so it is taken before the status.
            padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
            padded[: len(tensor)] = tensor
            parts = tensor.new_empty(group.size, *padded.shape)
            group.gather_status("the transfer of gathered rows")
        if padded.numel():
            with group.communicating():  # As bytes, because no back end takes every dtype.
                slots = [part.view(-1).view(torch.uint8) for part in parts]
                dist.all_gather(slots, padded.view(-1).view(torch.uint8), group.group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def backward(grad: Tensor | None, like: Tensor) -> Tensor | None:
        grad = _summed(group, "gather", grad, like)
        return None if grad is None else grad[own].to(like.dtype, copy=True)

    return _Gather.apply(compute, backward, tensor)


def shared(group: Communicator, value: Tensor) -> Tensor:
    """A value that all ranks hold, whose gradient is averaged over them."""

    def backward(grad: Tensor | None, like: Tensor) -> Tensor | None:
        grad = _summed(group, "a temperature or bias", grad, like)
        return None if grad is None else grad / group.size

    return _Collective.apply(torch.clone, backward, value) if value.requires_grad else value


def total(group: Communicator, share: Tensor, ties: Sequence[Tensor]) -> Tensor:
    """The sum of the ranks' shares. Its backward pass reaches `ties`, even if `share` does not."""
    if not any(
        wanted for (wanted,) in group.gather_status("the sum of a loss", share.requires_grad)
    ):
        return group.sum_(share.clone())
    backward = partial(_summed, group, "a loss")
    return _Collective.apply(lambda x: group.sum_(x.clone()), backward, with_grad(share), *ties)


def last_status(group: Communicator, inputs: Sequence[Tensor]) -> Tensor:
    """One of the `ties` for `total`, whose backward pass gathers the ranks' status.

    That is after every node that is made later, so an error in any of those reaches all ranks.
    """

    def backward(*_: Any) -> None:
        group.gather_status("the end of a loss's backward pass")

    anchor = inputs[0].new_zeros((), requires_grad=True)
    return _Collective.apply(torch.clone, backward, anchor, *inputs)


def _check_rows(tensor: object) -> None:
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        found = "a 0-d tensor" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise UsageError(
            f"`gather` takes one tensor of shape [rows, ...], but got {found}. Gather each tensor "
            "by itself, and a single number as `number[None]`."
        )


def _summed(group: Communicator, place: str, grad: Tensor | None, like: Tensor) -> Tensor | None:
    """The sum of the ranks' gradients; None if none has one."""
    with group.sharing_errors():
        if torch.is_grad_enabled():
            raise UsageError(
                "Second derivatives do not pass between ranks. Leave out `create_graph=True`, or "
                "give the loss `distributed=False` and this rank's rows."
            )
        wide = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
        if grad is not None:
            wide.copy_(grad)
        answers = group.gather_status(f"the backward pass of {place}", grad is not None)
    return group.sum_(wide) if any(has_grad for (has_grad,) in answers) else None


class _Collective(torch.autograd.Function):
    """Calls `compute(tensor)`, and later `backward(grad, like)`, even if this rank has no gradient.

    `like` has the output's shape, dtype and device, but not its values. The `ties` get no gradient.
    """

    @staticmethod
    def forward(ctx: Any, compute: Any, backward: Any, tensor: Tensor, *ties: Tensor) -> Tensor:
        output = compute(tensor)
        ctx.set_materialize_grads(False)
        ctx.rule, ctx.like, ctx.ties = (
            backward,
            output.new_empty(()).expand(output.shape),
            len(ties),
        )
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ctx.rule(grads[0], ctx.like), *[None] * ctx.ties


class _Gather(_Collective):
    """The check for BatchNorm in a loss knows an all-gather by its node's name."""
