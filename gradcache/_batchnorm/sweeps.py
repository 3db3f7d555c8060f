"""Exact BatchNorm for any model, by running it from the start for each call.

Forward, each sweep takes every micro-batch as far as the first call whose statistics are unknown.
Backward, each sweep takes every micro-batch back to one call, the last first, for its two sums.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache._batchnorm.intercept import Intercept, InterceptRecomputation, Sites
from gradcache._batchnorm.refusals import MICRO, refusing_derivatives
from gradcache._batchnorm.site import Call, Moments, Site
from gradcache._cache.checks import CAUSES, fetch
from gradcache._errors import InexactError
from gradcache._model import graphs
from gradcache._refusals.moving_weights import refuse_moving_weights
from gradcache._run import Run
from gradcache._state.buffers import Values, batch_counters
from gradcache._tower import MicroBatch, Tower


class _Stop(BaseException):
    """Ends a forward early. Not an Exception, which a model might catch."""


class _PooledTooEarly(BaseException):
    """A micro-batch has reached, by a longer way, a call that was pooled without it."""


class Sweeps:
    def __init__(self, run: Run, tower: Tower) -> None:
        self.sites = Sites(tower, run.ranks.group)
        self._run, self._tower = run, tower
        self._pooled: list[Site] = []  # In the order of pooling.
        self._members: dict[Site, set[int]] = defaultdict(set)  # The micro-batches that reach it.
        self._after: dict[Site, set[Site]] = defaultdict(set)  # The calls seen to come before it.
        self._running: set[Tensor] = set()
        self._is_reentrant = False
        for batch, inputs in tower.feed(tower.batches):
            self._rehearse(batch, inputs)
        refuse_moving_weights(run.state.find_moved(), "exact BatchNorm")
        self._random_after = run.state.random.capture()

    def _rehearse(self, batch: MicroBatch, inputs: list[Any]) -> None:
        """Learn the order of the calls, and where one pass has the generators before this one."""
        path: list[Site] = []

        def handler(site: Site, call: Call) -> Tensor:
            self._after[site].update(path)
            path.append(site)
            self._running.update(t if t._base is None else t._base for t in call.running)
            return refusing_derivatives(call.provisional)

        self._run.state.record(batch, inputs)
        outputs, _ = self._tower.call(batch, inputs, Intercept(self.sites, batch, handler))
        if self._run.training and batch.index == 0:
            self._run.survey(self._tower, batch, outputs)

    def _sweep(self, label: str) -> Iterator[tuple[MicroBatch, list[Any]]]:
        tower = self._tower
        tower.buffers.restore()
        # Each micro-batch moves the running statistics as the batch would, in case it reads them.
        running = Values(self._running)
        for batch, inputs in self._run.track(tower.feed(tower.batches), label, tower.batches):
            self._run.state.random.rewind(batch.random)
            yield batch, inputs
            running.restore()

    def encode(self) -> None:
        while True:
            try:
                if not self._pool_next():
                    break
            except _PooledTooEarly:
                while self._pooled:
                    self._pooled.pop().reset()
        self._cache_outputs()
        self._run.state.random.restore(self._random_after)

    def _pool_next(self) -> bool:
        for site in self.sites.values():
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
            self._tower.call(batch, inputs, Intercept(self.sites, batch, handler))
            return None
        inputs.clear()
        return path[-1]

    def _cache_outputs(self) -> None:
        """The one sweep whose effects last: it moves the running statistics and other buffers."""
        run, tower = self._run, self._tower
        counters = batch_counters(tower.reach.modules)
        counts = [counter.clone() for counter in counters]  # The most that any micro-batch makes.
        updates: dict[Site, Call] = {}

        def handler(site: Site, call: Call) -> Tensor:
            if batch.index not in self._members[site]:
                raise _unsteady(batch.index)
            site.add(call.input)
            updates.setdefault(site, call._replace(input=call.input.new_empty(0)))
            return _normalize(site, call)

        for batch, inputs in self._sweep("encode"):
            batch.clock = graphs.clock()
            outputs, structure = tower.call(batch, inputs, Intercept(self.sites, batch, handler))
            tower.latents.add(outputs, structure)
            if run.training and tower.is_novel(batch):
                self._is_reentrant |= run.survey(tower, batch, outputs).has_reentrant_checkpoint
            counts = list(map(torch.maximum, counts, counters))
            del outputs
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
            allowed = self._run.check.precision.tolerance(mean.dtype, mean.device)
            faults.append(drift > size * allowed)
        if self._run.options.check and any(fetch(faults)):
            raise _unsteady(None)

    def replay(self) -> None:
        for site in reversed(self._pooled):
            if site.needs_gradient or self._is_reentrant:
                probes = site.start_sums()
                # Reentrant checkpointing cannot stop at chosen leaves.
                with self._discarding() if self._is_reentrant else nullcontext():
                    self._backward_sweep(None if self._is_reentrant else probes)
                site.finish_sums()
        self._backward_sweep(None)

    def _discarding(self) -> Any:
        return self._run.state.discarding(self._tower.proxies.values())

    def _backward_sweep(self, only: tuple[Tensor, Tensor] | None) -> None:
        run, tower = self._run, self._tower
        for batch, inputs in self._sweep("replay"):
            intercept = InterceptRecomputation(self.sites, batch, _normalize)
            with run.state.gradients.left_alone(check=batch is tower.batches[-1]):
                outputs, structure = tower.call(batch, inputs, intercept)
            run.check.compare(tower.latents, batch.index, outputs, structure)
            roots, grads = tower.latents.shares(batch.index, outputs)
            # From edges: torch would switch the interception off for a call that names tensors.
            edges: list[Any] = [get_gradient_edge(root) for root in roots]
            leaves = None if only is None else [get_gradient_edge(probe) for probe in only]
            intercept.in_backward = True
            with intercept:
                run.state.backward(edges, grads, only=leaves)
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
