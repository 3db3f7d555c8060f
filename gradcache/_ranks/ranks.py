"""A step on several ranks.

The gradient is the mean of the ranks' gradients. Wrappers are suspended while the micro-batches
run, and that mean is taken once all ranks are known to have succeeded.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from gradcache._ranks import averaging
from gradcache._ranks.communicator import Communicator, is_alone
from gradcache._ranks.span import Span
from gradcache._ranks.wrapper import Wrapper
from gradcache._state.gradients import Gradients
from gradcache._tensors import is_distributed, is_freed


class Ranks:
    """The wrappers that a step reaches, and the ranks that take part in it. Often there are none.

    `weights` are those that the model and the loss hold, which every rank finds in the same order.
    """

    def __init__(self, wrappers: list[Wrapper], span: Span | None, weights: list[Tensor]) -> None:
        self.wrappers, self.span, self._weights = wrappers, span or Span(), set(weights)
        self._lockstep = [wrapper for wrapper in wrappers if wrapper.in_lockstep]
        self.in_lockstep = bool(self._lockstep)
        self._is_alone = is_alone()
        # Messages go through the current device, which a script may have left at 0.
        kind = self.communicator.device.type if self.communicator else "cpu"
        self._device_index = next((x.device.index for x in weights if x.device.type == kind), None)

    @property
    def communicator(self) -> Communicator | None:
        return self.span.communicator

    def owns(self, leaf: Tensor) -> bool:
        return any(wrapper.owns(leaf) for wrapper in self.wrappers)

    def shards(self, leaf: Tensor) -> bool:
        return any(wrapper.is_sharded and wrapper.owns(leaf) for wrapper in self.wrappers)

    def is_stranger(self, leaf: Tensor) -> bool:
        """Whether it may be an activation on which a forward has called `requires_grad_`."""
        return not (isinstance(leaf, nn.Parameter) or leaf in self._weights)

    def stored(self, leaf: Tensor) -> Tensor:
        return next((each.stored(leaf) for each in self.wrappers if each.owns(leaf)), leaf)

    def sums_itself(self, leaf: Tensor) -> bool:
        return any(wrapper.takes_each_gradient and wrapper.owns(leaf) for wrapper in self.wrappers)

    def meet(self, place: str, *numbers: int) -> list[list[int]]:
        """Wait for all ranks, and return each one's numbers. Raises if any rank has failed."""
        return self.communicator.meet(place, *numbers) if self.communicator else [list(numbers)]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in here is raised by the other ranks too, at their next `meet`."""
        with torch.accelerator.device_index(self._device_index):
            try:
                yield
            except BaseException:
                # The ranks are looked up only now, because the loss may have brought them.
                with self.communicator.sharing_errors() if self.communicator else nullcontext():
                    raise

    @contextmanager
    def all_or_none(self, work: str) -> Iterator[None]:
        """No rank gets past this block unless all have come through it."""
        with self.sharing_errors():
            yield
            self.meet(f"the end of {work}")

    @contextmanager
    def preparing_wrappers(self) -> Iterator[None]:
        with ExitStack() as on_error, self.sharing_errors():
            if any(wrapper.is_sharded for wrapper in self.wrappers):
                self.meet("the start of the step")  # Gathering parameters needs all ranks.
            for wrapper in self.wrappers:
                on_error.callback(wrapper.release)
                wrapper.prepare()
                if self.communicator:
                    wrapper.synchronize(self.communicator)
            yield
            on_error.pop_all()

    @contextmanager
    def suspending_wrappers(self) -> Iterator[None]:
        with torch.accelerator.device_index(self._device_index), ExitStack() as stack:
            stack.enter_context(self.span.applied())
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.suspended())
            yield

    @contextmanager
    def watching_loss(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.watching_loss())
            yield

    def before_forward(self) -> None:
        if self.in_lockstep:
            self._meet_for_forward(has_work=True)

    def others_have_work(self) -> bool:
        """In lockstep, for a rank that has no call left: whether it must make one all the same."""
        return self.in_lockstep and self._meet_for_forward(has_work=False)

    def come_to_rest(self) -> None:
        """Have the wrappers forget a forward that got no backward. This does not communicate."""
        for wrapper in self._lockstep:
            wrapper.before_forward()

    def _meet_for_forward(self, has_work: bool) -> bool:
        self.come_to_rest()
        return any(row[0] for row in self.meet("a forward", has_work))

    def before_backward(self) -> None:
        if self.in_lockstep:
            self.meet("a backward")
        for wrapper in self._lockstep:
            wrapper.before_backward()

    def reduce(self, leaves: list[Tensor], gradients: Gradients) -> None:
        """Average the gradients of a `step`, unless the user has switched that off."""
        leaves = self._replicated(leaves)
        syncs = not self._is_alone and all(wrapper.syncs for wrapper in self.wrappers)
        unused = averaging.align(self.communicator, leaves, self._weights) if syncs else []
        for wrapper in self.wrappers:
            wrapper.after_backward()
            if syncs:
                wrapper.reduce(gradients)
        for leaf in (leaf for leaf in unused if not self.owns(leaf)):
            leaf.grad = None  # A wrapper leaves zeros, and weight decay would act on those.
        if syncs:
            self._average_the_rest(leaves, False, gradients.held_back(leaves))

    def reduce_the_rest(self, leaves: list[Tensor], is_spent: bool = False) -> list[Tensor]:
        """For `cached_loss`: average what the wrappers will not. Returns what no rank has used."""
        leaves = self._replicated(leaves)
        unused = averaging.align(self.communicator, leaves, self._weights)
        self._average_the_rest(leaves, is_spent, [])
        return unused

    def _replicated(self, leaves: list[Tensor]) -> list[Tensor]:
        if not (self.communicator or self.wrappers):
            return []
        wholes = (x for x in leaves if not (self.shards(x) or is_distributed(x) or is_freed(x)))
        # A leaf that a forward makes is new in each call, so no replay has given it a gradient.
        leaves = [x for x in wholes if x.numel() and not (x.grad is None and self.is_stranger(x))]
        ignored = [x for x in leaves if any(wrapper.ignores(x) for wrapper in self.wrappers)]
        for wrapper in self.wrappers:  # What one wrapper ignores, another may reduce.
            ignored = ignored and wrapper.not_reduced(ignored, False)
        own = set(ignored)
        return [leaf for leaf in leaves if leaf not in own]

    def _average_the_rest(self, leaves: list[Tensor], is_spent: bool, more: list[Tensor]) -> None:
        for wrapper in self.wrappers:
            leaves = wrapper.not_reduced(leaves, is_spent)
        averaging.average(self.communicator, [x.grad for x in leaves if x.grad is not None] + more)
