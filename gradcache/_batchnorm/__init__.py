"""Exact BatchNorm: the statistics, and the gradient, of the whole batch.

A BatchNorm call is a small loss of its own: its mean and variance need every micro-batch before any
can go on, and its backward pass needs two sums over all of them. `site` has that arithmetic. Two
schedules, the routes, bring all micro-batches to a call together:

- `segments` records the forward (`tape`), cuts it before each call (`plan`) and runs one segment at
  a time, with what crosses a cut in the stash. It costs little more than two passes.
- `sweeps` runs the model from the start for each call. It is slow, and takes any model.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from gradcache import _tree
from gradcache._backward import Backward
from gradcache._batchnorm.intercept import Intercept, OneRowError, Sites
from gradcache._batchnorm.refusals import refuse_out_of_reach
from gradcache._batchnorm.segments import Segments
from gradcache._batchnorm.sweeps import Sweeps
from gradcache._batchnorm.tape import Untraceable
from gradcache._cache.replay_check import ReplayCheck
from gradcache._engine import Schedule, TwoPass
from gradcache._errors import warn_once
from gradcache._inputs import rows
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.stash import Stash
from gradcache._model.graphs import Survey
from gradcache._options import Route
from gradcache._random import RandomState
from gradcache._ranks.ranks import Ranks
from gradcache._state.snapshot import Snapshot
from gradcache._state.weights import WeightWatch
from gradcache._torch.modules import batch_counters


class ExactBatchNorm:
    """The schedule of a tower that may use batch statistics. It takes the first route that works.

    It hands over to `plain` if there turn out to be no statistics to pool. The stash's room is
    shared among the `towers_left`, which include this one.
    """

    def __init__(
        self,
        plain: TwoPass,
        stash: Stash,
        ranks: Ranks,
        survey: Survey,
        weights: WeightWatch,
        check: ReplayCheck,
        route: Route,
        towers_left: int,
    ) -> None:
        self._tower, self._cache, self._kept = plain.tower, plain.cache, plain.kept
        self._stash, self._ranks, self._survey, self._weights = stash, ranks, survey, weights
        self._check, self._route, self._towers_left = check, route, towers_left
        self._plain = plain
        self._chosen: Schedule = plain
        self._is_local: dict[int, bool] = {}

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        if len(tower.read_all(self._kept)) > 1 or self._ranks.communicator:
            refuse_out_of_reach(tower.modules)
            training = torch.set_grad_enabled
            with self._eagerly(), torch.inference_mode(False), training(tower.is_training):
                random = tower.random.capture()  # The loader has made its draws by now.
                try:
                    self._chosen = self._encode_by_a_route(start, random)
                except OneRowError:
                    if self._ranks.communicator or not self._learn_from_more_rows():
                        raise
                    self._start_over(start, random)
                    self._chosen = self._encode_by_a_route(start, random)
        if self._chosen is self._plain:
            self._plain.encode(start)

    def _new_sites(self) -> Sites:
        return Sites(self._tower.encoder.inventory, self._ranks.communicator, self._is_local)

    def _start_over(self, start: Snapshot, random: RandomState) -> Sites:
        start.buffers.restore()
        self._tower.random.restore(random)
        self._cache.clear()
        return self._new_sites()

    def _learn_from_more_rows(self) -> bool:
        """Call the model on several rows, which shows whether a bare call pools over them."""
        batches = self._tower.batches
        larger = next((batch for batch in batches if (batch.rows or 0) > 1), None)
        whole = larger.whole() if larger else rows.join([batch.whole() for batch in batches[:2]])
        if whole is None:
            return False
        batch = MicroBatch(0, 0, _tree.flatten(whole), {})
        intercept = Intercept(self._new_sites(), batch, lambda _, call: call.provisional())
        with self._tower.leaving_no_trace():
            self._tower.extra_call(whole, intercept)
            return True

    def _encode_by_a_route(self, start: Snapshot, random: RandomState) -> Schedule:
        tower, cache, kept, route = self._tower, self._cache, self._kept, self._route
        start_over = partial(self._start_over, start, random)
        sites, reason = self._new_sites(), None
        schedule: Schedule
        try:
            if route.name != "sweeps":
                with self._ranks.all_or_none(
                    "the segments"
                ):  # If one rank cannot trace, all sweep.
                    limits = self._towers_left, route.stride
                    schedule = Segments(tower, cache, sites, kept, self._stash, *limits)
                    schedule.encode(start)
        except Untraceable as error:
            if route.name == "segments":
                raise
            sites, reason = start_over(), str(error)
            kept.clear()
        if reason or route.name == "sweeps":
            announce = partial(_warn_of_sweeps, tower.encoder.model, reason, sites)
            schedule = Sweeps(
                tower, cache, sites, self._survey, self._weights, self._check, announce
            )
            schedule.encode(start)
        if sites:
            return schedule
        start_over()
        return self._plain

    def backward_kept(self, backward: Backward) -> None:
        self._chosen.backward_kept(backward)

    def replay(self, backward: Backward, is_last: bool) -> None:
        with nullcontext() if self._chosen is self._plain else self._eagerly():
            if self._chosen is self._plain or self._cache.has_gradient:
                self._chosen.replay(backward, is_last)

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        """Compiled code would hide the calls. Counters of batches move once, like statistics."""
        may_be_compiled = "torch._dynamo" in sys.modules
        with (
            self._tower.advancing_once(batch_counters(self._tower.modules)),
            torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(),
        ):
            yield


def _warn_of_sweeps(model: nn.Module, reason: str | None, sites: Sites) -> None:
    if reason:
        warn_once(
            (model, "sweeps"),
            f"Exact BatchNorm cannot trace this {type(model).__name__}, because {reason}. The "
            f"gradient is still exact, but the model runs from its start twice for each of its "
            f"{len(sites)} BatchNorm calls, so a step takes about {(2 * len(sites) + 6) / 4:.0f} "
            'times as long. Remove the cause, or accept batch_norm="micro".',
        )
