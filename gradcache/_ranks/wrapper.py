"""What a step needs from a wrapper that spreads a model over ranks. `_parallel` has the kinds."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from gradcache._graphs import Graph, Survey
from gradcache._ranks.communicator import Communicator
from gradcache._state.gradients import Gradients


class Wrapper:
    """An adapter for one wrapper. The defaults do nothing, and methods are in a step's order."""

    process_group: Any = None
    roots: Sequence[nn.Module] = ()  # Its outermost modules.
    hooked: Sequence[Tensor] = ()  # Leaves whose hooks must run in every backward pass.
    syncs = True  # False while the user has switched reduction off, in order to accumulate.
    is_sharded = False  # Whether a rank holds only a part of the parameters that it `owns`.
    in_lockstep = False  # Whether every call communicates, so all ranks must make equally many.
    scales_loss = False  # Whether it has a loss scale, and so detects overflow itself.
    takes_each_gradient = False  # Whether it empties `.grad` after every backward pass.
    watches_accumulators = False  # Whether it would take a deferred replay for the whole gradient.

    def owns(self, leaf: Tensor) -> bool:
        """Whether the wrapper stores this leaf or its gradient in a way of its own."""
        return False

    def ignores(self, leaf: Tensor) -> bool:
        """Whether the user has told the wrapper that each rank has this leaf to itself."""
        return False

    def stored(self, leaf: Tensor) -> Tensor:
        """The tensor that holds this rank's values of an owned leaf between calls."""
        return leaf

    def synchronize(self, ranks: Communicator) -> None:
        """Exchange what the wrapper would before a forward, if these ranks are its own."""

    def prepare(self) -> None:
        """Put the model in the form that the step will see."""

    def release(self) -> None:
        """Undo `prepare`, if the step fails before it is `suspended`."""

    def suspended(self) -> AbstractContextManager[None]:
        """In here, calls and backward passes leave the gradients unreduced, if they can."""
        return nullcontext()

    def summed_apart(self) -> Sequence[Tensor]:
        """The leaves whose gradient `step` must add up from nothing, for `reduce` to collect."""
        return ()

    def before_forward(self) -> None:
        """Called between micro-batches, if the wrapper is `in_lockstep`."""

    def before_loss(self) -> None:
        """Called before the loss, and before a deferred backward pass through it."""

    def watching_loss(self) -> AbstractContextManager[Any]:
        """Surrounds the call of the loss, to refuse what its graph would not show."""
        return nullcontext()

    def check_loss(self, graph: Graph) -> None:
        """Refuse a loss whose gradient the wrapper would get wrong."""

    def scale(self, loss: Tensor) -> Tensor:
        return loss

    def before_backward(self) -> None:
        """Called once all ranks are ready for a micro-batch's backward pass, if `in_lockstep`."""

    def after_backward(self) -> None:
        """Called once all ranks have finished all backward passes, even if nothing `syncs`."""

    def reduce(self, gradients: Gradients) -> None:
        """Average the gradients of a `step` over the ranks."""

    def not_reduced(self, leaves: list[Tensor], is_spent: bool) -> list[Tensor]:
        """Those that it leaves for the step to average. `before_replay` explains `is_spent`."""
        return [leaf for leaf in leaves if not self.owns(leaf)]

    # The rest is for `cached_loss`, whose gradient reaches the wrapper through autograd.

    def check_deferral(self, survey: Survey) -> None:
        """Refuse a model whose replay cannot run inside the user's backward pass."""

    def defer(self, loss: Tensor) -> Tensor:
        """Treat the loss as the output of a forward, so that its backward pass is reduced."""
        return loss

    def before_replay(self) -> bool:
        """Returns whether another backward pass has spent the reduction that `defer` set up."""
        return False

    def after_replay(self, unused: list[Tensor]) -> None:
        """Called before autograd delivers the gradients. No rank has one for the `unused`."""
