"""A model in float64 for a while, where rounding cannot hide a fault."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch import distributed as dist


@contextmanager
def converted(modules: list[nn.Module], leaves: list[Tensor]) -> Iterator[list[Tensor]]:
    """Gives the leaves as they are meanwhile."""
    with ExitStack() as stack:
        # Converting a parameter drops the node that adds to its `.grad`, and DDP's hook with it.
        may_have_ddp = dist.is_available() and dist.is_initialized()
        stand_ins = _replace_parameters(modules, stack) if may_have_ddp else {}
        buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
        for tensor in {*leaves, *buffers}.difference(stand_ins):
            if tensor.is_leaf:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = double(tensor.data)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield [stand_ins.get(leaf, leaf) for leaf in leaves]


def _replace_parameters(modules: list[nn.Module], stack: ExitStack) -> dict[Tensor, nn.Parameter]:
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        for name, parameter in list(module._parameters.items()):
            if parameter is not None:
                if parameter not in stand_ins:
                    values = double(parameter.detach())
                    stand_ins[parameter] = nn.Parameter(values, parameter.requires_grad)
                stack.callback(module._parameters.__setitem__, name, parameter)
                module._parameters[name] = stand_ins[parameter]
    return stand_ins


def double(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return tensor
