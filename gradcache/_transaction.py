"""Makes a step take effect as a whole or not at all: invariant 3."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from gradcache import _cudagraphs
from gradcache._process import deferring_interrupts, handle_interrupt
from gradcache._ranks.ranks import Ranks
from gradcache._state.gradients import Gradients
from gradcache._state.snapshot import Snapshot, State


class Transaction:
    """The gradients, buffers, modes and random generators as they were when it was opened."""

    def __init__(self, state: State, ranks: Ranks) -> None:
        self.gradients = Gradients({x for wrapper in ranks.wrappers for x in wrapper.hooked})
        self._state, self.opening = state, Snapshot(state, with_containers=True)
        self._spare = [self.opening]

    def snapshot(self) -> Snapshot:
        """The present state. The first call must come before any change, and copies nothing."""
        return self._spare.pop() if self._spare else Snapshot(self._state)

    def roll_back(self) -> None:
        self.gradients.restore()
        self._state.random.claim_all()  # No later draw of ours would show who has moved them.
        self.opening.restore()
        self.opening.restore_containers()


@contextmanager
def open_transaction(
    state: State,
    ranks: Ranks,
    watched: Iterable[Tensor] = (),
    diverted: Iterable[Tensor] = (),
    undo: bool = False,
) -> Iterator[Transaction]:
    """Suspend the wrappers, and roll back after an error, or in any case with `undo`.

    The gradients of `watched` leaves are added to. Those of `diverted` leaves start from nothing.
    """
    with deferring_interrupts(), ranks.suspending_wrappers(), ExitStack() as rollback:
        with _cudagraphs.marking_steps():
            with ranks.sharing_errors():  # These copies can run out of memory.
                transaction = Transaction(state, ranks)
                rollback.callback(transaction.roll_back)
                transaction.gradients.divert(diverted)
                transaction.gradients.watch(watched)
            if torch.is_grad_enabled():  # What autocast cached under `no_grad` may have no graph.
                torch.clear_autocast_cache()
            yield transaction
        handle_interrupt()
        if not undo:
            rollback.pop_all()
