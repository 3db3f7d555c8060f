"""A step on several ranks.

The gradient is the mean of the ranks' gradients. Wrappers are suspended while the micro-batches
run, and that mean is taken once all ranks are known to have succeeded.
"""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from gradcache._distributed.collectives import Communicator, StepGroup, is_alone
from gradcache._distributed.wrapper import Wrapper
from gradcache._errors import InexactError
from gradcache._graphs import GraphInfo
from gradcache._state.gradients import Gradients
from gradcache._tensors import is_distributed, is_freed

_BUCKET = 2**24  # Elements sent at once.


class Ranks:
    """The wrappers that a step reaches, and the ranks that take part in it. Often there are none.

    `weights` are those that the model and the loss hold, which every rank finds in the same order.
    """

    def __init__(
        self, wrappers: list[Wrapper], group: StepGroup | None, weights: list[Tensor]
    ) -> None:
        self.wrappers, self.group, self._weights = wrappers, group or StepGroup(), set(weights)
        self._lockstep = [wrapper for wrapper in wrappers if wrapper.in_lockstep]
        self.in_lockstep = bool(self._lockstep)
        self._is_alone = is_alone()
        # Messages go through the current device, which a script may have left at 0.
        kind = self.communicator.device.type if self.communicator else "cpu"
        self._device_index = next((x.device.index for x in weights if x.device.type == kind), None)

    @property
    def communicator(self) -> Communicator | None:
        return self.group.communicator

    def owns(self, leaf: Tensor) -> bool:
        return any(wrapper.owns(leaf) for wrapper in self.wrappers)

    def shards(self, leaf: Tensor) -> bool:
        return any(wrapper.is_sharded and wrapper.owns(leaf) for wrapper in self.wrappers)

    def is_unregistered(self, leaf: Tensor) -> bool:
        """Whether it may be an activation on which a forward has called `requires_grad_`."""
        return not (isinstance(leaf, nn.Parameter) or leaf in self._weights)

    def stored(self, leaf: Tensor) -> Tensor:
        """The tensor that holds this rank's values between calls. ZeRO-3 keeps those apart."""
        return getattr(leaf, "ds_tensor", leaf)

    def sums_itself(self, leaf: Tensor) -> bool:
        return any(wrapper.takes_each_gradient and wrapper.owns(leaf) for wrapper in self.wrappers)

    def gather_status(self, place: str, *numbers: int) -> list[list[int]]:
        """Wait for all ranks, and return each one's numbers. Raises if any rank has failed."""
        group = self.communicator
        return group.gather_status(place, *numbers) if group else [list(numbers)]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in here is raised by the other ranks too, with their next status."""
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
            self.gather_status(f"the end of {work}")

    @contextmanager
    def preparing_wrappers(self) -> Iterator[None]:
        with ExitStack() as on_error, self.sharing_errors():
            if any(wrapper.is_sharded for wrapper in self.wrappers):
                self.gather_status("the start of the step")  # Gathering parameters needs all ranks.
            for wrapper in self.wrappers:
                on_error.callback(wrapper.release)
                wrapper.prepare(self.communicator)
            yield
            on_error.pop_all()

    @contextmanager
    def suspending_wrappers(self) -> Iterator[None]:
        with torch.accelerator.device_index(self._device_index), ExitStack() as stack:
            stack.enter_context(self.group.applied())
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.suspended())
            yield

    @contextmanager
    def watching_loss(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.before_loss())
            yield

    def before_forward(self) -> None:
        if self.in_lockstep:
            self._any_has_work(has_work=True)

    def others_have_work(self) -> bool:
        """In lockstep, for a rank that has no call left: whether it must make one all the same."""
        return self.in_lockstep and self._any_has_work(has_work=False)

    def come_to_rest(self) -> None:
        """Have the wrappers forget a forward that got no backward. This does not communicate."""
        for wrapper in self._lockstep:
            wrapper.before_forward()

    def _any_has_work(self, has_work: bool) -> bool:
        self.come_to_rest()
        return any(row[0] for row in self.gather_status("a forward", has_work))

    def before_backward(self) -> None:
        if self.in_lockstep:
            self.gather_status("a backward")
        for wrapper in self._lockstep:
            wrapper.before_backward()

    def check_deferral(self, graph_info: GraphInfo) -> None:
        """Refuse a model whose replay cannot run inside the user's backward pass."""
        if graph_info.has_reentrant_checkpoint and any(
            w.watches_accumulators for w in self.wrappers
        ):
            raise InexactError(
                "Under DDP, `cached_loss` cannot replay reentrant activation checkpointing. Pass "
                "use_reentrant=False to the checkpoints, or use `step`."
            )

    def reduce(self, leaves: list[Tensor], gradients: Gradients) -> None:
        """Average the gradients of a `step`, unless the user has switched that off."""
        if self._is_alone:
            return
        leaves, syncs = self._replicated(leaves), all(wrapper.syncs for wrapper in self.wrappers)
        unused = self._align(leaves) if syncs else []
        for wrapper in self.wrappers:
            wrapper.after_backward(gradients if syncs else None)
        for leaf in (leaf for leaf in unused if not self.owns(leaf)):
            leaf.grad = None  # A wrapper leaves zeros, and weight decay would act on those.
        if syncs and self.communicator:
            grads = [leaf.grad for leaf in leaves if not self._is_reduced(leaf)]
            _average(self.communicator, [*grads, *gradients.held_back(leaves)])

    def reduce_the_rest(self, leaves: list[Tensor], is_spent: bool = False) -> list[Tensor]:
        """For `cached_loss`: average what the wrappers will not. Returns what no rank has used."""
        unused = self._align(leaves := self._replicated(leaves))
        if self.communicator:
            _average(
                self.communicator, [x.grad for x in leaves if not self._is_reduced(x, is_spent)]
            )
        return unused

    def _is_reduced(self, leaf: Tensor, is_spent: bool = False) -> bool:
        """Whether a wrapper averages this leaf. `Wrapper.before_replay` explains `is_spent`."""
        return self.owns(leaf) or (not is_spent and any(leaf in w.bucketed for w in self.wrappers))

    def _replicated(self, leaves: list[Tensor]) -> list[Tensor]:
        """Those of which every rank holds a copy."""
        if not (self.communicator or self.wrappers):
            return []
        wholes = (x for x in leaves if not (self.shards(x) or is_distributed(x) or is_freed(x)))
        # A leaf that a forward makes is new in each call, so no replay has given it a gradient.
        kept = (x for x in wholes if x.numel() and not (x.grad is None and self.is_unregistered(x)))
        # What one wrapper ignores, another may reduce.
        ignored = {x for w in self.wrappers for x in w.ignored if not self._is_reduced(x)}
        return [leaf for leaf in kept if leaf not in ignored]

    def _align(self, leaves: list[Tensor]) -> list[Tensor]:
        """Give zeros to the leaves that only other ranks have used. Returns those that none has."""
        group = self.communicator
        # 0 for no gradient, 1 for a dense one, and more than all ranks' 1s for a sparse one.
        sparse = 1 + (group.size if group else 1)
        kinds = [0 if x.grad is None else sparse if x.grad.is_sparse else 1 for x in leaves]
        if group is not None:
            _require_the_same(group, leaves, [x for x in leaves if x not in self._weights])
            kinds = group.sum_(torch.tensor([*kinds, 0], device=group.device)).tolist()[:-1]
        for leaf, kind in zip(leaves, kinds, strict=True):
            if kind and leaf.grad is None:
                zeros = torch.zeros_like(leaf)
                leaf.grad = zeros.to_sparse(1) if kind >= sparse else zeros
        return [leaf for leaf, kind in zip(leaves, kinds, strict=True) if not kind]


def _require_the_same(group: Communicator, leaves: list[Tensor], unordered: list[Tensor]) -> None:
    """The `unordered` leaves were found in a graph, so their first values must identify them."""
    values = [x.detach().to_dense().flatten()[:8].tolist() for x in unordered]
    numbers = len(leaves), sum(x.numel() for x in leaves), zlib.crc32(repr(values).encode())
    rows = group.gather_status("the gradients' average", *numbers)
    sizes = [row[:2] for row in rows]
    if any(size != sizes[0] for size in sizes):
        raise group.known(
            InexactError(
                "The ranks train different parameters, so their gradients cannot be averaged: "
                f"(tensors, elements) are {sizes}. Build the same model and loss on all."
            )
        )
    if any(row != rows[0] for row in rows):
        raise group.known(
            InexactError(
                "Parameters outside the model and the loss differ between the ranks, or are "
                "used in different orders. Make them attributes of the model, or of a module "
                "that `forward` or `loss_fn` names, and start them from the same values."
            )
        )


def _average(group: Communicator, grads: list[Tensor | None]) -> None:
    """Replace each gradient with its mean over the ranks. Small dense ones travel together."""
    dense = []
    for grad in (grad for grad in grads if grad is not None):
        if grad.is_sparse:
            grad.copy_((group.sum_(grad.to_dense()) / group.size).to_sparse(grad.sparse_dim()))
        else:
            dense.append(grad)
    starts = dict(zip(dense, accumulate(map(torch.numel, dense), initial=0), strict=False))
    for _, run in groupby(dense, lambda x: (starts[x] // _BUCKET, x.dtype, x.device.type)):
        device = group.device_for((bucket := list(run))[0])
        flat = group.sum_(torch.cat([x.flatten().to(device) for x in bucket]).div_(group.size))
        for grad, mean in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            grad.copy_(mean.view(grad.shape))
