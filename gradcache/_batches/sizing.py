"""`split(batch, "auto")`: find the largest micro-batch that fits, and shrink it if it stops."""

import gc
import sys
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
from gradcache._device.budget import free_bytes, reports_free_bytes
from gradcache._errors import OutOfMemoryError, is_from_the_loss, is_too_large
from gradcache._options import Models, Options
from gradcache._parallel import Ranks
from gradcache._process_group import Group
from gradcache._run import Run
from gradcache._state.autocast import autocast_dtype
from gradcache._tower import resolve_device

TakeStep = Callable[[Run], Tensor]

_GROWTH = 4  # From one rehearsal to the next.
_HEADROOM = 0.85  # The share of what would fit that is used.
_SHRINKS = (7 / 8, 3 / 4, 1 / 2)  # After the first, second and later failures of one step.


@dataclass(frozen=True)
class _Failure:
    message: str
    in_loss: bool


@dataclass(frozen=True)
class _Fit:
    elements: int  # Of the largest input known to fit, which carries over to other sample sizes.
    is_limit: bool  # Whether a larger one is known not to.
    keeps_graphs: bool = True  # Whether the loss fits beside a micro-batch's graph.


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
        options = replace(options, keeps_graphs=all(s.fit.keeps_graphs for s in sizers.values()))
        outcome = _attempt(
            take_step, Run, model, streams if has_towers else streams[0], loss_fn, options
        )
        if isinstance(outcome, Tensor):
            for sizer in sizers.values():
                sizer.remember()
            return outcome
        can_retry = sum(sizer.give_way(outcome) for sizer in sizers.values())
        answers = ranks.meet("a retry", can_retry, outcome.in_loss and not can_retry)
        if any(is_hopeless for _, is_hopeless in answers):
            raise OutOfMemoryError(
                "There is no room for the loss, even with no activations held. Use a smaller "
                f"batch, or a loss from gradcache.losses. The device said: {outcome.message}"
            )
        if not any(can_retry for can_retry, _ in answers):
            raise OutOfMemoryError(
                "Out of memory even with one sample at a time, beside the cached latents. Use a "
                f"smaller batch or less `memory`. The device said: {outcome.message}"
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
        self._shrinks = 0
        fit = _fits.get(model, {}).get(self._key)
        if fit is None or not (fit.is_limit or fit.elements >= self._rows * self._elements):
            size = self._search()
            fit = _Fit(size * self._elements, is_limit=size < self._rows)
        self.fit = fit

    @property
    def size(self) -> int:
        return max(1, min(self._rows, self.fit.elements // self._elements))

    def give_way(self, failure: _Failure) -> bool:
        """Free memory for whatever ran out. Returns whether there was any to free."""
        if failure.in_loss:  # The size matters to the loss only through the graphs that are kept.
            kept, self.fit = self.fit.keeps_graphs, replace(self.fit, keeps_graphs=False)
            return kept
        if self.size == 1:
            return False
        share = _SHRINKS[min(self._shrinks, len(_SHRINKS) - 1)]
        elements = max(1, int(share * self.size)) * self._elements
        self.fit = replace(self.fit, elements=elements, is_limit=True)
        self._shrinks += 1
        return True

    def remember(self) -> None:
        _fits.setdefault(self._model, {})[self._key] = self.fit

    def _search(self) -> int:
        """Grow from two rows, by rehearsals on two micro-batches, and never far past what fits."""
        room = self._room()
        fits, fails, size = 0, None, min(2, self._rows)
        while size > fits + fits // 16 or size == self._rows > fits:
            run = self._run(size)
            outcome, graph_bytes = _attempt(self._take_step, lambda r: r, run), run.budget.largest
            del run
            if isinstance(outcome, Tensor):
                fits = size
            elif size == 1:
                raise OutOfMemoryError(
                    "Not even one sample fits on the device. Use activation checkpointing, mixed "
                    "precision, smaller samples or a smaller model. The device said: "
                    f"{outcome.message}"
                )
            else:
                fails = size
            if fails is not None:
                size = (fits + fails) // 2
            else:
                size = min(_GROWTH * fits, self._rows, room * fits // max(graph_bytes, 1))
                fits = min(fits, max(size, 1))
        # Communication libraries and kernels that load later allocate outside torch's cache.
        getattr(torch.get_device_module(self._device), "empty_cache", lambda: None)()
        return fits if fails is None else max(1, int(_HEADROOM * fits))

    def _room(self) -> int:
        """The bytes that a graph may take. Some devices swap or kill the process beyond them."""
        if not reports_free_bytes(self._device):
            return sys.maxsize
        free = free_bytes(self._device)
        if self._device.type == "cpu":
            return free // 2
        weights = sum(p.nbytes for p in self._model.parameters() if p.requires_grad)
        # The gradients and Adam's two moments may be yet to come.
        return int(_HEADROOM * (free - min(3 * weights, free // 2)))

    def _run(self, size: int) -> Run:
        options = replace(self._options, memory=0, scaler=None, progress=False, check=False)
        run = Run(self._model, split(self.batch, size)[:2], _any_loss, options)
        run.is_rehearsal = True
        return run


def _attempt(
    take_step: TakeStep, make_run: Callable[..., Run], *arguments: Any
) -> Tensor | _Failure:
    """The loss; or why it was too large, once everything that the attempt held is free."""
    try:
        return take_step(make_run(*arguments))
    except (RuntimeError, MemoryError) as error:
        if not is_too_large(error):
            raise
        failure = _Failure(str(error), is_from_the_loss(error))
    gc.collect()  # A traceback's frames hold activations, and may be part of a cycle.
    return failure


def _any_loss(*outputs: Any, **named: Any) -> Tensor:
    leaves: Sequence[Any] = _tree.flatten((outputs, named))[0]
    trainable = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad)
    return sum(
        (leaf.abs().mean().float().cpu() for leaf in trainable), torch.zeros((), requires_grad=True)
    )
