"""`cached_loss`: the same three phases, with the last two left to `backward()`.

The replays hand their sums to autograd as the gradient of one node whose inputs are the parameters.
So hooks, a wrapper's among them, see each parameter once, together with any other loss's part.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import closing
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache import _engine
from gradcache._arguments import Arguments
from gradcache._assembly import Assembly, take_step
from gradcache._autosize import with_sizes_that_fit
from gradcache._checks import SIDE_CHANNEL, nodes_in_variables, refuse_backward_through
from gradcache._compat import after_backward, will_run
from gradcache._errors import InexactError, OutOfMemoryError, UsageError
from gradcache._graphs import Graph
from gradcache._options import Models, Options
from gradcache._process import deferring_interrupts
from gradcache._state.gradients import skip_hooks_without_a_gradient
from gradcache._state.settings import Settings
from gradcache._state.weights import WeightWatch
from gradcache._tensors import is_distributed
from gradcache._transaction import Transaction, open_transaction


def cached_loss(
    model: Models, batches: Iterable[Any], loss_fn: Callable[..., Any], **options: Any
) -> Any:
    """The whole batch's loss, which replays the micro-batches when it is backpropagated.

    For loops that you do not own. It takes `step`'s arguments, and can be scaled, added to other
    losses and backpropagated once. It is never scaled itself: a `scaler` only lets overflow pass,
    as float16 autocast does.

    Args:
        model, batches, loss_fn, options: As in `step`.

    >>> from gradcache import split
    >>> model = torch.nn.Linear(4, 3)
    >>> loss = cached_loss(model, split(torch.randn(8, 4), 2), lambda z: (z @ z.T).mean())
    >>> (0.5 * loss).backward()
    >>> model.weight.grad.shape
    torch.Size([3, 4])
    """
    arguments = Arguments(model, batches, loss_fn, Options.of(options))
    return with_sizes_that_fit(_cached_loss, arguments, torch.is_grad_enabled())


def _cached_loss(parts: Assembly) -> Any:
    return parts.with_aux(_defer(parts) if parts.is_training else take_step(parts))


def _defer(parts: Assembly) -> Tensor:
    pending = _Pending(parts)
    loss = _Deferred.apply(torch.empty(0, requires_grad=True), pending, *pending.inputs)
    for wrapper in parts.ranks.wrappers:
        loss = wrapper.defer(loss)
    refuse_backward_through(parts.objective.activations())  # These nodes run before the loss's.
    return loss


class _Deferred(torch.autograd.Function):
    """The node that stands for a pending step in the user's graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, pending: "_Pending", *inputs: Tensor) -> Tensor:
        ctx.pending = pending
        return pending.loss.detach().clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError(
                "A cached loss cannot be backpropagated with create_graph=True: the replays free "
                "their graphs. Take the inner gradient inside the model or inside `loss_fn`."
            )
        pending, ctx.pending = ctx.pending, None
        if pending is None:
            raise UsageError(
                "This cached loss was backpropagated before, and has freed its cache. Add up all "
                "terms and call backward() once, or call `cached_loss` again."
            )
        return None, None, *pending.backward(grads[0])


class _Pending:
    """A step between its loss and its replay. Dropping it frees everything."""

    def __init__(self, parts: Assembly) -> None:
        self._parts, state, ranks = parts, parts.state, parts.ranks
        weakref.finalize(self, parts.store.close)
        parts.retrying(self._encode)
        self._settings = Settings(state)
        pairs = zip(parts.audits, parts.towers, strict=True)
        self._stale = [
            x for audit, tower in pairs for x in nodes_in_variables(audit.activations, tower)
        ]
        self._context = copy_context()  # Autograd's thread has none, and torch.compile reads it.
        used = parts.graph_info.reached - {*parts.weights.written(), *state.moving_weights}
        self._weights = WeightWatch(list(used))
        watched = [x for x in state.weights if x in used or is_distributed(x)]
        self._weights.watch_values(ranks.stored(x) for x in watched if x.requires_grad)
        self._weights.watch_values(map(ranks.stored, watched), in_full=False)
        proxies = {proxy for _, proxy in parts.proxies}
        found = (x for x in parts.graph_info.trainables if x not in proxies and x.numel())
        self._leaves = [leaf for leaf in found if not ranks.shards(leaf)]
        self.inputs = [*self._leaves, *(tensor for tensor, _ in parts.proxies)]

    def _encode(self) -> None:
        parts, ranks = self._parts, self._parts.ranks
        with open_transaction(parts.state, ranks) as transaction, ranks.all_or_none("the cache"):
            self._start = transaction.opening
            self.loss = _engine.compute_loss(parts.schedule_of, parts.objective, transaction)
            ranks.check_deferral(parts.graph_info)
        self._starts = parts.starts

    def _encode_again(self, transaction: Transaction) -> None:
        """After a backward pass that ran out of memory, and so has used up the first pass."""
        parts, before, now = self._parts, self.loss.detach(), transaction.snapshot()
        self._start.restore()
        self.loss = _engine.compute_loss(parts.schedule_of, parts.objective, transaction)
        now.restore()
        tolerance = parts.check.precision.tolerance(before.dtype, before.device)
        if not torch.allclose(self.loss, before, tolerance, tolerance, equal_nan=True):
            if parts.failure:
                raise InexactError(parts.failure)
            raise OutOfMemoryError(
                "The device filled up after `cached_loss`, and the loss has changed since, so it "
                "cannot be computed again in less memory. Pass `memory=0`, or a smaller budget."
            )

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        """The gradient of each of `inputs`. A sharded parameter's goes to its `.grad` instead."""
        if any(map(will_run, self._stale)):
            raise InexactError(SIDE_CHANNEL)
        return self._context.run(self._backward, grad)

    def _backward(self, grad: Tensor) -> list[Tensor | None]:
        with deferring_interrupts(), self._settings.restored(), closing(self._parts.store):
            return self._parts.retrying(partial(self._replay, grad))

    def _replay(self, grad: Tensor) -> list[Tensor | None]:
        parts, ranks = self._parts, self._parts.ranks
        opened = open_transaction(parts.state, ranks, diverted=self._leaves)
        with opened as transaction, closing(parts):
            gradients = transaction.gradients
            with ranks.all_or_none("the step"):
                self._refuse_changed_weights()
                spent = [wrapper.before_replay() for wrapper in ranks.wrappers]
                is_spent = any(
                    row[0] for row in ranks.gather_status("the backward pass", any(spent))
                )
                if parts.starts > self._starts:
                    self._encode_again(transaction)
                backward = parts.backward(gradients)
                for wrapper in ranks.wrappers:
                    wrapper.before_loss()
                with parts.suspecting_spared_generators():
                    _engine.backpropagate(parts.schedules, backward, self.loss, grad)
            parts.end_retries()
            for wrapper in ranks.wrappers:
                wrapper.after_backward(None)
            unused = ranks.reduce_the_rest(parts.without_inputs(self._leaves), is_spent)
            totals = gradients.collect(self._leaves)
            gradients.deliver()
        for wrapper in ranks.wrappers:
            wrapper.after_replay(unused)
        if ranks.communicator and parts.proxies:  # What made the inputs gets its gradient later.
            makers = Graph([tensor for tensor, _ in parts.proxies], since=0).leaves
            after_backward(partial(ranks.reduce_the_rest, parts.without_inputs(makers)))
        for leaf, total in zip(self._leaves, totals, strict=True):
            if total is None:
                skip_hooks_without_a_gradient(leaf)
        return [*totals, *(proxy.grad for _, proxy in parts.proxies)]

    def _refuse_changed_weights(self) -> None:
        if changed := self._weights.written() or self._weights.changed_values():
            raise InexactError(
                f"A weight of shape {tuple(changed[0].shape)} was changed between `cached_loss` "
                "and backward(), so the replay would differentiate another function. Call "
                "backward() before the optimizer's step."
            )
