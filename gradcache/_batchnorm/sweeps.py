"""Exact BatchNorm for any model, by running it from the start for each call.

Forward, each sweep takes every micro-batch as far as the first call whose statistics are unknown.
Backward, each sweep takes every micro-batch back to one call, the last first, for its two sums.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache._backward import Backward
from gradcache._batchnorm.intercept import Intercept, InterceptRecomputation, Sites
from gradcache._batchnorm.refusals import MICRO, refusing_derivatives
from gradcache._batchnorm.site import Call, Moments, Site
from gradcache._cache.cache import Cache
from gradcache._cache.replay_check import CAUSES, ReplayCheck
from gradcache._checks.moving_weights import refuse_moving_weights
from gradcache._errors import InexactError
from gradcache._inputs.reader import MicroBatch
from gradcache._model.graphs import Survey
from gradcache._state.buffers import TensorCopies
from gradcache._state.snapshot import Snapshot
from gradcache._state.weights import WeightWatch
from gradcache._torch.modules import batch_counters
from gradcache._torch.tensors import base, fetch
from gradcache._tower import Loaded, Tower


class _Stop(BaseException):
    """Ends a forward early. Not an Exception, which a model might catch."""


class _PooledTooEarly(BaseException):
    """A micro-batch has reached, by a longer way, a call that was pooled without it."""


class Sweeps:
    """The schedule that runs the real model many times. It calls `announce` once it must."""

    def __init__(
        self,
        tower: Tower,
        cache: Cache,
        sites: Sites,
        survey: Survey,
        weights: WeightWatch,
        check: ReplayCheck,
        announce: Callable[[], None],
    ) -> None:
        self._tower, self._cache, self._sites, self._survey = tower, cache, sites, survey
        self._weights, self._check, self._announce = weights, check, announce
        self._pooled: list[Site] = []  # In the order of pooling.
        self._members: dict[Site, set[int]] = defaultdict(set)  # The micro-batches that reach it.
        self._after: dict[Site, set[Site]] = defaultdict(set)  # The calls seen to come before it.
        self._running: set[Tensor] = set()

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        tower.begin(start)
        for batch, inputs in tower.load(tower.batches):
            self._rehearse(batch, inputs)
        refuse_moving_weights(self._weights.find_moved(), "exact BatchNorm")
        if not self._sites:
            return
        self._announce()
        after = tower.random.capture()
        while True:
            try:
                if not self._pool_next():
                    break
            except _PooledTooEarly:
                while self._pooled:
                    self._pooled.pop().reset()
        self._cache_outputs()
        tower.random.restore(after)  # Invariant 2.

    def _rehearse(self, batch: MicroBatch, inputs: list[Any]) -> None:
        """Learn the order of the calls, and where one pass has the generators before this one."""
        path: list[Site] = []

        def handler(site: Site, call: Call) -> Tensor:
            self._after[site].update(path)
            path.append(site)
            self._running.update(map(base, call.running))
            return refusing_derivatives(call.provisional)

        self._tower.first_call(batch, inputs, Intercept(self._sites, batch, handler))

    def _sweep(self, label: str) -> Iterator[Loaded]:
        # Each micro-batch moves the running statistics as the batch would, in case it reads them.
        running = None
        for loaded in self._tower.repeat_pass(self._tower.batches, label):
            running = running or TensorCopies(self._running)
            yield loaded
            running.restore()

    def _pool_next(self) -> bool:
        for site in self._sites.values():
            if site.moments is None:
                site.reset()
                self._members[site].clear()
        waiting = dict.fromkeys(self._advance(*item) for item in self._sweep("statistics"))
        ready = [site for site in waiting if site and self._after[site].isdisjoint(waiting)]
        if not ready and any(waiting):
            raise InexactError(
                "The micro-batches call their BatchNorm layers in different orders, so the batch's "
                f"statistics are not defined. Choose the order before the step. {MICRO}"
            )
        for site in sorted(ready, key=lambda site: site.name)[:1]:
            site.pool()
            self._pooled.append(site)
        return bool(ready)

    def _advance(self, batch: MicroBatch, inputs: list[Any]) -> Site | None:
        """Run up to the first call that is not pooled yet, and return that."""
        path: list[Site] = []

        def handler(site: Site, call: Call) -> Tensor:
            is_news = not self._after[site].issuperset(path)
            self._after[site].update(path)
            path.append(site)
            if site.moments is None:
                site.add(call.input)
                self._members[site].add(batch.index)
                raise _Stop
            if batch.index not in self._members[site]:
                raise _PooledTooEarly if is_news else _unsteady(batch.index)
            return _normalize(site, call)

        with suppress(_Stop):
            self._tower.repeat_call(batch, inputs, Intercept(self._sites, batch, handler))
            return None
        inputs.clear()
        return path[-1]

    def _cache_outputs(self) -> None:
        """The one sweep whose effects last: it moves the running statistics and other buffers."""
        tower = self._tower
        counters = batch_counters(tower.modules)
        counts = [counter.clone() for counter in counters]  # The most that any micro-batch makes.
        updates: dict[Site, Call] = {}

        def handler(site: Site, call: Call) -> Tensor:
            if batch.index not in self._members[site]:
                raise _unsteady(batch.index)
            site.add(call.input)
            updates.setdefault(site, call._replace(input=call.input.new_empty((0,))))
            return _normalize(site, call)

        for batch, inputs in self._sweep("encode"):
            self._cache.add(tower.first_call(batch, inputs, Intercept(self._sites, batch, handler)))
            counts = list(map(torch.maximum, counts, counters))
        for counter, count in zip(counters, counts, strict=True):
            counter.data.copy_(count)
        if len(updates) != len(self._pooled):
            raise _unsteady(None)
        for site in self._pooled:
            site.update_running_statistics(updates[site])
        self._check_statistics(site.take() for site in self._pooled)

    def _check_statistics(self, final: Iterable[Moments]) -> None:
        """The sweeps must all have computed the same function."""
        faults = []
        for site, (_, mean, variance) in zip(self._pooled, final, strict=True):
            assert site.own is not None
            size = (site.own.mean.square() + site.own.variance).sum().sqrt()
            drift = (mean - site.own.mean).norm() + (
                variance.sqrt() - site.own.variance.sqrt()
            ).norm()
            allowed = self._check.precision.tolerance(mean.dtype, mean.device)
            faults.append(drift > size * allowed)
        if self._check.is_enabled and any(fetch(faults)):
            raise _unsteady(None)

    def backward_kept(self, backward: Backward) -> None:
        """The sweeps keep no graph."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        is_reentrant = self._survey.has_reentrant_checkpoint
        for site in reversed(self._pooled):
            if site.needs_gradient or is_reentrant:
                probes = list(site.start_sums())
                # Reentrant checkpointing cannot stop at chosen leaves.
                self._backward_sweep(
                    partial(backward.probe, leaves=None if is_reentrant else probes)
                )
                site.finish_sums()
        self._backward_sweep(backward.through_model)

    def _backward_sweep(self, backpropagate: Callable[[list[Any], list[Tensor]], None]) -> None:
        for batch, inputs in self._sweep("replay"):
            intercept = InterceptRecomputation(self._sites, batch, _normalize)
            outputs = self._tower.repeat_call(batch, inputs, intercept)
            self._cache.compare(batch.index, outputs)
            # Even without a share of its own, a micro-batch has a gradient through the statistics.
            roots, grads = self._cache.share(batch.index, outputs, fill=True)
            # From edges: torch would switch the interception off for a call that names tensors.
            edges = [get_gradient_edge(root) for root in roots]
            with intercept.for_backward():
                backpropagate(edges, grads)
            del outputs, roots, edges


def _normalize(site: Site, call: Call) -> Tensor:
    if site.moments is None:
        raise _unsteady(None)
    site.update_running_statistics(call)
    x = _Corrected.apply(call.input, site) if site.has_correction else call.input
    return site.normalize(x, call.weight, call.bias, call.eps)


class _Corrected(torch.autograd.Function):
    """The identity, with the gradient that flows through the statistics added."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, site: Site) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.site.correction(*ctx.saved_tensors).add_(grads[0]), None


def _unsteady(index: int | None) -> InexactError:
    return InexactError(
        f"{'The batch' if index is None else f'Micro-batch {index}'} did not repeat its earlier "
        f"passes up to a BatchNorm layer, so the step was undone. {CAUSES}"
    )
