"""`cached_loss`: the same three phases, with the last two left to `backward()`.

The replays hand their sums to autograd as the gradient of one node whose inputs are the parameters.
So hooks, DDP's among them, see each parameter once, together with any other loss's part.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache._batches import sizing
from gradcache._batchnorm import Replay
from gradcache._device import cudagraphs
from gradcache._engine import backpropagate, encode, take_step
from gradcache._errors import InexactError, UsageError
from gradcache._model.graphs import Graph
from gradcache._options import Models, Options
from gradcache._parallel import ddp
from gradcache._run import Run
from gradcache._state.autocast import autocast_dtype
from gradcache._state.gradients import Leaves
from gradcache._state.weights import Norms


def cached_loss(
    model: Models, batches: Iterable[Any], loss_fn: Callable[..., Tensor], **options: Any
) -> Tensor:
    """The whole batch's loss, which replays the micro-batches when it is backpropagated.

    For loops that you do not own. It takes `step`'s arguments, and can be scaled, added to other
    losses and backpropagated once. It is never scaled itself: a `scaler` only lets overflow pass,
    as float16 autocast does.

    >>> from gradcache import split
    >>> model = torch.nn.Linear(4, 3)
    >>> loss = cached_loss(model, split(torch.randn(8, 4), 2), lambda z: (z @ z.T).mean())
    >>> (0.5 * loss).backward()
    >>> model.weight.grad.shape
    torch.Size([3, 4])
    """
    return sizing.run_sized(_defer, model, batches, loss_fn, Options.of(options))


def _defer(run: Run) -> Tensor:
    if run.is_rehearsal or not run.training:
        return take_step(run)
    pending = _Pending(run)
    loss = _Deferred.apply(torch.empty(0, requires_grad=True), pending, *pending.inputs)
    return run.ranks.as_output(loss)


class _Deferred(torch.autograd.Function):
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

    def __init__(self, run: Run) -> None:
        self._run, state, ranks = run, run.state, run.ranks
        weakref.finalize(self, run.stash.close)
        run.is_deferred = True
        self._autocast = {kind: autocast_dtype(kind) for kind in state.device_types}
        run.allows_overflow |= torch.float16 in self._autocast.values()
        state.gradients = seen = Leaves()  # No gradient is touched before the backward pass.
        state.frees_shared_graph = False  # Another loss may need it.
        # An armed DDP would take each replay's share for the whole gradient.
        state.bypasses_accumulators = bool(ranks.wrappers)
        with ranks.aside(), state, cudagraphs.marking_steps(), ranks.together():
            self._replays: list[Replay] = [encode(run, tower) for tower in run.towers]
            self.loss = run.evaluate_loss()
            self._refuse_inexact()
            ranks.meet("the end of the cached loss")
        self._modes = state.modes()
        self._trainable = {leaf: leaf.requires_grad for leaf in state.leaves}
        used = state.reached - set(state.written())
        self._versions = {leaf: leaf._version for leaf in used}
        self._norms = Norms(x for x in state.leaves if x in used or hasattr(x, "device_mesh"))
        self._arrivals = ddp.Arrivals(ranks.wrappers)
        weakref.finalize(self, self._arrivals.close)
        self._context = copy_context()  # Autograd's thread has none, and torch.compile reads it.
        proxies = {proxy for _, proxy in run.proxies}
        self._sharded = [leaf for leaf in seen.leaves if ranks.sharded and ranks.sharded.owns(leaf)]
        others = {*proxies, *self._sharded}
        self._leaves = [leaf for leaf in seen.leaves if leaf not in others and leaf.numel()]
        self.inputs = [*self._leaves, *(tensor for tensor, _ in run.proxies)]

    def _refuse_inexact(self) -> None:
        ranks = self._run.ranks
        if ranks.wrappers and self._run.state.has_reentrant_checkpoint:
            raise InexactError(
                "Under DDP, `cached_loss` cannot replay reentrant activation checkpointing. Pass "
                "use_reentrant=False to the checkpoints, or use `step`."
            )
        if ranks.sharded and (problem := ranks.sharded.deferral_problem):
            raise InexactError(f"`cached_loss` cannot be used: {problem}. Use `step`, or DDP.")

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        return self._context.run(self._backward, grad)

    def _backward(self, grad: Tensor) -> list[Tensor | None]:
        run, state, ranks = self._run, self._run.state, self._run.ranks
        state.restart()
        with ExitStack() as stack:
            for context in (
                torch.enable_grad(),
                ranks.aside(),
                closing(run),
                cudagraphs.marking_steps(),
                state.in_modes(self._modes),
            ):
                stack.enter_context(context)
            for kind, dtype in self._autocast.items():
                if torch.amp.is_autocast_available(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            for leaf, flag in self._trainable.items():  # A GAN's loop unfreezes before backward.
                if leaf.requires_grad != flag:
                    stack.callback(leaf.requires_grad_, leaf.requires_grad)
                    leaf.requires_grad_(flag)
            state.gradients.divert(self._leaves)
            stack.enter_context(state)
            with ranks.together():
                self._refuse_changed_weights()
                if ranks.engine:
                    ranks.engine.require_own_backward()
                arrivals = ranks.meet("the backward pass", self._arrivals.close())
                if ranks.sharded:
                    state.gradients.watch(self._sharded)
                    ranks.sharded.expose_roots()
                backpropagate(run, self.loss, self._replays, grad)
                ranks.meet("the end of the step")
            if ranks.sharded:
                ranks.sharded.finish()
            is_disarmed = any(row[0] for row in arrivals)
            unused = ranks.reduce_outside(run.replicated(self._leaves), is_disarmed)
            totals = state.gradients.collect(self._leaves)
            state.gradients.deliver()  # To the hooks of sharded parameters.
        if ranks.engine:
            ranks.engine.expect_gradients()
        if ranks.group and run.proxies:  # What made the inputs gets its gradient after this.
            makers = Graph([tensor for tensor, _ in run.proxies], since=0).leaves
            ddp.after_backward(partial(ranks.reduce_outside, run.replicated(makers)))
        if ranks.wrappers:
            ddp.keep_none([leaf for leaf in unused if leaf.grad is None])
        return [*totals, *(proxy.grad for _, proxy in run.proxies)]

    def _refuse_changed_weights(self) -> None:
        changed = [leaf for leaf, version in self._versions.items() if leaf._version != version]
        if changed := changed or self._norms.changed():
            raise InexactError(
                f"A weight of shape {tuple(changed[0].shape)} was changed between `cached_loss` "
                "and backward(), so the replay would differentiate another function. Call "
                "backward() before the optimizer's step."
            )
