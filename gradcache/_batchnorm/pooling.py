"""What the two routes that run the real model share: the order of pooling, and a pass in order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradcache._batchnorm.intercept import Handler, Sites
from gradcache._batchnorm.refusals import MICRO
from gradcache._batchnorm.site import Call, Site
from gradcache._cache.replay_check import CAUSES
from gradcache._errors import InexactError
from gradcache._inputs.reader import MicroBatch
from gradcache._precision import Precision
from gradcache._state.buffers import TensorCopies
from gradcache._torch.modules import batch_counters
from gradcache._torch.tensors import base, fetch
from gradcache._tower import Loaded, Tower


class PooledTooEarly(BaseException):
    """A micro-batch has reached, by a longer way, a call that was pooled without it."""


class Unsteady(InexactError):
    """The model did not compute the same function in two passes."""


def unsteady(batch: MicroBatch | None = None) -> Unsteady:
    return Unsteady(
        f"{f'Micro-batch {batch.index}' if batch else 'The batch'} did not repeat its earlier "
        f"passes up to a BatchNorm layer, so the step was undone. {CAUSES}"
    )


class Pooling:
    """Which micro-batches reach each call, and which call is to be pooled next."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self.pooled: list[Site] = []  # In order.
        self.running: set[Tensor] = set()  # The running statistics of all calls.
        self._members: dict[Site, set[int]] = defaultdict(set)
        self._after: dict[Site, set[Site]] = defaultdict(set)  # The calls seen to come before it.

    def note(self, site: Site, call: Call, path: list[Site]) -> bool:
        """A micro-batch makes this call after those in `path`. Returns whether that is news."""
        is_news = not self._after[site].issuperset(path)
        if is_news:
            self._after[site].update(path)
        path.append(site)
        self.running.update(map(base, call.running))
        return is_news

    def must_wait(self, batch: MicroBatch, site: Site, call: Call, path: list[Site]) -> bool:
        """Whether this call's statistics are unknown. If so, the micro-batch now adds to them."""
        is_news = self.note(site, call, path)
        if site.moments is None:
            site.add(call.input)
            self._members[site].add(batch.index)
        elif batch.index not in self._members[site]:
            raise PooledTooEarly if is_news else unsteady(batch)
        return site.moments is None

    def pool_next(self, waiting: Iterable[Site | None]) -> Site | None:
        """Pool the call that none of the other `waiting` ones is known to come before."""
        sites = {site for site in waiting if site}
        if not sites:
            return None
        ready = [site for site in sites if self._after[site].isdisjoint(sites)]
        if not ready:
            raise InexactError(
                "The micro-batches call their BatchNorm layers in different orders, so the batch's "
                f"statistics are not defined. Choose the order before the step. {MICRO}"
            )
        site = min(ready, key=lambda site: (len(site.name), site.name))  # As the model lists them.
        site.pool()
        self.pooled.append(site)
        return site

    def forget(self, pooled_too: bool) -> None:
        """Drop what micro-batches have added to the calls that wait, or to all calls."""
        for site in self._sites.values():
            if pooled_too or site.moments is None:
                site.reset()
                self._members[site].clear()
        if pooled_too:
            self.pooled.clear()

    def moving_statistics(self, batches: Iterable[Loaded]) -> Iterator[Loaded]:
        """Each micro-batch may move the running statistics as the batch would, and read them."""
        running = None
        for loaded in batches:
            running = running or TensorCopies(self.running)
            yield loaded
            running.restore()

    def run_in_order(
        self,
        tower: Tower,
        batches: Iterable[Loaded],
        run: Callable[[MicroBatch, list[Any], Handler], None],
        normalize: Handler,
    ) -> None:
        """The one pass whose effects last. It moves the running statistics once."""
        counters = batch_counters(tower.modules)
        counts = [counter.clone() for counter in counters]  # The most that any micro-batch makes.
        updates: dict[Site, Call] = {}
        path: list[Site] = []
        paths: set[tuple[Site, ...]] = set()

        def handler(site: Site, call: Call) -> Tensor:
            if batch.index not in self._members[site]:
                raise unsteady(batch)
            path.append(site)
            site.add(call.input)
            if site not in updates:
                updates[site] = call._replace(input=call.input.new_empty((0,)))
            return normalize(site, call)

        for batch, inputs in batches:
            run(batch, inputs, handler)
            if tuple(path) not in paths:
                paths.add(tuple(path))
                counts = list(map(torch.maximum, counts, counters))
            path.clear()
        for counter, count in zip(counters, counts, strict=True):
            counter.data.copy_(count)
        if len(updates) != len(self.pooled):
            raise unsteady()
        for site in self.pooled:
            site.update_running_statistics(updates[site])

    def has_drifted(self, precision: Precision) -> bool:
        """Whether `run_in_order` met other statistics than were pooled. It waits for the device."""
        faults = []
        for site in self.pooled:
            assert site.own is not None
            (count, mean, variance), own = site.take(), site.own
            size = (own.mean.square() + own.variance).sum().sqrt()
            drift = (mean - own.mean).norm() + (variance.sqrt() - own.variance.sqrt()).norm()
            is_lost = drift.isnan() & (mean.isfinite().all() | size.isfinite())
            is_far = drift > size * precision.tolerance(mean.dtype, mean.device)
            faults.append(is_far | is_lost)
            if count != own.size:
                return True
        return any(fetch(faults))
