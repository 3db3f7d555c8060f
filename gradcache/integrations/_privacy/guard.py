"""Surrounds the work on a batch, and refuses whatever would keep data without noise (rule 3)."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradcache._compat import buffers_of
from gradcache._inventory import Inventory
from gradcache._ranks.communicator import alone
from gradcache._state.buffers import Buffers
from gradcache._state.weights import WeightWatch
from gradcache.integrations._privacy.clipped_sum import ClippedSum
from gradcache.integrations._privacy.history import History, UnsafeError
from gradcache.integrations._privacy.leaves import Outsiders


@contextmanager
def guarding(
    kind: str, inventory: Inventory, history: History, total: ClippedSum, outsiders: Outsiders
) -> Iterator[None]:
    """After an error, no raw gradient is left. `kind` tells the two private steps apart."""
    setup = kind, _fingerprint(inventory)
    if setup in history.refusals:  # Or the batches on which a test happens to pass would get in.
        raise UnsafeError(
            f"{history.refusals[setup]} An earlier batch showed this, so the same model, forward "
            "and loss stay refused until make_private is called again."
        )
    buffers, weights = Buffers(inventory.modules), WeightWatch(inventory.weights)
    weights.watch_values(inventory.weights)
    total.clear()
    try:
        with alone():
            yield
        outsiders.refuse_survivors()
        if changed := weights.changed_values():
            raise UnsafeError(
                f"The model or the loss wrote to a weight of shape {tuple(changed[0].shape)}, "
                "which may now record the data without noise. Remove that write, and load the "
                "weights again."
            )
        if buffers.changed():
            raise UnsafeError(
                "The model or the loss updates a buffer, such as running statistics or a queue, "
                "which would record the data without noise. Remove or freeze that state."
            )
    except BaseException as error:
        if isinstance(error, UnsafeError):
            history.refusals[setup] = str(error)
        buffers.restore()
        total.clear()
        raise
    finally:
        outsiders.restore_gradients()


def _fingerprint(inventory: Inventory) -> tuple[object, ...]:
    """The code, the layers and their modes. A loss that is built anew for each step keeps it."""
    return (
        frozenset(code for code in inventory.switches if not isinstance(code, bool)),
        tuple((type(module), module.training) for module in inventory.modules),
        tuple(weight.requires_grad for weight in inventory.weights),
        len(list(buffers_of(inventory.modules))),
    )
