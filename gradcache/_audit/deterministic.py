"""Holds still what may rightly differ between a batch and its pieces, during an audit's call.

That is random draws, BatchNorm's statistics and rounding. Weights of zero are the opposite case:
they hide differences, so they get other values.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.overrides import TorchFunctionMode

from gradcache._audit.draws import FixedDraws
from gradcache._audit.messages import CannotAudit
from gradcache._batchnorm.statistics import Call
from gradcache._batchnorm.trace import substitute, tensors_in
from gradcache._compat import as_plain_tensors, base, kernels_without_autocast, storage_key, version
from gradcache._tensors import is_dense, is_freed

_CHOICES = {"argmax", "argmin", "topk", "sort", "argsort", "max", "min", "bucketize", "round"}
_WRITES = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Statistics(NamedTuple):
    """What one BatchNorm call was given."""

    size: int  # Values for each channel.
    moments: Tensor  # Each channel's mean, and last the mean square of all channels.


@dataclass
class Observations:
    """What one call has done."""

    statistics: dict[tuple[int | None, int, int], Statistics] = field(default_factory=dict)
    running: set[int] = field(default_factory=set)  # The storages of running statistics.
    dtypes: set[torch.dtype] = field(default_factory=set)
    shapes: list[torch.Size] = field(default_factory=list)  # Of every result.
    sizes: list[int] = field(default_factory=list)  # Of those that are not views.
    has_choices: bool = False  # Whether it made a choice that rounding could flip.


class DeterministicMode(TorchFunctionMode):
    """Surrounds one call and its backward pass, and notes what the call does.

    Args:
        draws: Gives the constants for random draws. With None, draws are left alone.
        dtype: Every operation computes in at least this precision. With None, it runs as it is.
        scales: For each BatchNorm layer, the constant that stands in for its variance. A missing
            one is taken from this call, so that activations keep their usual size.
        owned: A number for each weight and buffer by its id, by which a layer is known.
        before_write: Is shown each tensor that is about to be written to.
        replace: May give an operation another tensor in place of one that it reads.
        may_communicate: Whether the other ranks are sure to make a matching call.
    """

    def __init__(
        self,
        draws: FixedDraws | None,
        dtype: torch.dtype | None,
        scales: dict[Hashable, Tensor],
        owned: Mapping[int, int],
        before_write: Callable[[Tensor], None],
        replace: Callable[[Any], Any] | None,
        may_communicate: bool,
    ) -> None:
        super().__init__()
        self.seen = Observations()
        self._draws, self._dtype, self._scales, self._owned = draws, dtype, scales, owned
        self._before_write, self._replace = before_write, replace
        self._may_communicate = may_communicate
        self._calls: Counter[Hashable] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and self._replace is None:
            return func(*args)
        is_collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
        if is_collective and not self._may_communicate and dist.get_world_size() > 1:
            raise CannotAudit(f"its forward communicates with other ranks ({name})")
        if self._replace is not None:
            args = substitute(args, self._replace)
        if (name[-1:] == "_" and name[-2:] != "__") or name in _WRITES or "out" in kwargs:
            for target in tensors_in((kwargs["out"] if "out" in kwargs else args[:1],)):
                self._before_write(target)
        elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
            self._before_write(args[1])
        result = (self._widened if self._dtype else self._run)(func, args, kwargs)
        with as_plain_tensors():
            for tensor in filter(is_dense, tensors_in(result)):
                self.seen.dtypes.add(tensor.dtype)
                self.seen.shapes.append(tensor.shape)
                self.seen.sizes += [tensor.numel()] * (base(tensor) is tensor)
                if name in _CHOICES and (name == "round" or not tensor.is_floating_point()):
                    self.seen.has_choices |= any(x.is_floating_point() for x in tensors_in(args))
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call.parse(func, args, kwargs)
        if call is not None and not self._standardizes_a_weight(call):
            return self._normalize(call)
        return self._draws.call(func, args, kwargs) if self._draws else func(*args, **kwargs)

    def _widened(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Weights are converted for one operation at a time, so this needs no copy of the model."""
        name, given = getattr(func, "__name__", ""), list(tensors_in((args, [*kwargs.values()])))
        floats = [tensor for tensor in given if tensor.is_floating_point()]
        if name in ("half", "bfloat16", "float") and floats:
            return self.widen(args[0])
        if name == "__set__" or Call.parse(
            func, args, kwargs
        ):  # These need the tensors themselves.
            is_data = name == "__set__" and len(floats) == 2
            return self._run(func, (args[0], args[1].to(args[0])) if is_data else args, kwargs)
        # A single tensor may be a weight of which the operation takes a view.
        copies = {id(x): (x, self.widen(x)) for x in floats} if len(floats) > 1 else {}

        def convert(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point and name != "view":
                return max(value, self._dtype or value, key=lambda dtype: dtype.itemsize)
            return copies[id(value)][1] if id(value) in copies else value

        with kernels_without_autocast():
            named = {key: substitute(value, convert) for key, value in kwargs.items()}
            result = self._run(func, substitute(args, convert), named)
        for tensor, copy in copies.values():
            if copy is not tensor and version(copy):  # The operation has written to it.
                tensor.data.copy_(copy)
                result = tensor if result is copy else result
        is_new = is_dense(result) and storage_key(result) not in map(storage_key, given)
        return self.widen(result) if is_new else result

    def widen(self, tensor: Tensor) -> Tensor:
        dtype = self._dtype or tensor.dtype
        is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize < dtype.itemsize
        return tensor.to(dtype) if is_narrow else tensor

    def _standardizes_a_weight(self, call: Call) -> bool:
        """Such a call sees no sample. With a fixed variance, the activations would fade away."""
        return not call.running and len(call.input) == 1 and id(base(call.input)) in self._owned

    def _normalize(self, call: Call) -> Tensor:
        """With a mean of zero and one fixed variance, so that no sample affects another."""
        x = call.input
        self.seen.running.update(map(storage_key, call.running))
        for running in call.running:  # They move, so that state which follows them is seen to.
            running.data.add_(0.25)
        owners = (id(base(t)) for t in (call.running_mean, call.weight) if t is not None)
        layer = next((self._owned[owner] for owner in owners if owner in self._owned), None)
        if x.numel() == 0:
            return x.clone()
        dtype = torch.promote_types(x.dtype, torch.float32)
        with as_plain_tensors():
            mean = x.detach().mean([0, *range(2, x.dim())], dtype=dtype)
            square = torch.linalg.vector_norm(x.detach(), dtype=dtype).square() / x.numel()
        # A call without a layer may fold the rows into its channels, so their number is no key.
        key = -x.dim() if layer is None else layer
        scale = self._scales.setdefault(key, square + (square == 0))
        moments = torch.cat([mean * (scale * len(mean)).rsqrt(), (square / scale)[None]])
        self._calls[layer, len(mean)] += 1
        place = layer, len(mean), self._calls[layer, len(mean)]
        self.seen.statistics[place] = Statistics(x.numel() // len(mean), moments)
        return _scaled(call, (scale.to(mean) + call.eps).rsqrt())


def _scaled(call: Call, factor: Tensor) -> Tensor:
    """Plain arithmetic, because torch's kernels misread some strides of a single row."""
    x, shape = call.input, (-1, *[1] * (call.input.dim() - 2))
    if not (x.dim() > 3 and x.movedim(1, -1).is_contiguous()):
        x = x.contiguous()  # As BatchNorm's result would be, since the model may take a view of it.
    gain = factor if call.weight is None else factor * call.weight.view(shape)
    result = x * gain.to(x.dtype)
    return result if call.bias is None else result.add_(call.bias.view(shape))


@contextmanager
def without_zero_weights(model: nn.Module, with_biases: bool) -> Iterator[None]:
    """In here, weights that start from zero have other values.

    A layer of zeros makes all samples look alike, which hides stacked views, means and mixing. A
    bias of zero hides nothing but padding. This writes through `.data`, so graphs stay valid.
    """
    zeros = [
        weight.data
        for name, weight in model.named_parameters()
        if with_biases or "bias" not in name.rpartition(".")[2]
        if type(weight) is nn.Parameter and weight.requires_grad and is_dense(weight)
        if weight.numel() and not (weight.is_meta or is_freed(weight) or weight.any())
    ]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in map(torch.atleast_1d, zeros):
            # The sine of an outer product has full rank, and takes no memory of the weight's size.
            left, right = (
                2 + torch.rand(shape, generator=generator, device="cpu").to(weight) * 4
                for shape in ((len(weight), *[1] * (weight.dim() - 1)), weight.shape[1:])
            )
            weight.copy_(left).mul_(right).sin_().mul_(0.3 / math.sqrt(right.numel()))
        yield
    finally:
        for weight in zeros:
            weight.zero_()
