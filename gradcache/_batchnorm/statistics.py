"""One call of a BatchNorm layer, across all micro-batches.

With x^ = (x - mean) / sigma over M values for each channel, the input's gradient is

    gamma * dy / sigma  -  (sum(gamma * dy) + x^ * sum(gamma * dy * x^)) / (sigma * M).

Autograd gives the first term when the statistics are held constant. The second is `correction`.
Its two sums are gamma times the gradients of the layer's bias and weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradcache._distributed.collectives import Communicator
from gradcache._errors import UsageError

_PARTS = 8  # Statistics that a call collects before it merges them.


class Call(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @staticmethod
    def parse(func: Any, args: Any, kwargs: Any) -> "Call | None":
        """The call, if it is one that takes statistics from its input."""
        if func is F.batch_norm:
            call = Call(*args, **kwargs)
        elif func in _TORCH_FORMS:
            named = dict(zip(_TORCH_ORDER, args, strict=False), **kwargs)
            call = Call(**{name: named[name] for name in _TORCH_ORDER})
        else:
            return None
        return call if call.training else None

    @property
    def running(self) -> list[Tensor]:
        return [tensor for tensor in (self.running_mean, self.running_var) if tensor is not None]

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor | None, float]:
        """Those of `Statistics.normalize`."""
        return self.input, self.weight, self.bias, self.eps

    def without_input(self) -> "Call":
        """For an update of the running statistics that comes later."""
        return self._replace(input=torch.empty(0), weight=None, bias=None)

    def provisional(self) -> Tensor:
        """A stand-in for when the batch's statistics are not known yet. It changes no buffer."""
        stats = Statistics()
        stats.add(self.input)
        stats.pool(allow_single=True)
        return stats.normalize(*self.arguments)


_TORCH_FORMS = (torch.batch_norm, torch.ops.aten.batch_norm, torch.ops.aten.batch_norm.default)
_TORCH_ORDER = (
    *("input", "weight", "bias", "running_mean", "running_var"),
    *("training", "momentum", "eps"),
)


def _with_readable_strides(grad: Tensor | None) -> Tensor | None:
    """torch also misreads one row of a channels-last gradient, as patches turned to tokens give."""
    return grad.contiguous() if grad is not None and grad.stride(0) < grad.numel() else grad


class Moments(NamedTuple):
    """The statistics of some rows, for each channel."""

    size: int  # Values for each channel.
    mean: Tensor
    variance: Tensor  # Biased.

    @staticmethod
    def of(x: Tensor) -> "Moments":
        # Statistics of a subclass would pass its type on to tensors that must stay leaves.
        x = x.detach().as_subclass(Tensor) if type(x) is not Tensor else x.detach()
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if x.numel() == 0:
            return Moments(0, x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1]))
        if x.is_cpu or x.is_cuda:  # BatchNorm's own kernel, which is several times as fast.
            mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        else:
            variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        return Moments(x.numel() // x.shape[1], mean, variance)

    @staticmethod
    def merge(parts: list["Moments"]) -> "Moments":
        """By deviations from the pooled mean: E[x²] - E[x]² would cancel."""
        parts = [part for part in parts if part.size] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        size = sum(part.size for part in parts)
        means = torch.stack([part.mean for part in parts])
        variances = torch.stack([part.variance for part in parts])
        shares = torch.tensor([[part.size / size] for part in parts], dtype=means.dtype)
        shares = shares.to(means.device, non_blocking=True)
        mean = (shares * means).sum(0)
        return Moments(size, mean, (shares * (variances + (means - mean).square())).sum(0))


class _Affine(NamedTuple):
    """A layer's trainable parameters, and the leaves that collect their gradients instead."""

    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor
    shift: Tensor


class Statistics:
    """Pools one call's statistics in the forward pass, and its two sums in the backward pass."""

    def __init__(self, name: str = "", group: Communicator | None = None) -> None:
        self.name = name  # The same on every rank.
        self.is_constant = False  # Whether its input is the same for every micro-batch.
        self.size_of_one = 0  # The values for each channel in one micro-batch.
        self._group = group
        self.moments: Moments | None = None  # The batch's, once pooled.
        self.own: Moments | None = None  # This process's share of them.
        self.needs_gradient = False  # Whether its input has needed one in any micro-batch.
        self._parts: Tensor | None = None  # [part, mean or variance, channel]
        self._sizes: list[int] = []  # Of the parts so far.
        self._eps = 0.0
        self._affines: dict[tuple[int, ...], _Affine] | None = None  # Only while it takes sums.
        self._correction: tuple[Tensor, Tensor] | None = None

    def add(self, x: Tensor) -> None:
        if len(self._sizes) == _PARTS:  # So that memory does not grow with the batch.
            self._append(self._merge())
        self._append(Moments.of(x))

    def _append(self, part: Moments) -> None:
        # In one block: small tensors among the large ones would keep the heap from being reused.
        if self._parts is None:
            self._parts = part.mean.new_empty((_PARTS, 2, len(part.mean)))
        self._parts[len(self._sizes)] = torch.stack(part[1:])
        self._sizes.append(part.size)

    def _merge(self) -> Moments:
        assert self._parts is not None
        sizes, self._sizes = self._sizes, []
        parts = zip(sizes, self._parts[: len(sizes)].clone(), strict=True)
        return Moments.merge([Moments(size, *part) for size, part in parts])

    def reset(self) -> None:
        self.moments, self._parts, self._sizes = None, None, []

    def take(self) -> Moments:
        merged, self._parts = self._merge(), None
        return merged

    def pool(self, allow_single: bool = False) -> None:
        self.moments = self.own = self.take()
        if self._group is not None:
            sizes = self._group.gather_status(f"the statistics of {self.name}", self.own.size)
            parts = self._group.all_gather(torch.stack(self.own[1:]))
            self.moments = Moments.merge(
                [Moments(n, *part) for (n,), part in zip(sizes, parts, strict=True)]
            )
        if self.moments.size == 1 and not allow_single:
            raise UsageError(
                "Expected more than 1 value per channel when training, got 1 from the whole batch. "
                "Use a larger batch, or put that BatchNorm layer in eval mode."
            )

    def normalize(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        """BatchNorm with the pooled statistics as constants."""
        assert self.moments is not None
        self._eps = eps
        if self._affines is None or not self.needs_gradient:
            dtype = self.moments.mean.dtype
            return self._transform(x, *(p if p is None else p.to(dtype) for p in (weight, bias)))
        if all(p is None or isinstance(p, nn.Parameter) for p in (weight, bias)):
            return self._transform(x, *self._affine(weight, bias)[2:])
        # A weight that the forward computes may differ between micro-batches, and has a graph.
        result, shape = (
            self._transform(x, *self._affine(None, None)[2:]),
            (-1, *[1] * (x.dim() - 2)),
        )
        result = result if weight is None else result * weight.view(shape)
        return (result if bias is None else result + bias.view(shape)).to(x.dtype)

    def with_correction(self, x: Tensor) -> Tensor:
        """The same values. Their gradient gains the part that flows through the statistics."""
        return _Corrected.apply(x, self)

    def _affine(self, weight: Tensor | None, bias: Tensor | None) -> _Affine:
        assert self.moments is not None and self._affines is not None
        # A forward may freeze a layer for a while, as a GAN's does its discriminator.
        trained = [p if p is not None and p.requires_grad else None for p in (weight, bias)]
        if (key := tuple(map(id, (weight, bias, *trained)))) not in self._affines:
            like = self.moments.mean
            scale, shift = (
                (like.new_full(like.shape, default) if p is None else p.detach().to(like.dtype))
                for p, default in ((weight, 1), (bias, 0))
            )
            leaves = scale.requires_grad_(), shift.requires_grad_()
            self._affines[key] = _Affine(trained[0], trained[1], *leaves)
        return self._affines[key]

    def _transform(self, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        assert self.moments is not None
        _, mean, variance = self.moments
        if x.numel() == 0:
            return x.clone()
        # torch's backward misreads one row of channels-last data on a CPU, and any on MPS.
        is_one_row = x.shape[0] == 1
        if x.is_mps or (is_one_row and x.stride(0) < x.numel()):
            x = x.contiguous()
        cudnn = x.is_cuda and torch.backends.cudnn.enabled
        result = torch.batch_norm(x, scale, shift, mean, variance, False, 0.0, self._eps, cudnn)
        if is_one_row and x.dim() > 3 and result.requires_grad:
            result.register_hook(_with_readable_strides)
        return result

    def update_running_statistics(self, call: Call) -> None:
        assert self.moments is not None
        size, mean, variance = self.moments
        if self.is_constant:  # The whole batch would have one copy of this input, not many.
            size = self.size_of_one
        unbiased = variance * (size / max(size - 1, 1))
        for running, value in ((call.running_mean, mean), (call.running_var, unbiased)):
            if running is not None and size:
                running.data.copy_(running.data.to(value.dtype).lerp(value, call.momentum))

    def start_sums(self) -> None:
        """Until `finish_sums`, `normalize` puts `leaves` in place of the layer's parameters."""
        self._affines = {}

    @property
    def leaves(self) -> list[Tensor]:
        return [leaf for affine in (self._affines or {}).values() for leaf in affine[2:]]

    def finish_sums(self) -> tuple[list[Tensor], list[Tensor]]:
        """Work out the correction. Returns the layer's parameters and the gradients due to them."""
        assert self.moments is not None and self._affines is not None
        affines, self._affines = self._affines.values(), None
        sums = self.moments.mean.new_zeros((2, len(self.moments.mean)))
        parameters, grads, is_reached = [], [], False
        for weight, bias, scale, shift in affines:
            if scale.grad is not None and shift.grad is not None:
                is_reached = True
                sums.addcmul_(scale.detach(), torch.stack([scale.grad, shift.grad]))
                for parameter, grad in ((weight, scale.grad), (bias, shift.grad)):
                    if parameter is not None and parameter.requires_grad:
                        parameters.append(parameter)
                        grads.append(grad.to(parameter.dtype))
        if self._group is not None:
            is_reached = any(
                row[0] for row in self._group.gather_status(f"the sums of {self.name}", is_reached)
            )
            self._group.sum_(sums)
        if is_reached:
            sums *= -(self.moments.variance + self._eps).rsqrt() / self.moments.size
            self._correction = sums[0], sums[1]
        return parameters, grads

    @property
    def has_correction(self) -> bool:
        return self._correction is not None

    def correction(self, x: Tensor) -> Tensor:
        """What the gradient of `x` gains through the statistics: an affine function of x^."""
        assert self._correction is not None
        return self._transform(x.detach(), *self._correction)


class _Corrected(torch.autograd.Function):
    """The identity, with the gradient that flows through the statistics added."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stats: Statistics) -> Tensor:
        ctx.stats = stats
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.stats.correction(*ctx.saved_tensors).add_(grads[0]), None
