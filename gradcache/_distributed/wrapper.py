"""What a step needs from a wrapper that spreads a model over ranks, and what the adapters share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcache import _tree
from gradcache._distributed.collectives import Communicator, members
from gradcache._errors import InexactError
from gradcache._graphs import Graph
from gradcache._state.gradients import Gradients


class Wrapper:
    """An adapter for one wrapper. The defaults do nothing, and methods are in a step's order."""

    process_group: Any = None
    roots: Sequence[nn.Module] = ()  # Its outermost modules.
    ignored: Collection[Tensor] = ()  # Leaves that the user has told it each rank has to itself.
    bucketed: Collection[Tensor] = ()  # Leaves that it does not own, but reduces once a forward.
    hooked: Sequence[Tensor] = ()  # Leaves whose hooks must run in every backward pass.
    summed_apart: Sequence[Tensor] = ()  # Leaves whose gradient `step` adds up from nothing.
    syncs = True  # False while the user has switched reduction off, in order to accumulate.
    is_sharded = False  # Whether a rank holds only a part of the parameters that it `owns`.
    in_lockstep = False  # Whether every call communicates, so all ranks must make equally many.
    scales_loss = False  # Whether it has a loss scale, and so detects overflow itself.
    takes_each_gradient = False  # Whether it empties `.grad` after every backward pass.
    watches_accumulators = False  # Whether it would take a deferred replay for the whole gradient.

    def owns(self, leaf: Tensor) -> bool:
        """Whether the wrapper stores and reduces this leaf's gradient in a way of its own."""
        return False

    def prepare(self, ranks: Communicator | None) -> None:
        """Put the model in the form that the step will see."""

    def release(self) -> None:
        """Undo `prepare`, if the step fails before it is `suspended`."""

    def suspended(self) -> AbstractContextManager[Any]:
        """In here, calls and backward passes leave the gradients unreduced, if they can."""
        return nullcontext()

    def before_forward(self) -> None:
        """Called between micro-batches, if the wrapper is `in_lockstep`."""

    def before_loss(self) -> AbstractContextManager[Any]:
        """Gather what the loss may read. The result surrounds its call, and refuses the rest."""
        return nullcontext()

    def check_loss(self, graph: Graph) -> None:
        """Refuse a loss whose gradient the wrapper would get wrong."""

    def scale(self, loss: Tensor) -> Tensor:
        """What `step` is to differentiate."""
        return loss

    def before_backward(self) -> None:
        """Called once all ranks are ready for a micro-batch's backward pass, if `in_lockstep`."""

    def after_backward(self, gradients: Gradients | None) -> None:
        """Called once all ranks have finished. If `gradients` are given, it is to average them."""

    # The rest is for `cached_loss`, whose gradient reaches the wrapper through autograd.

    def defer(self, loss: Tensor) -> Tensor:
        """Treat the loss as the output of a forward, so that its backward pass is reduced."""
        return loss

    def before_replay(self) -> bool:
        """Returns whether another backward pass has spent the reduction that `defer` set up."""
        return False

    def after_replay(self, unused: list[Tensor]) -> None:
        """Called before autograd delivers the gradients. No rank has one for the `unused`."""


class ShardSums(dict[Tensor, Tensor]):
    """For each parameter, the sum of this rank's shards of the micro-batches' gradients."""

    def add(self, parameter: Tensor, shard: Tensor) -> None:
        """It may write to `shard` later. Sums are in float32 at least, or they would drift."""
        if parameter in self:
            shard = self[parameter].to(torch.promote_types(shard.dtype, torch.float32)).add_(shard)
        self[parameter] = shard


class RefusingShards(TorchFunctionMode):
    """In here, no tensor may be computed from one that `is_shard`. Its attributes may be read.

    The loss's graph would not show a frozen or a detached parameter, so its calls are watched.
    """

    def __init__(self, is_shard: Callable[[Tensor], bool], message: str) -> None:
        super().__init__()
        self._is_shard, self._message = is_shard, message

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        items = _tree.flatten((args, kwargs)).items
        if not any(isinstance(item, Tensor) and self._is_shard(item) for item in items):
            return func(*args, **kwargs or {})
        try:
            result = func(*args, **kwargs or {})
        except (RuntimeError, IndexError) as error:  # A shard seldom has a shape that fits.
            raise InexactError(self._message) from error
        if any(isinstance(item, Tensor) for item in _tree.flatten(result).items):
            raise InexactError(self._message)
        return result


class KnownGradients(torch.autograd.Function):
    """A loss of zero whose backward pass reaches every parameter and adds its gradient, unscaled.

    It empties the list of gradients, so that each can be freed once it has been reduced.
    """

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, *gradients


def refuse_any(cases: Mapping[str, Any], wrapper: str, remedy: str) -> None:
    for case, applies in cases.items():
        if applies:
            raise InexactError(
                f"Under {wrapper}, replays cannot be combined with {case}. Leave that out{remedy}."
            )


def outermost(modules: list[Any]) -> list[Any]:
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if module not in inner]


def common_group(groups: list[Any]) -> Any:
    """The first of the towers' process groups, which must all have the same ranks."""
    for group in groups:
        if group is not groups[0] and set(members(group)) != set(members(groups[0])):
            raise InexactError(
                f"One wrapper averages over ranks {members(groups[0])} and another over ranks "
                f"{members(group)}, so no set of ranks holds the batch. Wrap all towers over the "
                "same data-parallel group."
            )
    return groups[0]
