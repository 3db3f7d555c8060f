"""A model in float64 for a while, where rounding cannot hide a fault."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradcache._cleanup import finally_do
from gradcache._torch.modules import parameter_table


@contextmanager
def converted(modules: list[nn.Module], leaves: list[Tensor]) -> Iterator[list[Tensor]]:
    """In here, these are in float64. Yields the leaves, or what stands in for them."""
    with ExitStack() as stack:
        # Converting a parameter drops the node that adds to its `.grad`, and a wrapper's hook.
        may_be_wrapped = dist.is_available() and dist.is_initialized()
        stand_ins = _replace_parameters(modules, stack) if may_be_wrapped else {}
        buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
        for tensor in {*leaves, *buffers}.difference(stand_ins):
            if tensor.is_leaf:
                stack.enter_context(finally_do(partial(setattr, tensor, "grad", tensor.grad)))
                tensor.grad = None
            stack.enter_context(finally_do(partial(setattr, tensor, "data", tensor.data)))
            tensor.data = double(tensor.data)
        stack.enter_context(finally_do(partial(torch.set_default_dtype, torch.get_default_dtype())))
        torch.set_default_dtype(torch.float64)
        yield [stand_ins.get(leaf, leaf) for leaf in leaves]


def _replace_parameters(modules: list[nn.Module], stack: ExitStack) -> dict[Tensor, nn.Parameter]:
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        for name, parameter in list(parameter_table(module).items()):
            if parameter is not None:
                if parameter not in stand_ins:
                    values = double(parameter.detach())
                    stand_ins[parameter] = nn.Parameter(values, parameter.requires_grad)
                stack.enter_context(
                    finally_do(partial(parameter_table(module).__setitem__, name, parameter))
                )
                parameter_table(module)[name] = stand_ins[parameter]
    return stand_ins


def double(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return tensor
