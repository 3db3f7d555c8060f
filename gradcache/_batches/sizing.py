"""`split(batch, "auto")`: find the largest micro-batch that fits, and shrink it if it stops."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._arguments import check_tower, for_each
from gradcache._batches import per_sample
from gradcache._batches.splitting import AutoSplit, split
from gradcache._device.budget import free_bytes
from gradcache._errors import OutOfMemoryError
from gradcache._options import Models, Options
from gradcache._parallel import Ranks
from gradcache._process_group import Group
from gradcache._run import Run
from gradcache._state.autocast import autocast_dtype
from gradcache._tower import resolve_device

TakeStep = Callable[[Run], Tensor]


@dataclass
class _Fit:
    elements: int  # Of the largest input known to fit, which carries over to other sample sizes.
    is_limit: bool  # Whether a larger one is known not to.


# For each model and few settings, so that it is bounded and goes when the model does.
_fits: WeakKeyDictionary[nn.Module, dict[Any, _Fit]] = WeakKeyDictionary()


def _has_auto(model: Models, batches: Any) -> bool:
    if isinstance(model, (tuple, list)) and isinstance(batches, (tuple, list)):
        return any(isinstance(stream, AutoSplit) for stream in batches)
    return isinstance(batches, AutoSplit)


def run_sized(
    take_step: TakeStep, model: Any, batches: Any, loss_fn: Callable[..., Tensor], options: Options
) -> Tensor:
    """`take_step` on these arguments, as often as it takes to find sizes that fit."""
    if not _has_auto(model, batches):
        return take_step(Run(model, batches, loss_fn, options))
    ranks = Ranks(model, options.forward, loss_fn, options.batch_norm == "exact")
    with ranks.together():  # For errors in the search. An attempt's reach all ranks by themselves.
        return _retry(take_step, model, batches, loss_fn, options, ranks)


def _retry(
    take_step: TakeStep,
    model: Any,
    batches: Any,
    loss_fn: Callable[..., Tensor],
    options: Options,
    ranks: Ranks,
) -> Tensor:
    has_towers = isinstance(model, (tuple, list))
    models, streams = (model, batches) if has_towers else ([model], [batches])
    forwards = for_each(options.forward, "forward", len(models))
    devices = for_each(options.device, "device", len(models))
    with Group.alone():  # Each rank finds its own size.
        sizers = {
            index: _Sizer(
                take_step,
                tower,
                stream.batch,
                replace(options, forward=forward, device=device),
                index,
            )
            for index, (tower, stream, forward, device) in enumerate(
                zip(models, streams, forwards, devices, strict=False)
            )
            if isinstance(stream, AutoSplit)
        }
    # A retry reads the other streams again.
    streams = [list(s) if hasattr(s, "__next__") else s for s in streams]
    while True:
        for index, sizer in sizers.items():
            streams[index] = split(sizer.batch, sizer.size)
        loss, failure = _attempt(
            take_step, Run, model, streams if has_towers else streams[0], loss_fn, options
        )
        if loss is not None:
            for sizer in sizers.values():
                sizer.remember()
            return loss
        shrunk = sum(sizer.shrink() for sizer in sizers.values())
        if not any(row[0] for row in ranks.meet("a retry", shrunk)):
            raise OutOfMemoryError(
                "Out of memory even with one sample at a time, so the loss or the cached latents "
                "do not fit. Use a smaller batch, a loss from gradcache.losses, or less `memory`. "
                f"The device said: {failure}"
            )


class _Sizer:
    def __init__(
        self, take_step: TakeStep, model: nn.Module, batch: Any, options: Options, index: int
    ) -> None:
        self.batch = batch
        self._take_step, self._model, self._options = take_step, model, options
        self._rows = per_sample.count(batch)
        tensors = (leaf for leaf in _tree.flatten(batch)[0] if isinstance(leaf, Tensor))
        self._elements = max(1, sum(tensor.numel() for tensor in tensors) // self._rows)
        check_tower(model, [batch], options.forward, "`batches`")
        self._device = resolve_device(model, options.device) or torch.device("cpu")
        self._key = index, torch.is_grad_enabled(), self._device, autocast_dtype(self._device.type)
        fit = _fits.get(model, {}).get(self._key)
        if fit is not None and (fit.is_limit or fit.elements >= self._rows * self._elements):
            self.size = max(1, min(self._rows, fit.elements // self._elements))
            self._fit = fit
        else:
            self.size = self._search()
            self._fit = _Fit(self.size * self._elements, self.size < self._rows)

    def shrink(self) -> bool:
        if self.size == 1:
            return False
        self.size = self.size * 7 // 8
        self._fit = _Fit(self.size * self._elements, True)
        return True

    def remember(self) -> None:
        _fits.setdefault(self._model, {})[self._key] = self._fit

    def _search(self) -> int:
        """Bisect, with rehearsals on two micro-batches."""
        fits, fails, failure = 0, self._ceiling() + 1, ""
        size = fails - 1
        while fails - fits > 1 + fits // 32:
            loss, failure = _attempt(self._take_step, self._run, size, None)
            fits, fails = (fits, size) if loss is None else (size, fails)
            size = (fits + fails) // 2
        if fits == 0:
            raise OutOfMemoryError(
                "Not even one sample fits on the device. Use activation checkpointing, mixed "
                f"precision, smaller samples or a smaller model. The device said: {failure}"
            )
        return fits

    def _ceiling(self) -> int:
        """A host that runs out kills the process rather than raising, so there measure first."""
        if self._device.type != "cpu":
            return self._rows
        run = self._run(2, memory=0)
        _attempt(self._take_step, lambda: run)
        sample = max(1, run.budget.largest // min(2, self._rows))
        return max(1, min(self._rows, free_bytes(self._device) // (2 * sample)))

    def _run(self, size: int, memory: int | None) -> Run:
        options = replace(self._options, memory=memory, scaler=None, progress=False, check=False)
        run = Run(self._model, split(self.batch, size)[:2], _any_loss, options)
        run.is_rehearsal = True
        return run


def _attempt(
    take_step: TakeStep, make_run: Callable[..., Run], *arguments: Any
) -> tuple[Tensor | None, str]:
    """The loss; or None and the message, once everything that the attempt held is free."""
    try:
        return take_step(make_run(*arguments)), ""
    except RuntimeError as error:
        message = str(error)
        if not (
            isinstance(error, torch.OutOfMemoryError) or any(sign in message for sign in _SIGNS)
        ):
            raise
    gc.collect()  # A traceback's frames hold activations, and may be part of a cycle.
    return None, message


_SIGNS = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")


def _any_loss(*outputs: Any, **named: Any) -> Tensor:
    leaves: Sequence[Any] = _tree.flatten((outputs, named))[0]
    trainable = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad)
    return sum(
        (leaf.abs().mean().float().cpu() for leaf in trainable), torch.zeros((), requires_grad=True)
    )
