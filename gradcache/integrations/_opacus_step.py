"""What both private steps share. docs/privacy.md has the argument.

A unit is what gets clipped: one record in `per_example_step`, and one group in `group_step`. The
code upholds three rules.

1. A unit's gradient is a function of that unit's records alone.
2. A unit that cannot be computed adds nothing, and the step is noised and counted all the same.
3. A set-up that would break the bound is refused. If it took data to show that, it stays refused.
"""

import gc
import math
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradcache._arguments import Arguments
from gradcache._compat import buffers_of
from gradcache._distributed.collectives import alone
from gradcache._encoder import Encoder
from gradcache._errors import (
    InexactError,
    NonFiniteError,
    StorageError,
    UsageError,
    is_too_large,
    warn,
)
from gradcache._options import Options
from gradcache._precision import without_autocast
from gradcache._process import shadowed
from gradcache._reachable import Reachable
from gradcache._state.buffers import Buffers
from gradcache._state.weights import WeightWatch

_TAKEN = "The step was noised and counted as usual. This message is not private."


class UnsafeError(InexactError):
    """The set-up breaks the privacy bound, so leaving out one unit is no remedy."""


@dataclass
class History:
    """Facts about the loader and the code. None of them enters a gradient."""

    holds_records: dict[str, bool] = field(default_factory=dict)  # For each list in the batch.
    parts: int | None = None  # The length of a batch that is a list.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # In the first batch.
    has_worked: bool = False  # Whether any unit has been computed.
    refusals: dict[Hashable, str] = field(default_factory=dict)  # For each set-up.


_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()  # For each optimizer.


class PrivateStep:
    """The sum of the units' clipped gradients, which Opacus's optimizer holds, and its release.

    Making one refuses what is not known to be safe. `unit` is "record" or "group".
    """

    def __init__(
        self,
        unit: str,
        model: Any,
        loss_fn: Callable[..., Tensor],
        optimizer: Any,
        options: Options,
    ) -> None:
        self.model, self.loss_fn, self.optimizer, self._unit = model, loss_fn, optimizer, unit
        self.arguments = Arguments(model, [], loss_fn, options)
        (stream,) = self.arguments.streams()
        self.reachable = Reachable(model, stream.forward, loss_fn)
        _require_known_setup(model, optimizer, self.reachable)
        self.parameters: list[Any] = optimizer.params
        self.private, self.device = set(self.parameters), self.parameters[0].device
        device = self.device if stream.device is None else stream.device
        self.encoder = Encoder(model, stream.forward, device)
        self.history = _histories.setdefault(optimizer, History())
        self._outsiders: Any = WeakIdKeyDictionary()  # Their gradients before the step.
        # What one record can bring about is held back until the step has been taken (rule 2).
        self.doubts: list[str] = []
        self._first_error: Exception | None = None
        self._computed = self._non_finite = self._errors = 0

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuse whatever would keep data without noise (rule 3), and leave no raw gradient."""
        reachable, refusals = self.reachable, self.history.refusals
        setup = self._unit, _fingerprint(reachable)
        if setup in refusals:  # Or the batches on which a test happens to pass would get in.
            raise UnsafeError(
                f"{refusals[setup]} An earlier batch showed this, so the same model, forward and "
                "loss stay refused until make_private is called again."
            )
        buffers, weights = Buffers(reachable.modules), WeightWatch(reachable.weights)
        weights.watch_values(reachable.weights)
        self._clear()
        try:
            with alone():
                yield
            if self._outsiders:
                gc.collect()
            for leaf in self._outsiders:
                raise unnoised(leaf)
            if changed := weights.changed_values():
                raise UnsafeError(
                    f"The model or the loss wrote to a weight of shape {tuple(changed[0].shape)}, "
                    "which may now record the data without noise. Remove that write, and load the "
                    "weights again."
                )
            if buffers.changed():
                raise UnsafeError(
                    "The model or the loss updates a buffer, such as running statistics or a "
                    "queue, which would record the data without noise. Remove or freeze that state."
                )
        except BaseException as error:
            if isinstance(error, UnsafeError):
                refusals[setup] = str(error)
            buffers.restore()
            self._clear()
            raise
        finally:
            for leaf, gradient in list(self._outsiders.items()):
                leaf.grad = gradient

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Call this before a backward pass that reaches them. Some may be outside the optimizer.

        Such a leaf is refused if it outlives the step. An input that a forward makes trainable, as
        for a gradient penalty, does not.
        """
        for leaf in leaves:
            if leaf not in self.private and leaf not in self._outsiders:
                if isinstance(leaf, nn.Parameter):
                    raise unnoised(leaf)
                self._outsiders[leaf], leaf.grad = leaf.grad, None

    @contextmanager
    def surviving_errors(self, leaves_out: bool = False) -> Iterator[None]:
        """Suppress an error that is one unit's, and not the set-up's or the machine's."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (UnsafeError, StorageError)) or is_too_large(error):
                raise
            self.forget_pass()
            if leaves_out and isinstance(error, NonFiniteError):
                self._non_finite += 1
            elif leaves_out:
                self._errors += 1
                self._first_error = self._first_error or _without_frames(error)

    def add(self, gradients: list[Tensor]) -> Tensor:
        """Add a tensor for each parameter, with a row for each unit. Returns which were finite."""
        # Opacus would take the norms in autocast's dtype, and let them exceed the bound.
        wide = [g.to(p.dtype) for g, p in zip(gradients, self.parameters, strict=True)]
        with torch.no_grad(), without_autocast(self.device.type):
            norms = [g.reshape(len(g), -1).norm(dim=1).to(self.device) for g in wide]
            is_finite = torch.stack(norms).norm(dim=0).isfinite()
            for parameter, gradient in zip(self.parameters, wide, strict=True):
                mask = ~is_finite.to(gradient.device).view(-1, *[1] * parameter.dim())
                parameter.grad_sample = gradient.masked_fill_(mask, 0)
            self.optimizer.clip_and_accumulate()
        self.forget_pass()
        self._computed += len(is_finite)
        self._non_finite += int((~is_finite).sum())
        return is_finite

    def forget_pass(self) -> None:
        """Drop the raw gradients, and what Opacus noted in a forward that got no backward."""
        for layer in self.model.modules():
            vars(layer).pop("max_batch_len", None)
            if isinstance(vars(layer).get("activations"), list):
                layer.activations = []
        for parameter in self.parameters:
            parameter.grad = parameter.grad_sample = None
            parameter._forward_counter = 0
            vars(parameter).pop("_current_grad_sample", None)

    def _clear(self) -> None:
        self.forget_pass()
        self.optimizer.zero_grad(set_to_none=True)

    def release(self, **settings: Any) -> None:
        """Add the noise, count the step and update the weights, even if the sum is of nothing."""
        for parameter in self.parameters:
            parameter.grad_sample = parameter.new_zeros(0, *parameter.shape)
        with shadowed(self.optimizer, **settings), without_autocast(self.device.type):
            self.optimizer.step()
        self._report()

    def _report(self) -> None:
        """Warn of everything, and raise an error that is likely to be the program's own."""
        self.history.has_worked |= self._computed > 0
        for doubt in dict.fromkeys(self.doubts):
            warn(f"{doubt} {_TAKEN}")
        if self._non_finite:
            warn(
                f"Left out {self._non_finite} {self._unit}(s) whose gradient is NaN or infinite. "
                f"Check the records and the weights. {_TAKEN}"
            )
        if (error := self._first_error) is not None:
            cause = f"{type(error).__name__}: {error}"
            warn(f"Left out {self._errors} {self._unit}(s) that failed, with {cause!r}. {_TAKEN}")
            if self._errors > 1 or not self.history.has_worked:
                raise error


def _without_frames(error: Exception) -> Exception:
    """They hold the unit's graph, so the traceback is kept as text."""
    error.__cause__ = RuntimeError("".join(traceback.format_exception(error)))
    error.__context__ = None
    return error.with_traceback(None)


def _fingerprint(reachable: Reachable) -> tuple[object, ...]:
    """The code, the layers and their modes. A loss that is built anew for each step keeps it."""
    return (
        frozenset(code for code in reachable.switches if not isinstance(code, bool)),
        tuple((type(module), module.training) for module in reachable.modules),
        tuple(weight.requires_grad for weight in reachable.weights),
        len(list(buffers_of(reachable.modules))),
    )


def _require_known_setup(model: Any, optimizer: Any, reachable: Reachable) -> None:
    if not torch.is_grad_enabled() or not model.training:
        raise UsageError(
            "A private step trains the model, but it is in eval mode or gradients are off. Call "
            "`model.train()`, and take the step outside `torch.no_grad()`."
        )
    if not model.batch_first:
        raise UsageError(
            "make_private was given batch_first=False, but a private step finds the records on "
            "dimension 0. Use batch_first=True, with batches and layers that have them there."
        )
    if model.grad_accumulation_allowed:
        raise UsageError(
            "The reported epsilon needs Poisson sampling, and make_private did not set that up. "
            "Leave out poisson_sampling=False. If a loader of your own takes each record "
            "independently, at the accountant's rate, call `model.forbid_grad_accumulation()`."
        )
    if optimizer._step_skip_queue or optimizer._is_last_step_skipped:
        raise UsageError(
            "The optimizer is in the middle of a logical batch, as under BatchMemoryManager or "
            "after signal_skip_step. A private step takes the whole batch and cuts it by "
            "`micro_batch`. Remove the manager, call make_private again, and use its loader."
        )
    if not optimizer.params or not set(optimizer.params) <= set(model.parameters()):
        raise UsageError(
            "The optimizer must have trainable parameters, all of them this model's. Pass the "
            "model and the optimizer from one call of make_private."
        )
    if optimizer.loss_reduction != model.loss_reduction:
        raise UsageError(
            f"The model's loss_reduction is {model.loss_reduction!r} and the optimizer's is "
            f"{optimizer.loss_reduction!r}. Pass the two from one call of make_private."
        )
    if not 0 < optimizer.max_grad_norm < math.inf:
        raise UsageError(
            f"max_grad_norm is {optimizer.max_grad_norm}, which bounds nothing. Give make_private "
            "a positive, finite number."
        )
    for parameter in optimizer.params:
        if parameter.dtype not in (torch.float32, torch.float64):
            raise UsageError(
                f"A trainable parameter is {parameter.dtype}. Opacus sums and noises gradients in "
                "the parameter's dtype, and the bound is known to survive only float32 and "
                "float64. Keep trainable parameters in float32, and use bfloat16 autocast."
            )
    private = set(optimizer.params)
    for leaf in reachable.weights:
        if leaf.requires_grad and leaf not in private:
            raise unnoised(leaf)
    if any(getattr(module, "max_norm", None) is not None for module in reachable.modules):
        raise UnsafeError(
            "An embedding with `max_norm` rescales the rows that the data names, which would "
            "record them without noise. Leave that option out."
        )


def unnoised(leaf: Tensor) -> UnsafeError:
    return UnsafeError(
        f"A trainable tensor of shape {tuple(leaf.shape)} is not in the private optimizer, so its "
        "gradient would get no noise. Freeze it (use a fixed temperature), or make it part of the "
        "model before make_private."
    )
