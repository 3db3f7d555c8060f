"""The slow route, for any model: it is run from the start for each BatchNorm call.

Forward, each pass takes every micro-batch as far as the first call whose statistics are unknown.
Backward, each pass takes every micro-batch back to one call, the last first, for its two sums.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache._backward import Backward
from gradcache._batchnorm.intercept import (
    MICRO,
    CallTable,
    Intercept,
    InterceptRecomputation,
    refusing_derivatives,
)
from gradcache._batchnorm.statistics import Call, Statistics
from gradcache._cache.cache import Cache
from gradcache._cache.replay_check import CAUSES, ReplayCheck
from gradcache._compat import base, batch_counters
from gradcache._errors import InexactError
from gradcache._graphs import GraphInfo
from gradcache._inputs.reader import MicroBatch
from gradcache._state.buffers import TensorCopies
from gradcache._state.snapshot import Snapshot
from gradcache._tensors import fetch
from gradcache._tower import Loaded, Tower


class _Stop(BaseException):
    """Ends a forward early. Not an Exception, which a model might catch."""


class _PooledTooEarly(BaseException):
    """A micro-batch has reached, by a longer way, a call that was pooled without it."""


class Recomputation:
    """The schedule that runs the real model many times. It calls `announce` once it must."""

    def __init__(
        self,
        tower: Tower,
        cache: Cache,
        calls: CallTable,
        graph_info: GraphInfo,
        check: ReplayCheck,
        announce: Callable[[], None],
    ) -> None:
        self._tower, self._cache, self._calls, self._graph_info = tower, cache, calls, graph_info
        self._check, self._announce = check, announce
        self._pooled: list[Statistics] = []  # In order.
        self._running: set[Tensor] = set()  # The running statistics of all calls.
        self._members: dict[Statistics, set[int]] = defaultdict(set)  # The micro-batches in each.
        self._after: dict[Statistics, set[Statistics]] = defaultdict(set)  # The calls before each.

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        tower.begin(start)
        with tower.leaving_no_trace():
            for batch, inputs in tower.load(tower.batches):
                self._dry_run(batch, inputs)
            if not self._calls:
                return
            self._announce()
            after = tower.random.capture()
            self._pool_all()
        self._fill_cache()
        if self._check.is_enabled and self._has_drifted():
            raise _unsteady()
        tower.random.restore(after)  # Invariant 2.

    def _pool_all(self) -> None:
        while True:
            try:
                reached = [self._advance(*loaded) for loaded in self._pass("statistics")]
                if not any(reached):
                    break
                self._pool_next(set(filter(None, reached)))
            except _PooledTooEarly:
                self._pooled.clear()
            for stats in set(self._calls.values()).difference(self._pooled):
                stats.reset()
                self._members[stats].clear()

    def _note(self, stats: Statistics, call: Call, path: list[Statistics]) -> bool:
        """A micro-batch makes this call after those in `path`. Returns whether that is news."""
        is_news = not self._after[stats].issuperset(path)
        self._after[stats].update(path)
        path.append(stats)
        self._running.update(map(base, call.running))
        return is_news

    def _dry_run(self, batch: MicroBatch, inputs: list[Any]) -> None:
        """Learn the order of the calls, and where one pass has the generators before this one."""
        path: list[Statistics] = []

        def handler(stats: Statistics, call: Call) -> Tensor:
            self._note(stats, call, path)
            return refusing_derivatives(call.provisional)

        self._tower.first_call(batch, inputs, Intercept(self._calls, batch, handler))

    def _pass(self, label: str) -> Iterator[Loaded]:
        """Each micro-batch may move the running statistics as the batch would, and read them."""
        running = None
        for loaded in self._tower.repeat_pass(self._tower.batches, label):
            running = running or TensorCopies(self._running)
            yield loaded
            running.restore()

    def _advance(self, batch: MicroBatch, inputs: list[Any]) -> Statistics | None:
        """Run up to the first call that is not pooled yet, add to its statistics and return it."""
        path: list[Statistics] = []

        def handler(stats: Statistics, call: Call) -> Tensor:
            is_news = self._note(stats, call, path)
            if stats.moments is None:
                stats.add(call.input)
                self._members[stats].add(batch.index)
                raise _Stop
            if batch.index not in self._members[stats]:
                raise _PooledTooEarly if is_news else _unsteady(batch)
            return _normalize(stats, call)

        with suppress(_Stop):
            self._tower.repeat_call(batch, inputs, Intercept(self._calls, batch, handler))
            return None
        inputs.clear()
        return path[-1]

    def _pool_next(self, waiting: set[Statistics]) -> None:
        """Pool the call that none of the other `waiting` ones is known to come before."""
        ready = [stats for stats in waiting if self._after[stats].isdisjoint(waiting)]
        if not ready:
            raise InexactError(
                "The micro-batches call their BatchNorm layers in different orders, so the batch's "
                f"statistics are not defined. Choose the order before the step. {MICRO}"
            )
        stats = min(ready, key=lambda each: (len(each.name), each.name))  # In the model's order.
        stats.pool()
        self._pooled.append(stats)

    def _fill_cache(self) -> None:
        """The one pass whose effects last. It moves the running statistics once."""
        counters = batch_counters(self._tower.modules)
        counts = [counter.clone() for counter in counters]  # The most that any micro-batch makes.
        updates: dict[Statistics, Call] = {}
        ends = None

        def handler(stats: Statistics, call: Call) -> Tensor:
            if batch.index not in self._members[stats]:
                raise _unsteady(batch)
            stats.add(call.input)
            updates.setdefault(stats, call.without_input())
            return refusing_derivatives(partial(_normalize, stats, call))

        for batch, inputs in self._pass("encode"):
            intercept = Intercept(self._calls, batch, handler)
            self._cache.add(self._tower.first_call(batch, inputs, intercept))
            counts = list(map(torch.maximum, counts, counters))
            if all(batch.index in self._members[stats] for stats in self._pooled):
                ends = TensorCopies(self._running)  # With the forward's own writes to them.
        for counter, count in zip(counters, counts, strict=True):
            counter.data.copy_(count)
        if len(updates) != len(self._pooled):
            raise _unsteady()
        if ends:
            return ends.restore()
        for stats in self._pooled:
            stats.update_running_statistics(updates[stats])

    def _has_drifted(self) -> bool:
        """Whether the last pass met other statistics than were pooled. It waits for the device."""
        faults = []
        for stats in self._pooled:
            assert stats.own is not None
            (count, mean, variance), own = stats.take(), stats.own
            size = (own.mean.square() + own.variance).sum().sqrt()
            drift = (mean - own.mean).norm() + (variance.sqrt() - own.variance.sqrt()).norm()
            is_lost = drift.isnan() & (mean.isfinite().all() | size.isfinite())
            is_far = drift > size * self._check.precision.tolerance(mean.dtype, mean.device)
            faults.append(is_far | is_lost)
            if count != own.size:
                return True
        return any(fetch(faults))

    def backward_kept(self, backward: Backward) -> None:
        """This route keeps no graph."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        is_reentrant = self._graph_info.has_reentrant_checkpoint

        def probe(stats: Statistics, roots: list[Any], grads: list[Tensor]) -> None:
            if is_reentrant or stats.leaves:  # A reentrant checkpoint cannot stop at chosen leaves.
                backward.probe(roots, grads, None if is_reentrant else stats.leaves)

        for stats in reversed(self._pooled):
            if stats.needs_gradient or is_reentrant:
                stats.start_sums()
                self._backward_pass(partial(probe, stats))
                stats.finish_sums()
        self._backward_pass(backward.through_model)

    def _backward_pass(self, backpropagate: Callable[[list[Any], list[Tensor]], None]) -> None:
        # Where a call's result goes unused, its input still has a gradient through the statistics.
        edges: list[Any] = []
        zeros: list[Tensor] = []

        def correcting(stats: Statistics, call: Call) -> Tensor:
            if stats.has_correction and call.input.requires_grad and torch.is_grad_enabled():
                call = call._replace(input=stats.with_correction(call.input))
                edges.append(get_gradient_edge(call.input))
                zeros.append(call.input.new_zeros(()).expand(call.input.shape))
            return _normalize(stats, call)

        for batch, inputs in self._pass("replay"):
            intercept = InterceptRecomputation(self._calls, batch, correcting)
            outputs = self._tower.repeat_call(batch, inputs, intercept)
            self._cache.compare(batch.index, outputs)
            tensors, grads = self._cache.gradient_slice(batch.index, outputs, fill=True)
            # From edges: torch would switch the interception off for a call that names tensors.
            roots, grads = [*map(get_gradient_edge, tensors), *edges], [*grads, *zeros]
            with intercept.for_backward():
                backpropagate(roots, grads)
            edges.clear()
            zeros.clear()
            del outputs, tensors, roots


def _normalize(stats: Statistics, call: Call) -> Tensor:
    if stats.moments is None:
        raise _unsteady()
    stats.update_running_statistics(call)
    return stats.normalize(*call.arguments)


def _unsteady(batch: MicroBatch | None = None) -> InexactError:
    return InexactError(
        f"{f'Micro-batch {batch.index}' if batch else 'The batch'} did not repeat its earlier "
        f"passes up to a BatchNorm layer, so the step was undone. {CAUSES}"
    )
