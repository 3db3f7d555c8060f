"""Holds still what may rightly differ between a batch and its pieces, during an audit's call.

That is random draws, BatchNorm's statistics, and buffers that a forward both writes and reads.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradcache._audit.draws import FixedDraws
from gradcache._batchnorm.statistics import Call
from gradcache._batchnorm.trace import substitute, tensors_in
from gradcache._state.buffers import Slot, TensorCopies
from gradcache._torch.modes import FunctionMode
from gradcache._torch.modules import buffer_table
from gradcache._torch.tensors import as_plain_tensors, base, is_dense, storage_key

_CHOICES = {"argmax", "argmin", "topk", "sort", "argsort", "max", "min", "bucketize"}
_WRITES = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class CannotAudit(Exception):
    """The reason completes "The model could not be audited, because ..."."""


class Statistics(NamedTuple):
    """What one BatchNorm call was given."""

    size: int  # Values for each channel.
    mean: Tensor
    scale: Tensor  # The layer's mean square, over all channels.


class Stillness(FunctionMode):
    """Surrounds one call and its backward pass, and notes what the call does.

    Args:
        scales: For each BatchNorm layer, the constant that stands in for its variance. A missing
            one is taken from this call, so that activations keep their usual size.
        weights: A write to one of these is undone by `undo_writes`.
        owned: The ids of the model's weights and buffers, by which a layer is known. The id of any
            other tensor changes from call to call.
        held: Buffers that every operation finds as they are now.
        draws: Gives the stand-ins for random draws. With None, draws are left alone.
        may_communicate: Whether the other ranks are sure to make a matching call.
    """

    def __init__(
        self,
        scales: dict[Hashable, Tensor],
        weights: Iterable[Tensor],
        owned: Container[int],
        held: list[Slot],
        draws: FixedDraws | None,
        may_communicate: bool,
    ) -> None:
        super().__init__()
        # By layer, width and call.
        self.statistics: dict[tuple[int | None, int, int], Statistics] = {}
        self.dtypes: set[torch.dtype] = set()
        self.shapes: list[torch.Size] = []  # Of every result.
        self.choices: dict[int, StorageWeakRef] = {}  # Indices that rounding could flip.
        self._scales, self._draws, self._may_communicate = scales, draws, may_communicate
        self._weights = {storage_key(weight): weight for weight in weights if is_dense(weight)}
        self._owned = owned
        self._written: list[TensorCopies] = []
        if any(isinstance(slot.module, torch.jit.ScriptModule) for slot in held):
            raise CannotAudit("its scripted code writes to buffers")
        self._held = [
            (slot, slot.get(), TensorCopies([slot.get()]))
            for slot in held
            if is_dense(buffer_table(slot.module).get(slot.name))
        ]
        self._calls: Counter[Hashable] = Counter()

    def undo_writes(self) -> None:
        while self._written:
            self._written[-1].restore()
            self._written.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
        if is_collective and not self._may_communicate:
            raise CannotAudit(f"its forward communicates with other ranks ({name})")
        if self._held:
            args = substitute(args, self._as_it_was)
        if (name[-1:] == "_" and name[-2:] != "__") or name in _WRITES or "out" in kwargs:
            self._copy_weights(tensors_in((args[:1], kwargs.get("out"))))
        call = Call.parse(func, args, kwargs)
        if call is not None and not self._standardizes_a_weight(call):
            result = self._normalize(call)
        elif self._draws is not None:
            result = self._draws.call(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        with as_plain_tensors():
            for tensor in filter(is_dense, tensors_in(result)):
                self.dtypes.add(tensor.dtype)
                self.shapes.append(tensor.shape)
                if name in _CHOICES and tensor.dim() and tensor.dtype == torch.long:
                    self.choices[storage_key(tensor)] = StorageWeakRef(tensor.untyped_storage())
        return result

    def _as_it_was(self, value: Any) -> Any:
        for slot, buffer, copy in self._held if isinstance(value, Tensor) else ():
            if value is buffer or (is_dense(value) and storage_key(value) == storage_key(buffer)):
                copy.restore()
            elif value is buffer_table(slot.module).get(slot.name):  # The forward has rebound it.
                return buffer
        return value

    def _copy_weights(self, targets: Iterable[Tensor]) -> None:
        for target in filter(is_dense, targets):
            if (weight := self._weights.pop(storage_key(target), None)) is not None:
                self._written.append(TensorCopies([weight]))

    def _standardizes_a_weight(self, call: Call) -> bool:
        """Such a call sees no sample. With a fixed variance, the activations would fade away."""
        return not call.running and len(call.input) == 1 and id(base(call.input)) in self._owned

    def _normalize(self, call: Call) -> Tensor:
        """With a mean of zero and one fixed variance, so that no sample affects another."""
        x = call.input
        owners = (id(base(t)) for t in (call.running_mean, call.weight) if t is not None)
        layer = next((owner for owner in owners if owner in self._owned), None), x.shape[1]
        if x.numel() == 0:
            return x.clone()
        dtype = torch.promote_types(x.dtype, torch.float32)
        with as_plain_tensors():
            mean = x.detach().mean([0, *range(2, x.dim())], dtype=dtype)
            square = torch.linalg.vector_norm(x.detach(), dtype=dtype).square() / x.numel()
        # A call without a layer may fold the rows into its channels, so their number is no key.
        scale = self._scales.setdefault(layer[0] or x.dim(), square + (square == 0))
        self._calls[layer] += 1
        self.statistics[(*layer, self._calls[layer])] = Statistics(
            x.numel() // len(mean), mean, square
        )
        return _scaled(call, (scale.to(mean) + call.eps).rsqrt())


def _scaled(call: Call, factor: Tensor) -> Tensor:
    """Plain arithmetic, because torch's kernels misread some strides of a single row."""
    x, shape = call.input, (-1, *[1] * (call.input.dim() - 2))
    if not (x.dim() > 3 and x.movedim(1, -1).is_contiguous()):
        x = x.contiguous()  # As BatchNorm's result would be, since the model may take a view of it.
    gain = factor if call.weight is None else factor * call.weight.view(shape)
    result = x * gain.to(x.dtype)
    return result if call.bias is None else result.add_(call.bias.view(shape))
