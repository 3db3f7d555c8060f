"""One call of a BatchNorm layer, across all micro-batches.

With x^ = (x - mean) / sigma over M values for each channel, the input's gradient is

    gamma * dy / sigma  -  (sum(gamma * dy) + x^ * sum(gamma * dy * x^)) / (sigma * M).

Autograd gives the first term when the statistics are held constant. The second is `correction`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache._ranks.communicator import Communicator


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

    def provisional(self) -> Tensor:
        """A stand-in for when the batch's statistics are not known yet. It changes no buffer."""
        site = Site()
        site.add(self.input)
        site.pool(allow_single=True)
        return site.normalize(self.input, self.weight, self.bias, self.eps)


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
        # Statistics of a subclass would pass its type on to the probes, which must stay leaves.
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


class Site:
    """Pools one call's statistics in the forward pass, and its two sums in the backward pass."""

    def __init__(self, name: str = "", group: Communicator | None = None) -> None:
        self.name = name  # The same on every rank.
        self._group = group
        self.moments: Moments | None = None  # The batch's, once pooled.
        self.own: Moments | None = None  # This process's share of them.
        self.needs_gradient = False  # Whether its input has needed one in any micro-batch.
        self._parts: list[Moments] = []
        self._eps = 0.0
        self._probes: tuple[Tensor, Tensor] | None = None
        self._correction: tuple[Tensor, Tensor] | None = None

    def note_input(self, x: Tensor) -> None:
        self.needs_gradient |= x.requires_grad

    def add(self, x: Tensor) -> None:
        self._parts.append(Moments.of(x))
        if len(self._parts) == 8:  # So that memory does not grow with the batch.
            self._parts = [Moments.merge(self._parts)]

    def reset(self) -> None:
        self.moments, self._parts = None, []

    def take(self) -> Moments:
        parts, self._parts = self._parts, []
        return Moments.merge(parts)

    def pool(self, allow_single: bool = False) -> None:
        self.moments = self.own = self.take()
        if self._group is not None:
            sizes = self._group.meet(f"the statistics of {self.name}", self.own.size)
            parts = self._group.all_gather(torch.stack(self.own[1:]))
            self.moments = Moments.merge(
                [Moments(n, *part) for (n,), part in zip(sizes, parts, strict=True)]
            )
        if self.moments.size == 1 and not allow_single:
            raise ValueError("Expected more than 1 value per channel when training, got 1.")

    def normalize(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        """BatchNorm with the pooled statistics as constants."""
        assert self.moments is not None
        _, mean, variance = self.moments
        self._eps = eps
        weight, bias = (None if p is None else p.to(mean.dtype) for p in (weight, bias))
        if self._probes is not None:
            # The probes are zero. Their gradients add up to the two sums of the formula.
            gamma = torch.ones_like(mean) if weight is None else weight.detach()
            weight = torch.addcmul(gamma if weight is None else weight, gamma, self._probes[0])
            shift = gamma * self._probes[1]
            bias = shift if bias is None else bias + shift
        if x.numel() == 0:
            return x.clone()
        # torch's backward misreads one row of channels-last data on a CPU, and any on MPS.
        if x.is_mps or (len(x) == 1 and x.stride(0) < x.numel()):
            x = x.contiguous()
        result = torch.batch_norm(
            x, weight, bias, mean, variance, False, 0.0, eps, torch.backends.cudnn.enabled
        )
        if len(x) == 1 and x.dim() > 3 and result.requires_grad:
            result.register_hook(_with_readable_strides)
        return result

    def update_running_statistics(self, call: Call) -> None:
        assert self.moments is not None
        size, mean, variance = self.moments
        unbiased = variance * (size / max(size - 1, 1))
        for running, value in ((call.running_mean, mean), (call.running_var, unbiased)):
            if running is not None and size:
                running.data.copy_(running.data.to(value.dtype).lerp(value, call.momentum))

    def start_sums(self) -> tuple[Tensor, Tensor]:
        """Until `finish_sums`, backward passes through `normalize` add to these two leaves."""
        assert self.moments is not None
        zeros = torch.zeros_like(self.moments.mean)
        self._probes = zeros.clone().requires_grad_(), zeros.requires_grad_()
        return self._probes

    def finish_sums(self) -> None:
        assert self.moments is not None and self._probes is not None
        probes, self._probes = self._probes, None
        sums = torch.stack(
            [probe.detach() if probe.grad is None else probe.grad for probe in probes]
        )
        is_reached = probes[0].grad is not None
        if self._group is not None:
            is_reached = any(
                row[0] for row in self._group.meet(f"the sums of {self.name}", is_reached)
            )
            self._group.sum_(sums)
        if is_reached:
            sums *= -(self.moments.variance + self._eps).rsqrt() / self.moments.size
            self._correction = sums[0], sums[1]

    @property
    def has_correction(self) -> bool:
        return self._correction is not None

    def correction(self, x: Tensor) -> Tensor:
        """What the gradient of `x` gains through the statistics: an affine function of x^."""
        assert self.moments is not None and self._correction is not None
        _, mean, variance = self.moments
        cudnn = torch.backends.cudnn.enabled
        return torch.batch_norm(
            x.detach(), *self._correction, mean, variance, False, 0.0, self._eps, cudnn
        )
