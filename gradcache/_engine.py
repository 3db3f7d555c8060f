"""Gradient caching (Gao et al., 2021): the gradient of a large batch, one micro-batch at a time.

By the chain rule, the gradient of a loss over the whole batch is the sum of each micro-batch's
backward pass, started from its rows of d(loss)/d(outputs). So a step has three phases:

1. Encode: run every micro-batch, cache its output and drop its graph.
2. Differentiate the loss of all outputs, as far back as the cache.
3. Replay: run every micro-batch again, and backpropagate its share of the cache's gradient.
   One whose share is zero is skipped.

Three invariants make the sum exact. The code cites them where it upholds them.

Invariant 1. A replay sees what its first call saw: the same inputs, buffers and random state.
Invariant 2. Afterwards, buffers and random generators stand where one pass left them.
Invariant 3. After an error, they and all gradients stand where the step found them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from gradcache._backward import Backward
from gradcache._cache.cache import Cache
from gradcache._inputs.reader import MicroBatch
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._state.snapshot import Snapshot
from gradcache._tower import Tower
from gradcache._transaction import Transaction


class Schedule(Protocol):
    """The order in which one tower's work is done. `TwoPass`, below, is the plain one."""

    def encode(self, start: Snapshot) -> None:
        """Fill the cache. `start` is the state that replays will go back to."""

    def backward_kept(self, backward: Backward) -> None:
        """Backpropagate the graphs that there was room to keep, which frees their memory."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        """Backpropagate all other micro-batches. `is_last` is true for the step's last tower."""


def compute_loss(
    schedules: Mapping[Tower, Schedule],
    loss_of_caches: Callable[[], Tensor],
    transaction: Transaction,
) -> Tensor:
    """The whole batch's loss, with a graph that ends at the caches."""
    for tower, schedule in schedules.items():
        schedule.encode(transaction.snapshot())  # Phase 1.
        tower.end_first_pass()
    return loss_of_caches()


def backpropagate(
    schedules: Sequence[Schedule], backward: Backward, loss: Tensor, weight: Tensor | None = None
) -> None:
    """Add the gradient of `weight * loss` to `.grad`."""
    backward.through_loss(loss, weight)  # Phase 2.
    for schedule in schedules:
        schedule.backward_kept(backward)
    with backward.replaying():
        for schedule in schedules:
            schedule.replay(backward, is_last=schedule is schedules[-1])  # Phase 3.


@dataclass(eq=False)
class TwoPass:
    """Runs each micro-batch once for its output, and again for its gradient."""

    tower: Tower
    cache: Cache
    kept: KeptGraphs
    _pending: list[MicroBatch] = field(default_factory=list)  # Those that need a replay.
    _may_skip: bool = False

    def encode(self, start: Snapshot) -> None:
        self.tower.begin(start)
        for batch, inputs in self.tower.first_pass(self.kept):
            outputs = self.tower.first_call(batch, inputs)
            self.kept.keep(batch, outputs, outputs.items, batch.kind)  # Until room is needed.
            self.cache.add(outputs)
            del outputs  # Or its graph would be alive during the next call.

    def backward_kept(self, backward: Backward) -> None:
        self._pending = list(self.tower.batches)
        while self._pending and self._pending[-1] in self.kept:  # The newest graphs are kept.
            batch = self._pending.pop()
            backward.through_model(*self.cache.gradient_slice(batch.index, self.kept.pop(batch)))
        self._may_skip = self.tower.may_skip(self._pending)  # Before any replay moves the state.

    def replay(self, backward: Backward, is_last: bool) -> None:
        if not self.cache.has_gradient:  # The tower is frozen, or the loss ignores it.
            return
        unread = self.cache.without_gradient() if self._may_skip else set()
        self._replay(
            [x for x in self._pending if x.index not in unread], backward, is_last and not unread
        )
        if skipped := [batch for batch in self._pending if batch.index in unread]:
            self._replay(self.tower.needed_for_zeros(skipped), backward, is_last)
        for outputs in self.tower.filler_calls():  # For ranks that must make equally many calls.
            backward.through_model(*self.cache.zero_slice(outputs))
            del outputs

    def _replay(self, batches: list[MicroBatch], backward: Backward, is_last: bool) -> None:
        for batch, inputs in self.tower.repeat_pass(batches):
            outputs = self.tower.repeat_call(batch, inputs)
            self.cache.compare(batch.index, outputs)  # An error, if invariant 1 did not hold.
            ends_step = is_last and batch is batches[-1]
            backward.through_model(
                *self.cache.gradient_slice(batch.index, outputs), ends_step=ends_step
            )
            del outputs
