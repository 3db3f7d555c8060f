"""The built-in losses' quadratic terms, with hand-written backward passes.

Each loss is a function of one of these and of its positive pairs' logits. The positives take linear
work, and are left to autograd.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcache._precision import without_autocast
from gradcache.losses._fused import routes, sigmoid, softmax
from gradcache.losses._fused.block import Block, Sides
from gradcache.losses._fused.spanning import Spanning


def logsumexps(block: Block, across: Spanning | None = None) -> Sides:
    """The log-sum-exp of each row, and of each column if they count; -inf where none is left."""
    return _LogSumExps.apply(block.a, block.b, block.scale, block, across)


def softplus_sum(block: Block, bias: Tensor, across: Spanning | None = None) -> Tensor:
    """The sum of `softplus(logit + bias)` over the block.

    With `across`, every rank must give its result the same weight in the backward pass.
    """
    inputs = block.a, block.candidates, block.scale, bias
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _SoftplusSum.apply(*inputs, block, across)
    return (across or sigmoid).softplus_sum(block, bias, gradients=False)[0]


def _chain(block: Block, for_a: Tensor, for_b: Tensor | None) -> tuple[Tensor, Any, Tensor]:
    """The gradients of a, b and the scale, from `G @ b` and `G.T @ a`."""
    for_scale = torch.dot(for_a.flatten(), block.a.flatten()) / (2 if block.b is None else 1)
    scaled = torch.mul if torch.is_grad_enabled() else Tensor.mul_
    return (
        scaled(for_a, block.scale),
        None if for_b is None else scaled(for_b, block.scale),
        for_scale,
    )


def _hollow(block: Block) -> Block:
    """The block's settings. Its tensors are saved by autograd, which frees and checks them."""
    nothing = torch.empty(0)
    return replace(block, a=nothing, b=None, scale=nothing)


class _LogSumExps(torch.autograd.Function):
    """`logsumexps` for autograd. Its backward pass recomputes each tile."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor | None, scale: Tensor, block: Block, across: Spanning | None
    ) -> Sides:
        ctx.route, ctx.block = across or routes.choose(block), _hollow(block)
        lse = ctx.route.logsumexps(block)
        ctx.save_for_backward(a, b, scale, *lse)
        return lse

    @staticmethod
    def backward(ctx: Any, *weights: Any) -> tuple[Any, ...]:
        a, b, scale, rows, columns = ctx.saved_tensors
        block = replace(ctx.block, a=a, b=b, scale=scale)
        route = softmax if torch.is_grad_enabled() else ctx.route  # For second derivatives.
        with without_autocast(a.device.type):
            sums = route.weighted_sums(block, (rows, columns), (weights[0], weights[1]))
            return *_chain(block, *sums), None, None


class _SoftplusSum(torch.autograd.Function):
    """`softplus_sum` for autograd. The gradient is found with the value, and saved."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        scale: Tensor,
        bias: Tensor,
        block: Block,
        across: Spanning | None,
    ) -> Tensor:
        total, for_a, for_b, for_bias = (across or sigmoid).softplus_sum(
            block, bias, gradients=True
        )
        ctx.block = _hollow(block)
        ctx.save_for_backward(a, b, scale, bias, *_chain(block, for_a, for_b), for_bias)
        return total

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Any, ...]:
        a, b, scale, bias, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # Second derivatives need the gradient with its graph.
            block = replace(ctx.block, a=a, b=b, scale=scale)
            with without_autocast(a.device.type):
                logits = scale * a @ b.T + bias
                everything = slice(0, len(a)), slice(0, len(b))
                slopes = block.leave_out(logits, *everything, -math.inf).sigmoid()
                grads = [*_chain(block, slopes @ b, slopes.T @ a), slopes.sum()]
        return *(weights[0] * grad for grad in grads), None, None
