"""Exact BatchNorm from a tape: each segment runs on all micro-batches before the next does."""

from collections import deque
from collections.abc import Iterator
from heapq import merge

from torch import Tensor

from gradcache._backward import Backward
from gradcache._batchnorm.allowance import Allowance
from gradcache._batchnorm.intercept import Intercept, Sites
from gradcache._batchnorm.recorded.convoy import Convoy
from gradcache._batchnorm.recorded.itinerary import Itinerary, cheapest
from gradcache._batchnorm.recorded.plan import Plan
from gradcache._batchnorm.recorded.tape import Untraceable
from gradcache._batchnorm.recorded.tracing import trace
from gradcache._batchnorm.site import Call, Site
from gradcache._cache.cache import Cache
from gradcache._cache.replay_check import ReplayCheck
from gradcache._inputs.reader import MicroBatch
from gradcache._precision import without_cast_cache
from gradcache._state.snapshot import Snapshot
from gradcache._tower import Tower
from gradcache._tree import Flat


class Segments:
    """The schedule that runs a recording of the model, one segment at a time."""

    def __init__(
        self, tower: Tower, cache: Cache, sites: Sites, allowance: Allowance, check: ReplayCheck
    ) -> None:
        self._tower, self._cache, self._sites = tower, cache, sites
        self._allowance, self._check = allowance, check
        self._convoys: dict[Convoy, Itinerary] = {}

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        tower.begin(start)
        plans = {Plan(tape): batches for tape, batches in trace(tower, self._sites).items()}
        if not self._sites:
            return
        self._order = next(iter(plans)).tape.sites
        self._form_convoys(plans)
        indices = range(len(self._order) + 1)
        with without_cast_cache():
            for index in tower.track(indices, "encode", indices, "segment"):
                for _, outputs in merge(*self._advance(index), key=lambda pair: pair[0].index):
                    self._cache.add(outputs)
                    del outputs
                if index < len(self._order):
                    self._order[index].pool()
        self._call_the_model_itself()

    def _form_convoys(self, plans: dict[Plan, list[MicroBatch]]) -> None:
        """Share the room among the plans, in proportion to what they would like to stash."""
        tower, allowance = self._tower, self._allowance
        graph = max(plan.plain_bytes for plan in plans)
        tiers, sizes = allowance.tiers(graph), {p: max(p.cut_bytes, 1) for p in plans}
        total = sum(sizes[plan] * len(batches) for plan, batches in plans.items())
        itineraries = {}
        for plan, size in sizes.items():
            own = [tier._replace(room=tier.room * size // total) for tier in tiers]
            itineraries[plan] = cheapest(plan, own, allowance.touch_price, tower.is_training)
        need = sum(itineraries[plan].peak * len(batches) for plan, batches in plans.items())
        room = allowance.claim(need, graph)
        for plan, batches in plans.items():
            self._convoys[Convoy(plan, batches, tower, allowance.stash, room)] = itineraries[plan]

    def _advance(self, index: int) -> list[Iterator[tuple[MicroBatch, Flat]]]:
        return [convoy.advance(way.forward[index]) for convoy, way in self._convoys.items()]

    def _call_the_model_itself(self) -> None:
        """One real forward with the batch's statistics moves the buffers, and checks the tape."""
        random, tower = self._tower.random, self._tower
        # Not the micro-batch that was recorded, if there is another.
        convoy = max(self._convoys, key=lambda convoy: len(convoy.batches))
        number, batch = len(convoy.batches) - 1, convoy.batches[-1]
        expected = enumerate(self._order, 1)
        disagrees = Untraceable("a recording of its forward did not repeat it")

        def handler(site: Site, call: Call) -> Tensor:
            index, due = next(expected, (0, None))
            if site is not due:
                raise disagrees
            convoy.rewind(number, index)
            site.update_running_statistics(call)
            return site.normalize(call.input, call.weight, call.bias, call.eps)

        after, inputs = random.capture(), tower.load_copy(batch)
        convoy.rewind(number, 0)
        outputs = tower.first_call(batch, inputs, Intercept(self._sites, batch, handler))
        if next(expected, None) or not (
            self._cache.agrees(batch.index, outputs) or self._agrees_alone(convoy, number, outputs)
        ):
            raise disagrees
        random.restore(after)

    def _agrees_alone(self, convoy: Convoy, number: int, outputs: Flat) -> bool:
        """In 16 bits or TF32, a deep network can amplify the other rounding of a wide piece."""
        precision, columns = self._check.precision, self._cache.columns.values()
        if not any(precision.is_coarse(column.dtype, column.device) for column in columns):
            return False
        alone = Cache("output", self._tower.modules, 1, self._check, fills=False)
        alone.add(convoy.run_alone(number))
        return alone.agrees(0, outputs)

    def backward_kept(self, backward: Backward) -> None:
        """The segments keep no graph."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        indices = range(len(self._order), -1, -1)
        with without_cast_cache():
            for index in self._tower.track(indices, "replay", indices, "segment"):
                site = self._order[index - 1] if index else None
                if site and site.needs_gradient:
                    site.start_sums()
                for convoy, itinerary in self._convoys.items():
                    for visit in itinerary.backward[index]:
                        if visit.kind == "refill":
                            deque(convoy.advance(visit), maxlen=0)
                        else:
                            convoy.backpropagate(visit, backward, self._cache)
                if site and site.needs_gradient:
                    backward.through_model(*site.finish_sums())
