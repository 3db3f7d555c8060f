"""Exact BatchNorm: the statistics, and the gradient, of the whole batch.

A BatchNorm call is a small loss of its own: its mean and variance need every micro-batch before any
can go on, and its backward pass needs two sums over all of them. `statistics` has that arithmetic,
and `intercept` catches the calls. Two routes bring all micro-batches to a call together:

- `traced` has `record` make a `trace` of the forward, and runs that from one call to the next.
  `plan` says which tensors are kept within the `budget`, and `run` executes the plan. This costs
  about two passes.
- `recompute` runs the model from the start for each call. It is slow, and takes any model.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from gradcache import _tree
from gradcache._backward import Backward
from gradcache._batchnorm.budget import OR_MICRO, Budget
from gradcache._batchnorm.intercept import CallTable, Intercept, OneRowError, refuse_out_of_reach
from gradcache._batchnorm.recompute import Recomputation
from gradcache._batchnorm.traced import Traced
from gradcache._cache.replay_check import ReplayCheck
from gradcache._compat import batch_counters, is_compiled
from gradcache._distributed.collectives import Retry
from gradcache._distributed.ranks import Ranks
from gradcache._engine import Schedule, TwoPass
from gradcache._errors import warn_once
from gradcache._graphs import GraphInfo
from gradcache._inputs import rows
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.store import OffloadStore
from gradcache._process import eagerly
from gradcache._random import RandomState
from gradcache._state.snapshot import Snapshot


class ExactBatchNorm:
    """The schedule of a tower that may use batch statistics. It takes the first route that works.

    It hands over to `plain` if there turn out to be no statistics to pool. It may take `memory`
    bytes of the device. The store's other room is shared among the `towers_left`, this one too.
    """

    def __init__(
        self,
        plain: TwoPass,
        store: OffloadStore,
        ranks: Ranks,
        graph_info: GraphInfo,
        check: ReplayCheck,
        memory: int,
        towers_left: int,
    ) -> None:
        self._tower, self._cache, self._kept = plain.tower, plain.cache, plain.kept
        self._store, self._ranks, self._graph_info = store, ranks, graph_info
        self._check, self._towers_left = check, towers_left
        self._plain, self._memory = plain, memory
        self._chosen: Schedule = plain
        self._is_local: dict[int, bool] = {}

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        if len(tower.read_all(start)) > 1 or self._ranks.communicator:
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

    def _new_calls(self) -> CallTable:
        tower, group = self._tower, self._ranks.communicator
        return CallTable(tower.encoder, group, self._is_local, tower.constant_norms)

    def _start_over(self, start: Snapshot, random: RandomState) -> CallTable:
        start.restore()
        self._tower.random.restore(random)
        self._cache.clear()
        return self._new_calls()

    def _learn_from_more_rows(self) -> bool:
        """Call the model on several rows, which shows whether a bare call pools over them."""
        batches = self._tower.batches
        larger = next((batch for batch in batches if (batch.rows or 0) > 1), None)
        whole = larger.whole() if larger else rows.join([batch.whole() for batch in batches[:2]])
        if whole is None:
            return False
        batch = MicroBatch(0, 0, _tree.flatten(whole), {})
        intercept = Intercept(self._new_calls(), batch, lambda _, call: call.provisional())
        with self._tower.leaving_no_trace():
            self._tower.extra_call(whole, intercept)
            return True

    def _encode_by_a_route(self, start: Snapshot, random: RandomState) -> Schedule:
        """If one rank cannot take a route, all go on to the next."""
        calls, reason = self._new_calls(), ""
        for is_shared in (True, False):  # A trace for each shape, or else for each micro-batch.
            try:
                with self._ranks.all_or_none("the trace"):
                    schedule = self._trace(calls, start, is_shared)
                break
            except Retry as error:
                calls, reason = self._start_over(start, random), str(error)
        else:
            announce = partial(_warn_of_recomputation, self._tower.encoder.model, reason, calls)
            checks = self._graph_info, self._check
            schedule = Recomputation(self._tower, self._cache, calls, *checks, announce)
            with self._ranks.all_or_none("the recomputation"):
                schedule.encode(start)
        if not calls:
            self._start_over(start, random)
            return self._plain
        if any(map(is_compiled, self._tower.modules)):
            _warn_of_eager_code(self._tower.encoder.model)
        return schedule

    def _trace(self, calls: CallTable, start: Snapshot, is_shared: bool) -> Schedule:
        tower, limits = self._tower, (self._store, self._kept, self._memory, self._towers_left)
        with Budget(tower.encoder, calls, *limits) as budget:
            schedule = Traced(tower, self._cache, calls, budget, self._check.precision, is_shared)
            schedule.encode(start)
        return schedule

    def backward_kept(self, backward: Backward) -> None:
        self._chosen.backward_kept(backward)

    def replay(self, backward: Backward, is_last: bool) -> None:
        with nullcontext() if self._chosen is self._plain else self._eagerly():
            if self._chosen is self._plain or self._cache.has_gradient:
                self._chosen.replay(backward, is_last)

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        """Compiled code would hide the calls. Counters of batches move once, like statistics."""
        with self._tower.advancing_once(batch_counters(self._tower.modules)), eagerly():
            yield


def _warn_of_recomputation(model: nn.Module, reason: str, calls: CallTable) -> None:
    warn_once(
        (model, "recomputation"),
        f"Exact BatchNorm must take its slowest route for this {type(model).__name__}. It cannot "
        f"be traced, because {reason}. The gradient is still exact, but the model runs from its "
        f"start twice for each of its {len(calls)} BatchNorm calls, so a step takes about "
        f"{(2 * len(calls) + 6) / 4:.0f} times as long. Remove the cause, {OR_MICRO}.",
    )


def _warn_of_eager_code(model: nn.Module) -> None:
    warn_once(
        (model, "eager"),
        "Exact BatchNorm runs this compiled model eagerly, because compiled code cannot stop at a "
        f"BatchNorm call. To keep it compiled, put its BatchNorm layers in eval mode, {OR_MICRO}.",
    )
