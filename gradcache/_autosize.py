"""`split(batch, "auto")`: find the largest micro-batch that fits, and shrink it if it stops."""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._arguments import Arguments, Stream
from gradcache._assembly import Assembly, take_step
from gradcache._distributed import find_ranks
from gradcache._distributed.collectives import alone
from gradcache._distributed.ranks import Ranks
from gradcache._encoder import resolve_device
from gradcache._errors import OutOfMemoryError, is_from_the_loss, is_too_large
from gradcache._inputs import packing, rows
from gradcache._inputs.loaders import unshared
from gradcache._inputs.splitting import AutoSplit, MicroBatches, split
from gradcache._memory.limits import free_bytes, reports_free_bytes
from gradcache._options import Options
from gradcache._precision import autocast_dtype
from gradcache._process import deferring_interrupts

T = TypeVar("T")

_GROWTH = 4  # From one dry run to the next.
_HEADROOM = 0.85  # The share of what would fit that is used.
_SHRINKS = (7 / 8, 3 / 4, 1 / 2)  # After the first, second and later failures of one step.


@dataclass(frozen=True)
class _Failure:
    """An attempt that ran out of memory."""

    message: str
    in_loss: bool


@dataclass(frozen=True)
class _Fit:
    """What is known about the sizes that fit."""

    elements: int  # Of the largest input known to fit, which carries over to other sample sizes.
    is_limit: bool  # Whether a larger one is known not to.
    keeps_graphs: bool = True  # Whether the loss fits beside a micro-batch's graph.


# For each model and few settings, so that it is bounded and goes when the model does.
_fits: WeakKeyDictionary[nn.Module, dict[Any, _Fit]] = WeakKeyDictionary()


def with_sizes_that_fit(
    run: Callable[[Assembly], T], arguments: Arguments, is_deferred: bool = False
) -> T:
    """`run` a step. If a stream is "auto", run it as often as it takes to find sizes that fit."""
    with deferring_interrupts(), packing.one_step(), arguments.explaining_mistakes():
        return _run(run, arguments, is_deferred)


def _run(run: Callable[[Assembly], T], arguments: Arguments, is_deferred: bool) -> T:
    model, batches, loss_fn, options = arguments
    given = batches if arguments.has_towers and isinstance(batches, (tuple, list)) else [batches]
    assemble = partial(Assembly, is_deferred=is_deferred)
    if not any(isinstance(stream, AutoSplit) for stream in given):
        return run(assemble(arguments))
    ranks = find_ranks(model, options.forward, loss_fn, options.pools_statistics)
    with ranks.sharing_errors():  # For errors in the search. A step shares its own.
        return _retry(lambda *given, **more: run(assemble(*given, **more)), arguments, ranks)


def _retry(run: Callable[..., T], arguments: Arguments, ranks: Ranks) -> T:
    with alone():  # Each rank finds its own size.
        towers = arguments.streams()
        sizers = {
            index: _Sizer(tower, arguments.options, index)
            for index, tower in enumerate(towers)
            if isinstance(tower.batches, AutoSplit)
        }
    # A retry reads the other streams again.
    streams = [
        list(unshared(t.batches)) if hasattr(t.batches, "__next__") else t.batches for t in towers
    ]
    while True:
        for index, sizer in sizers.items():
            streams[index] = split(sizer.batch, sizer.size, collate=sizer.collate)
        keeps_graphs = all(sizer.fit.keeps_graphs for sizer in sizers.values())
        outcome = _attempt(run, arguments.with_streams(streams), keeps_graphs=keeps_graphs)
        if not isinstance(outcome, _Failure):
            for sizer in sizers.values():
                sizer.remember()
            return outcome
        can_retry = sum(sizer.give_way(outcome) for sizer in sizers.values())
        answers = ranks.gather_status("a retry", can_retry, outcome.in_loss and not can_retry)
        if any(is_hopeless for _, is_hopeless in answers):
            raise OutOfMemoryError(
                "There is no room for the loss, even with no activations held. Use a smaller "
                "batch. If the loss is your own, one from gradcache.losses may need less. "
                f"The device said: {outcome.message}"
            )
        if not any(can_retry for can_retry, _ in answers):
            raise OutOfMemoryError(
                "Out of memory even with one sample at a time, beside the cached latents. Use a "
                f"smaller batch or less `memory`. The device said: {outcome.message}"
            )


class _Sizer:
    """Finds, remembers and shrinks the size of one tower's micro-batches."""

    def __init__(self, tower: Stream, options: Options, index: int) -> None:
        self.batch, self._model = batch, model = tower.batches.batch, tower.model
        self.collate, self._pools_statistics = tower.batches.collate, options.pools_statistics
        quiet = replace(options, memory=0, scaler=None, progress=False, check=False, has_aux=False)
        self._options = replace(quiet, forward=tower.forward, device=tower.device)
        self._rows = rows.count(batch)
        self._elements = max(1, _elements(batch, self.collate is not None) // self._rows)
        self._device = resolve_device(model, tower.device) or torch.device("cpu")
        self._key = index, torch.is_grad_enabled(), self._device, autocast_dtype(self._device.type)
        self._shrinks = 0
        fit = _fits.get(model, {}).get(self._key)
        if fit is None or not (fit.is_limit or fit.elements >= self._rows * self._elements):
            size = self._search()
            fit = _Fit(size * self._elements, is_limit=size < self._rows)
        self.fit = fit

    @property
    def size(self) -> int:
        size = max(1, min(self._rows, self.fit.elements // self._elements))
        # On its own, a last micro-batch of one row has no statistics for BatchNorm.
        while not self._pools_statistics and size > 2 and self._rows % size == 1:
            size -= 1
        return size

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
        """Grow from two rows, by dry runs on two micro-batches, and never far past what fits."""
        room = self._room()
        fits, fails, size = 0, None, min(2, self._rows)
        while size > fits + fits // 16 or size == self._rows > fits:
            outcome = _attempt(self._dry_run, size)
            if not isinstance(outcome, _Failure):
                fits, graph_bytes = size, outcome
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

    def _dry_run(self, size: int) -> int:
        """Take a step on two micro-batches and undo it. Returns the bytes of one's graph."""
        # They overlap if need be, because BatchNorm may refuse a short one.
        starts = dict.fromkeys([0, min(size, self._rows - size)])
        chosen = [row for start in starts for row in range(start, start + size)]
        is_start = chosen == list(range(len(chosen)))
        pieces = rows.cut(
            self.batch, self._rows, [size] * len(starts), None if is_start else chosen
        )
        if self.collate is not None:
            pieces = [self.collate(list(samples)) for samples in pieces]
        stream = MicroBatches(pieces, is_in_order=True)
        arguments = Arguments(self._model, stream, _any_loss, self._options)
        take_step(parts := Assembly(arguments, is_dry_run=True))
        return parts.kept.largest


def _elements(batch: Any, counts_numbers: bool) -> int:
    """The size of the input. Before collation, token ids may still be lists of numbers."""
    items = _tree.flatten(batch).items
    return sum(item.numel() if isinstance(item, Tensor) else counts_numbers for item in items)


def _attempt(run: Callable[..., T], *args: Any, **kwargs: Any) -> T | _Failure:
    """The result; or why it was too large, once everything that the attempt held is free."""
    try:
        return run(*args, **kwargs)
    except (RuntimeError, MemoryError) as error:
        if not is_too_large(error):
            raise
        failure = _Failure(str(error), is_from_the_loss(error))
    gc.collect()  # A traceback's frames hold activations, and may be part of a cycle.
    return failure


def _any_loss(*outputs: Any, **named: Any) -> Tensor:
    leaves: Sequence[Any] = _tree.flatten((outputs, named)).items
    trainable = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad)
    return sum(
        (leaf.abs().mean().float().cpu() for leaf in trainable), torch.zeros((), requires_grad=True)
    )
