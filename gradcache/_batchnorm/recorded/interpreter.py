"""Runs one segment of a tape, on one micro-batch or on a stack of them."""

from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache._batchnorm.recorded.plan import PRODUCTS, Segment
from gradcache._batchnorm.recorded.tape import (
    FreshGenerator,
    Op,
    Symbol,
    Untraceable,
    substitute,
    tensors_in,
)
from gradcache._errors import is_too_large
from gradcache._precision import autocast_dtype
from gradcache._torch.batching import Stack, reshaped_result, stacking
from gradcache._torch.modes import DispatchMode

Tensors = dict[Symbol, Tensor]
aten = torch.ops.aten


class TooWide(Exception):
    """The segment cannot run on a stack of micro-batches."""


def run_segment(
    segment: Segment, tensors: Tensors, grad: bool, device_type: str, skipped: Container[Op] = ()
) -> None:
    """`tensors` holds what the segment reads. It is consumed, and ends up with what it exports.

    The `skipped` calls make their nodes of the graph, and leave their results uninitialised.
    """
    with torch.set_grad_enabled(grad):
        for value in segment.overwrites:
            tensors[value] = tensors[value].clone()
        _run_ops(segment, segment.ops, tensors, device_type, skipped)


def run_stacked(
    segment: Segment,
    tensors: Tensors,
    grad: bool,
    device_type: str,
    skipped: Container[Op],
    width: int,
) -> None:
    """As `run_segment`, with `width` micro-batches along a new first dimension of every tensor.

    Each is computed as if it were alone, so nothing need be known about which dimension of a
    tensor holds the samples. A convolution still sees them all as one batch.
    """
    if segment.is_narrow:
        raise TooWide
    try:
        with torch.set_grad_enabled(grad):
            for value in segment.overwrites:
                tensors[value] = tensors[value].clone()
            ops = segment.ops
            if segment.reads:  # All but the first segment begin with BatchNorm.
                _run_ops(segment, ops[:1], tensors, device_type, (), _on_all_rows)
                ops = ops[1:]
            with stacking(width) as stack:
                tensors.update({value: stack.wrap(x) for value, x in tensors.items()})
                _run_ops(segment, ops, tensors, device_type, skipped, partial(_on_stack, stack))
                tensors.update({value: stack.unwrap(x) for value, x in tensors.items()})
    except Exception as error:  # If the fault is the model's, it shows again on one micro-batch.
        if is_too_large(error):
            raise
        segment.is_narrow = True
        raise TooWide from None


def _call(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    results = list(tensors_in(op.func(*args, **kwargs)))
    if [tensor.shape for tensor in results] != [value.shape for value in op.results]:
        raise Untraceable(f"the shape that {op.func.__name__} returns depends on the data")
    return results


def _on_all_rows(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    stacked, *rest = args
    return [reshaped_result(op.func(stacked.flatten(0, 1), *rest), stacked.shape)]


def _on_stack(stack: Stack, op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """`vmap` takes some calls apart before autocast sees them, so the usual ones bypass it."""
    is_layer = op.func in PRODUCTS and len(op.reads) == 1 and type(op.args[0]) is Symbol
    if is_layer and op.func is F.linear:
        return [stack.wrap(op.func(stack.unwrap(args[0]), *args[1:], **kwargs))]
    if is_layer and len(args) > 1 and args[0].dim() == args[1].dim():
        result = op.func(stack.unwrap(args[0]).flatten(0, 1), *args[1:], **kwargs)
        return [stack.wrap(reshaped_result(result, (stack.width, *op.results[0].shape)))]
    results = _call(op, args, kwargs)
    if [tensor.dtype for tensor in results] != [value.dtype for value in op.results]:
        raise TooWide
    return results


def _run_ops(
    segment: Segment,
    ops: list[Op],
    tensors: Tensors,
    device_type: str,
    skipped: Container[Op],
    call: Callable[[Op, Any, dict[str, Any]], list[Tensor]] = _call,
) -> None:
    def resolve(item: Any) -> Any:
        if type(item) is Symbol:
            return tensors[item]
        if type(item) is FreshGenerator:
            return torch.Generator(item.device).set_state(item.state)
        return item

    ambient, grad = autocast_dtype(device_type), torch.is_grad_enabled()
    for op in ops:
        args = [tensors[x] if type(x) is Symbol else x for x in op.args]
        args = substitute(op.args, resolve) if op.is_nested else args
        kwargs = {key: substitute(value, resolve) for key, value in op.kwargs.items()}
        if op.autocast == ambient and (op.grad or not grad) and op not in skipped:
            results = call(op, args, kwargs)
        else:
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(grad and op.grad))
                if op.autocast != ambient:
                    stack.enter_context(torch.autocast(device_type, op.autocast, bool(op.autocast)))
                if op in skipped:
                    stack.enter_context(_Unevaluated(op.results[0]))
                results = call(op, args, kwargs)
        for old, new in op.rewrites:
            tensors[new] = tensors[old]
        tensors.update(zip(op.results, results, strict=True))
        for value in segment.frees.get(op, ()):
            del tensors[value]
        del args, kwargs, results


class _Unevaluated(DispatchMode):
    """Leaves out the arithmetic of a convolution or linear layer with this result.

    Autograd has made the layer's node by then, so its backward pass is the usual one.
    """

    def __init__(self, result: Symbol) -> None:
        super().__init__()
        self._shape, self._order = result.shape, result.order

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.mm.default or op is aten.addmm.default:
            return args[-1].new_empty(args[-2].shape[0], args[-1].shape[1])
        if op is aten.convolution.default and args[0].dim() == len(self._shape):
            x, weight, is_transposed, groups = args[0], args[1], args[6], args[8]
            channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
            shape = x.shape[0], channels, *self._shape[2:]
            order = [0, *(dim for dim in self._order if dim)]
            return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
        return op(*args, **(kwargs or {}))
