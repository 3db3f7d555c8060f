"""One whole step on assembled objects: the three phases, and the reduction, in one transaction."""

from contextlib import closing
from functools import partial

from torch import Tensor

from gradcache import _engine
from gradcache._assembly import Assembly
from gradcache._distributed.collectives import is_alone
from gradcache._transaction import open_transaction


def take_step(parts: Assembly, frees_shared_graph: bool = True) -> Tensor:
    """Add the gradient to `.grad`, unless this is a rehearsal, and return the detached loss."""
    with closing(parts.stash):
        return parts.retrying(partial(_attempt, parts, frees_shared_graph))


def _attempt(parts: Assembly, frees_shared_graph: bool) -> Tensor:
    ranks, takes_effect = parts.ranks, parts.is_training and not parts.is_rehearsal
    wrappers = ranks.wrappers if parts.is_training and not is_alone() else []
    watched = parts.state.weights if parts.is_training else []
    diverted = [leaf for wrapper in wrappers for leaf in wrapper.summed_apart]
    opened = open_transaction(parts.state, ranks, watched, diverted, undo=parts.is_rehearsal)
    with opened as transaction, closing(parts):
        gradients = transaction.gradients
        with ranks.all_or_none("the step"):
            loss = _engine.compute_loss(parts.schedule_of, parts.objective, transaction)
            value = loss.detach().clone()
            if parts.is_training:
                for scaler in filter(None, (parts.scaler, *wrappers)):
                    loss = scaler.scale(loss)
                backward = parts.backward(gradients, frees_shared_graph and takes_effect)
                with parts.suspecting_spared_generators():
                    _engine.backpropagate(parts.schedules, backward, loss)
                if takes_effect:
                    backward.through_inputs()
        parts.end_retries()
        if takes_effect:
            ranks.reduce(parts.without_inputs(gradients.leaves), gradients)
            gradients.deliver()
    return value
