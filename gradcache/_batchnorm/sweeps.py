"""The slowest route, for any model: it is run from the start for each BatchNorm call.

Forward, each sweep takes every micro-batch as far as the first call whose statistics are unknown.
Backward, each sweep takes every micro-batch back to one call, the last first, for its two sums.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache._backward import Backward
from gradcache._batchnorm.intercept import Handler, Intercept, InterceptRecomputation, Sites
from gradcache._batchnorm.pooling import PooledTooEarly, Pooling, unsteady
from gradcache._batchnorm.refusals import refusing_derivatives
from gradcache._batchnorm.site import Call, Site
from gradcache._cache.cache import Cache
from gradcache._cache.replay_check import ReplayCheck
from gradcache._checks.moving_weights import refuse_moving_weights
from gradcache._inputs.reader import MicroBatch
from gradcache._model.graphs import Survey
from gradcache._state.snapshot import Snapshot
from gradcache._state.weights import WeightWatch
from gradcache._tower import Loaded, Tower


class _Stop(BaseException):
    """Ends a forward early. Not an Exception, which a model might catch."""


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
        self._pooling = Pooling(sites)

    def encode(self, start: Snapshot) -> None:
        tower, pooling = self._tower, self._pooling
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
                waiting = [self._advance(*loaded) for loaded in self._sweep("statistics")]
            except PooledTooEarly:
                pooling.forget(pooled_too=True)
                continue
            if not pooling.pool_next(waiting):
                break
            pooling.forget(pooled_too=False)
        pooling.run_in_order(tower, self._sweep("encode"), self._cache_output, _normalize)
        if self._check.is_enabled and pooling.has_drifted(self._check.precision):
            raise unsteady()
        tower.random.restore(after)  # Invariant 2.

    def _rehearse(self, batch: MicroBatch, inputs: list[Any]) -> None:
        """Learn the order of the calls, and where one pass has the generators before this one."""
        path: list[Site] = []

        def handler(site: Site, call: Call) -> Tensor:
            self._pooling.note(site, call, path)
            return refusing_derivatives(call.provisional)

        self._tower.first_call(batch, inputs, Intercept(self._sites, batch, handler))

    def _sweep(self, label: str) -> Iterator[Loaded]:
        return self._pooling.moving_statistics(self._tower.repeat_pass(self._tower.batches, label))

    def _advance(self, batch: MicroBatch, inputs: list[Any]) -> Site | None:
        """Run up to the first call that is not pooled yet, and return that."""
        path: list[Site] = []

        def handler(site: Site, call: Call) -> Tensor:
            if self._pooling.must_wait(batch, site, call, path):
                raise _Stop
            return _normalize(site, call)

        with suppress(_Stop):
            self._tower.repeat_call(batch, inputs, Intercept(self._sites, batch, handler))
            return None
        inputs.clear()
        return path[-1]

    def _cache_output(self, batch: MicroBatch, inputs: list[Any], handler: Handler) -> None:
        intercept = Intercept(self._sites, batch, handler)
        self._cache.add(self._tower.first_call(batch, inputs, intercept))

    def backward_kept(self, backward: Backward) -> None:
        """The sweeps keep no graph."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        is_reentrant = self._survey.has_reentrant_checkpoint

        def probe(site: Site, roots: list[Any], grads: list[Tensor]) -> None:
            if is_reentrant or site.leaves:  # Reentrant checkpointing cannot stop at chosen leaves.
                backward.probe(roots, grads, None if is_reentrant else site.leaves)

        for site in reversed(self._pooling.pooled):
            if site.needs_gradient or is_reentrant:
                site.start_sums()
                self._backward_sweep(partial(probe, site))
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
            with intercept.for_backward(_normalize):
                backpropagate(edges, grads)
            del outputs, roots, edges


def _normalize(site: Site, call: Call) -> Tensor:
    if site.moments is None:
        raise unsteady()
    site.update_running_statistics(call)
    return (
        site.normalize_with_correction(call)
        if site.has_correction
        else site.normalize(*call.arguments)
    )
