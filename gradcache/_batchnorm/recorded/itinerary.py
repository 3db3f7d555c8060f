"""Which tensors wait in the stash, and which are computed again: a list of visits to segments.

With room for all cuts, each segment is visited once forward and once backward. With less, only some
cuts are kept, and the backward pass refills the stash from the nearest one (Chen et al., 2016).
That adds at most one forward while the room holds about the square root of the cuts, and a number
that grows with their logarithm below that.
"""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from gradcache._batchnorm.allowance import Tier
from gradcache._batchnorm.recorded.plan import Plan
from gradcache._batchnorm.recorded.tape import Symbol

_DEAR = 1000  # From this price for a byte, a convolution is quicker than fetching its result.


@dataclass
class Visit:
    """Takes all micro-batches through a chain of segments, without the stash in between.

    A "forward" visit pools what its last segment feeds to BatchNorm, and a "backward" visit
    backpropagates through its last segment. A "refill" only stores values for later visits.
    """

    kind: Literal["forward", "refill", "backward"]
    chain: list[int]
    loads: list[Symbol]
    stores: list[Symbol] = field(default_factory=list)
    fetches: list[Symbol] = field(default_factory=list)  # Loaded instead of being computed again.
    drops: list[Symbol] = field(default_factory=list)  # What leaves the stash afterwards.
    is_repeat: bool = False  # Whether it starts from the very tensors that the forward visit did.


def cheapest(plan: Plan, tiers: list[Tier], touch_price: int, is_training: bool) -> "Itinerary":
    """The best of the itineraries that fit in the first tier, in the first two, and so on.

    If none fits, it is one that needs as little as can be. Touching a byte has `touch_price`.
    """
    costs: dict[Itinerary, float] = {}
    for count, tier in enumerate(tiers, 1):
        if tier.room <= 0 and tier is not tiers[-1]:
            continue
        itinerary = Itinerary(plan, tier, touch_price, is_training)
        if itinerary.peak > tier.room and tier.price:  # Values that are run again need others.
            itinerary = Itinerary(plan, tier._replace(price=0), touch_price, is_training)
        if itinerary.peak <= tier.room:
            costs[itinerary] = itinerary.cost(tiers[:count])
            if itinerary.keeps_all:
                break
    return min(costs, key=costs.__getitem__, default=itinerary)


class Itinerary:
    """The visits of one plan that keep the stash within a tier. Sizes are for one micro-batch."""

    def __init__(self, plan: Plan, tier: Tier, touch_price: int, is_training: bool) -> None:
        self._plan, self._segments, self._room = plan, plan.segments, tier.room
        self._work = [each.arithmetic + touch_price * each.made for each in plan.segments]
        self._skipped_work = [each.arithmetic if each.skippable else 0 for each in plan.segments]
        self._fetches_cheaply = tier.price < _DEAR
        self._trainable = [i for i, s in enumerate(plan.segments) if s.is_trainable and is_training]
        reruns = self._choose_reruns(tier.price) if tier.price else set()
        self._storable = {value: None for value in plan.readers if value.segment not in reruns}
        self._needs = [self._route(each.reads, self._storable)[1] for each in plan.segments]
        self._wanted = {value for index in self._trainable for value in self._needs[index]}
        self._last_need = {v: index for index, needs in enumerate(self._needs) for v in needs}
        self.keeps_all = True
        self._lay_out(self._wanted, 0)
        if self.peak > self._room:
            self.keeps_all, spare = False, self._room - self._working_bytes()
            self._lay_out(self._choose_cuts(0, len(self._segments) - 1, set(), spare), spare)

    def cost(self, tiers: list[Tier]) -> float:
        """Each tier is taken to carry a share of the traffic in proportion to what it holds."""
        ends = [0, *(min(tier.room, self.peak) for tier in tiers)]
        shares = (max(end - start, 0) for start, end in pairwise(ends))
        price = sum(share * tier.price for share, tier in zip(shares, tiers, strict=True))
        work = moved = 0
        for visit in self._visits:
            work += sum(self._work[index] for index in visit.chain)
            work -= self._skipped_work[visit.chain[-1]] if visit.fetches else 0
            moved += _bytes((*visit.loads, *visit.stores, *visit.fetches))
            moved += 2 * _bytes(self._gradients_from(visit))
        return work + moved * price / max(self.peak, 1)

    def _choose_reruns(self, price: int) -> set[int]:
        """The segments that each reader runs for itself, because that beats moving their exports.

        None of them reads another, so a chain stays short.
        """
        gains, inputs = {}, [value for value in self._plan.tape.inputs if value]
        for index, segment in enumerate(self._segments[:-1]):
            readers = [reader for v in segment.exports for reader in self._plan.readers[v]]
            moved = sum(v.nbytes * (1 + 2 * len(self._plan.readers[v])) for v in segment.exports)
            runs = 2 * len(set(readers))
            gain = price * (moved - runs * _bytes(segment.reads or inputs))
            if gain > runs * self._work[index] and not segment.is_narrow:
                gains[index] = gain - runs * self._work[index]
        chosen: set[int] = set()
        for index in sorted(gains, key=gains.__getitem__, reverse=True):
            segment = self._segments[index]
            sources = (value.segment for value in segment.reads)
            readers = [reader for v in segment.exports for reader in self._plan.readers[v]]
            if chosen.isdisjoint((*sources, *readers)):
                chosen.add(index)
        return chosen

    def _route(
        self, values: Iterable[Symbol], held: Container[Symbol]
    ) -> tuple[list[int], list[Symbol]]:
        """The segments to run for these values, and what to load of those that are `held`."""
        chain: set[int] = set()
        loads, pending = dict[Symbol, None](), list(values)
        while pending:
            if (value := pending.pop()) in held:
                loads[value] = None
            elif value.segment not in chain:
                chain.add(value.segment)
                pending += self._segments[value.segment].reads
        return sorted(chain), [value for value in loads if value.segment not in chain]

    def _lay_out(self, kept: Collection[Symbol], spare: int) -> None:
        """The visits of each stage, if the forward pass leaves `kept` in the stash."""
        self.forward: list[Visit] = []
        for index, segment in enumerate(self._segments):
            chain, loads = self._route(segment.reads, self._storable)
            stores = [value for value in segment.exports if value in self._storable]
            self.forward.append(Visit("forward", [*chain, index], loads, stores))
        self.backward: list[list[Visit]] = [[] for _ in self._segments]
        held = set(kept)
        for index in reversed(self._trainable):
            self.backward[index] = self._go_back(index, held, spare)
        self._visits = [*self.forward, *(v for stage in reversed(self.backward) for v in stage)]
        self._find_drops_and_peak(self._visits)

    def _go_back(self, index: int, held: set[Symbol], spare: int) -> list[Visit]:
        segment, visits = self._segments[index], []
        if not held.issuperset(self._needs[index]):
            held -= {value for value in held if value.segment >= index}
            start = self._route(self._needs[index], held)[0][0]
            if stores := self._choose_cuts(start, index, held, spare - _bytes(held)):
                visits.append(Visit("refill", *self._route(stores, held), list(stores)))
                held.update(stores)
        chain, loads = self._route(segment.reads, held)
        fed = list(dict.fromkeys(value for _, value in segment.feeds))
        fetches = self._fetches_cheaply and segment.skippable and held.issuperset(fed)
        visit = Visit("backward", [*chain, index], loads, fetches=fed if fetches else [])
        visit.is_repeat = not visits and visit.chain == self.forward[index].chain
        return [*visits, visit]

    def _choose_cuts(self, start: int, stop: int, held: set[Symbol], room: int) -> list[Symbol]:
        """What to keep, within `room`, of the exports of the segments from `start` to `stop`."""
        left = [v for v in self._storable if start <= v.segment < stop and v not in held]
        chosen: list[Symbol] = []
        while _bytes(rest := [value for value in left if value in self._wanted]) > room:
            sizes = [0] * (stop - start)
            for value in rest:
                sizes[value.segment - start] += value.nbytes
            cut = start + _first_span(sizes, room)
            crossing = [v for v in left if v.segment < cut <= self._last_need.get(v, 0)]
            if _bytes(crossing) > room:
                return chosen
            chosen += crossing
            left = [value for value in left if value.segment >= cut]
            start, room = cut, room - _bytes(crossing)
        return chosen + rest

    def _working_bytes(self) -> int:
        """The most that one visit has on both of its sides: values forward, gradients backward."""
        values, gradients = ([0] * len(self._segments) for _ in range(2))
        for value, readers in self._plan.readers.items():
            for index in range(value.segment, self._last_need.get(value, -1) + 1):
                values[index] += value.nbytes
            for index in range(value.segment, readers[-1] + 1):
                gradients[index] += value.nbytes * value.requires_grad
        return max(*values, *gradients)

    def _gradients_from(self, visit: Visit) -> list[Symbol]:
        reads = self._segments[visit.chain[-1]].reads if visit.kind == "backward" else []
        return [value for value in reads if value.requires_grad]

    def _find_drops_and_peak(self, visits: list[Visit]) -> None:
        needed: set[Symbol] = set()
        for visit in reversed(visits):
            visit.stores = [value for value in visit.stores if value in needed]
            visit.drops = [v for v in (*visit.loads, *visit.fetches) if v not in needed]
            needed.difference_update(visit.stores)
            needed.update(visit.loads, visit.fetches)
        self.peak = held = 0
        gradients: set[Symbol] = set()
        for visit in visits:
            gradients.update(self._gradients_from(visit))
            held += _bytes(visit.stores)
            self.peak = max(self.peak, held + _bytes(gradients))
            held -= _bytes(visit.drops)
            if visit.kind == "backward":
                gradients.difference_update(self._segments[visit.chain[-1]].exports)


def _first_span(sizes: list[int], room: int) -> int:
    """How many segments to pass over before the next cut to keep. `sizes` do not all fit."""
    ends, largest = list(accumulate(sizes)), max(sizes)
    total, slots = ends[-1], room / max(largest, 1)
    # A span that fits in the room is computed again only once. That works while the spans, each one
    # cut shorter than the last, add up to the total. Beyond that, halving takes the fewest runs.
    reach = room if total <= room * slots / 2 else max(room, total // 2)
    furthest = max(1, sum(end <= reach for end in ends))
    enough = 1 + sum(total - end + largest > room for end in ends)  # For all the rest to fit.
    return min(furthest, enough)


def _bytes(values: Iterable[Symbol]) -> int:
    return sum(value.nbytes for value in values)
