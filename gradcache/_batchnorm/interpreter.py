"""Runs one segment of a tape on one micro-batch."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradcache._batchnorm.plan import Segment
from gradcache._batchnorm.tape import (
    FreshGenerator,
    Symbol,
    Untraceable,
    substitute,
    tensors_in,
)
from gradcache._precision import autocast_dtype

Tensors = dict[Symbol, Tensor]


def run_segment(segment: Segment, tensors: Tensors, grad: bool, device_type: str) -> Tensors:
    """`tensors` holds what the segment reads. It is consumed, and ends up with what it exports."""

    def resolve(item: Any) -> Any:
        if type(item) is Symbol:
            return tensors[item]
        if type(item) is FreshGenerator:
            return torch.Generator(item.device).set_state(item.state)
        return item

    ambient = autocast_dtype(device_type)
    with torch.set_grad_enabled(grad):
        for value in segment.overwrites:
            tensors[value] = tensors[value].clone()
        for op in segment.ops:
            args = substitute(op.args, resolve)
            kwargs = {key: substitute(value, resolve) for key, value in op.kwargs.items()}
            if op.autocast == ambient and (op.grad or not grad):
                result = op.func(*args, **kwargs)
            else:
                with ExitStack() as stack:
                    stack.enter_context(torch.set_grad_enabled(grad and op.grad))
                    if op.autocast != ambient:
                        stack.enter_context(
                            torch.autocast(device_type, op.autocast, bool(op.autocast))
                        )
                    result = op.func(*args, **kwargs)
            for old, new in op.rewrites:
                tensors[new] = tensors[old]
            results = list(tensors_in(result))
            if [tensor.shape for tensor in results] != [value.shape for value in op.results]:
                raise Untraceable(f"the shape that {op.func.__name__} returns depends on the data")
            tensors.update(zip(op.results, results, strict=True))
            for value in segment.frees.get(op, ()):
                del tensors[value]
            del args, kwargs, result, results
    return tensors
