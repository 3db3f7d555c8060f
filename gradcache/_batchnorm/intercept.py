"""Catches a model's BatchNorm calls, and finds the same call in every micro-batch."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradcache._batchnorm.statistics import Call, Statistics
from gradcache._compat import BatchNorm, base, buffers_of, in_forward_mode, in_functional_transform
from gradcache._distributed.collectives import Communicator
from gradcache._encoder import Encoder
from gradcache._errors import InexactError, callers_line
from gradcache._inputs.reader import MicroBatch
from gradcache._reachable import Reachable, may_use_batch_statistics, uses_batch_statistics

MICRO = 'Or accept the statistics of each micro-batch with batch_norm="micro".'
_KERNELS = re.compile("_?(native|cudnn|miopen)_batch_norm")

Handler = Callable[[Statistics, Call], Tensor]
Layer = tuple[int | None, int]  # Which buffer or weight it uses, if any, and its channels.


class OneRowError(InexactError):
    """A call on a micro-batch of one row does not show what it takes its statistics over."""


class CallTable(dict[tuple[Layer, int], Statistics]):
    """A tower's calls, by layer and by how often that layer was called before."""

    def __init__(
        self,
        encoder: Encoder,
        group: Communicator | None,
        is_local: dict[int, bool],
        constant: Container[tuple[int | None, int, int]],
    ) -> None:
        super().__init__()
        self.group, self._model, reachable = group, encoder.model, encoder.reachable
        self._largest: tuple[int, Tensor | None, str] = -1, None, ""  # Size, layer and line.
        tensors = *buffers_of(reachable.modules), *reachable.weights
        self._owned = {id(tensor): number for number, tensor in enumerate(tensors)}
        norms = [module for module in reachable.modules if isinstance(module, BatchNorm)]
        # The widths of the layers that have no tensor to know them by, and of foreign subclasses.
        self._bare_widths = {m.num_features for m in norms if m.weight is m.running_mean is None}
        self._subclass_widths = {
            m.num_features for m in norms if not type(m).forward.__module__.startswith("torch.")
        }
        self._constant = constant  # The calls that the audit has found to see no sample.
        self._is_local = is_local  # The answers of `is_local` so far, which outlive a new start.

    def __missing__(self, key: tuple[Layer, int]) -> Statistics:
        (number, channels), call = key
        self[key] = Statistics(f"BatchNorm {number} ({channels} channels), call {call}", self.group)
        self[key].is_constant = (number, channels, call) in self._constant
        return self[key]

    def note_size(self, call: Call) -> None:
        if (size := call.input.numel()) > self._largest[0]:
            self._largest = size, next(iter((*call.running, call.weight))), callers_line()

    def describe_largest(self) -> str:
        """The layer with the largest input, and the line that calls it."""
        _, tensor, line = self._largest
        tensors = (*self._model.named_buffers(), *self._model.named_parameters())
        names = (name for name, x in tensors if tensor is not None and x is base(tensor))
        layer = next(names, "").rpartition(".")[0]
        return (f"the layer `{layer}`" if layer else "a call of batch_norm") + line

    def repeats(self, layer: Layer) -> bool:
        """Whether a call of this layer may be any of several."""
        return layer[0] is None or (layer, 2) in self

    def layer(self, call: Call) -> Layer:
        tensors = (t for t in (call.running_mean, call.weight) if t is not None)
        bases = (id(base(tensor)) for tensor in tensors)
        number = next((self._owned[key] for key in bases if key in self._owned), None)
        return number, call.input.shape[1]

    def refuse_splitting(self, call: Call) -> None:
        """For a call that belongs to no layer: ghost batch norm folds rows into the channels."""
        width = call.input.shape[1]
        if call.running and any(width > own and width % own == 0 for own in self._subclass_widths):
            raise InexactError(
                "A BatchNorm subclass splits its batch into groups with statistics of their own. "
                'Use plain BatchNorm: with batch_norm="micro", each micro-batch is such a group.'
            )

    def is_local(self, x: Tensor, ordinal: int, rows: int | None) -> bool:
        """Whether a call that belongs to no layer takes its statistics within samples or weights.

        Instance norm, AdaIN and weight standardisation are often written as BatchNorm of one row.
        """
        if ordinal not in self._is_local:
            if len(x) != 1 or (base(x) is not x and isinstance(base(x), nn.Parameter)):
                self._is_local[ordinal] = len(x) == 1
            elif x.shape[1] in self._bare_widths:
                self._is_local[ordinal] = False
            elif rows is not None and rows > 1:
                self._is_local[ordinal] = x.shape[1] % rows == 0
            elif base(x).shape == x.shape:
                self._is_local[ordinal] = False
            else:
                raise OneRowError(
                    f"A batch_norm call without weights or running statistics has an input of "
                    f"shape {tuple(x.shape)}, which could be one sample or a reshaped instance "
                    f"norm. Start with a micro-batch of two or more rows. {MICRO}"
                )
        return self._is_local[ordinal]


class Intercept(TorchFunctionMode):
    """For one call of the model: its BatchNorm calls go to `handler`."""

    def __init__(self, calls: CallTable, batch: MicroBatch, handler: Handler) -> None:
        super().__init__()
        self._calls, self._rows, self._handler = calls, batch.rows, handler
        self._counts: Counter[Layer] = Counter()
        self._anonymous = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = Call.parse(func, args, kwargs)
        if (
            call is None
            and _KERNELS.match(getattr(func, "__name__", ""))
            and any(a is True for a in args)
        ):
            raise InexactError(f"{func.__name__} cannot be made exact. Call F.batch_norm. {MICRO}")
        stats = None if call is None else self.find(call)
        if call is None or stats is None:
            return self.other(func, args, kwargs)
        stats.needs_gradient |= call.input.requires_grad
        stats.size_of_one = call.input.numel() // max(call.input.shape[1], 1)
        self._calls.note_size(call)
        return self.batch_norm(stats, call)

    def batch_norm(self, stats: Statistics, call: Call) -> Tensor:
        return self._handler(stats, call)

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def find(self, call: Call) -> Statistics | None:
        layer = self._calls.layer(call)
        if layer[0] is None:
            self._calls.refuse_splitting(call)
            self._anonymous += 1
            if self._calls.is_local(call.input, self._anonymous, self._rows):
                return None
        self._counts[layer] += 1
        return self._calls[layer, self._counts[layer]]


class InterceptRecomputation(Intercept):
    """Also serves a backward pass, in which activation checkpointing repeats calls in any order."""

    def __init__(self, calls: CallTable, batch: MicroBatch, handler: Handler) -> None:
        super().__init__(calls, batch, handler)
        self._in_backward = False
        self._made: dict[Layer, list[tuple[Tensor, Statistics | None]]] = defaultdict(list)

    def for_backward(self) -> "InterceptRecomputation":
        self._in_backward = True
        return self

    def find(self, call: Call) -> Statistics | None:
        if not self._calls.repeats(layer := self._calls.layer(call)):
            return self._calls[layer, 1] if self._in_backward else super().find(call)
        made = self._made[layer]
        values = call.input.detach().flatten().float()
        fingerprint = (values * torch.arange(len(values), device=values.device).float().cos()).sum()
        if not self._in_backward:
            made.append((fingerprint, super().find(call)))
            return made[-1][1]
        distances = [float((other - fingerprint).abs()) for other, _ in made]
        nearest = {
            stats for (_, stats), d in zip(made, distances, strict=True) if not d > min(distances)
        }
        if len(nearest) != 1 and fingerprint.isfinite():
            raise InexactError(
                "Activation checkpointing repeats a BatchNorm call that cannot be told from "
                f"another on the same input. Do not checkpoint that layer. {MICRO}"
            )
        return nearest.pop()


def callers() -> Iterator[FrameType]:
    """The frames of the forward that led to this call, the innermost first. They are only read."""
    frame, has_left_us = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        is_ours = frame.f_globals.get("__package__") == __package__
        if is_ours and has_left_us:  # This frame has called the model.
            return
        if not is_ours:
            has_left_us = True
            yield frame


def checkpoint_node(frame: FrameType) -> Any:
    """The node of the reentrant checkpoint that runs in this frame, if one does."""
    return frame.f_locals["ctx"] if frame.f_code is CheckpointFunction.forward.__code__ else None


def refusing_derivatives(normalize: Callable[[], Tensor]) -> Tensor:
    """For a forward that gets no backward pass from us, so that any other is the model's own."""

    def refuse(*_: Any) -> None:
        raise InexactError(
            "The forward differentiates through BatchNorm or calls it under torch.func, or the "
            "loss backpropagates through a tensor that a hook has collected. That derivative "
            "depends on the whole batch. Return such a tensor from `forward=`, put BatchNorm in "
            f"eval mode for that call, or take the derivative before the step. {MICRO}"
        )

    if in_functional_transform() or in_forward_mode():
        refuse()
    result = normalize()
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(refuse)
    for node in filter(None, map(checkpoint_node, callers())):  # It stands for all of its calls.
        node.register_prehook(refuse)
    return result


def refuse_out_of_reach(modules: list[nn.Module]) -> None:
    """Calls that do not pass through Python on this thread cannot be intercepted."""
    for module in modules:
        if isinstance(module, ScriptModule) and uses_batch_statistics(module):
            raise InexactError(
                f"BatchNorm inside TorchScript cannot be made exact. Pass the eager model. {MICRO}"
            )
        is_spread = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        if is_spread and may_use_batch_statistics(Reachable(module)):
            raise InexactError(
                "BatchNorm inside nn.DataParallel on several GPUs cannot be made exact. Pass "
                f"`model.module`, or use DistributedDataParallel. {MICRO}"
            )
