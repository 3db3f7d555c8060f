"""Which ranks a loss spans inside a step: those that hold different rows for the same model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import distributed as dist

from gradcache._errors import InexactError
from gradcache._ranks.communicator import Communicator, has_other_ranks

_current: ContextVar["Span | None"] = ContextVar("span", default=None)


def spanned(group: Any = None) -> Communicator | None:
    """The ranks of a loss or a `gather` that names this group, or with None that names none."""
    if not has_other_ranks():
        return None
    span = _current.get()
    return Communicator.of(group) if span is None else span.admit(group)


def members(group: Any) -> list[int]:
    """A process group's ranks, by their numbers in the whole job."""
    return dist.get_process_group_ranks(group)


class Span:
    """The ranks of one step, which its losses must keep within.

    Args:
        replicas: The group over which the model's wrappers average, if it has any.
        communicator: The ranks that are known to take part. If there are none, the first loss that
            communicates brings its own.
        is_divided: The model's weights are spread over ranks, and no wrapper says which of those
            hold different rows.
    """

    def __init__(
        self,
        replicas: Any = None,
        communicator: Communicator | None = None,
        is_divided: bool = False,
    ) -> None:
        self.replicas, self.communicator, self._is_divided = replicas, communicator, is_divided
        self.is_late = False  # Whether the step had begun before its ranks were known.
        self._is_training = torch.is_grad_enabled()

    @contextmanager
    def applied(self) -> Iterator[None]:
        is_narrow = self.replicas is not None and self.replicas.size() < dist.get_world_size()
        token = _current.set(self)
        try:
            # A device's own autograd thread would not see the span when it recomputes a checkpoint.
            with torch.autograd.set_multithreading_enabled(False) if is_narrow else nullcontext():
                yield
        finally:
            _current.reset(token)

    def admit(self, group: Any) -> Communicator | None:
        """The ranks that a loss gets when it asks for `group`."""
        if group is None and self._is_divided:
            raise InexactError(
                "The model's weights are spread over ranks, as in tensor parallelism, and no "
                "wrapper says which ranks hold different rows. Give the loss `distributed=False` "
                "if all hold the same rows. Otherwise wrap the model over its data-parallel "
                "group, or pass that group as `distributed=` and to `gather`."
            )
        asked = Communicator.of(self.replicas if group is None else group)
        if asked is None or torch.is_grad_enabled() != self._is_training:
            return asked  # What a training step gathers under `no_grad` is only looked at.
        if self._is_training:
            self._refuse_strangers(asked)
        if self.communicator is None:
            self.communicator, self.is_late = asked, True
        # Errors and meetings pair up only within one group, so a copy of the step's is not used.
        return self.communicator if self.communicator.is_like(asked.group) else asked

    def _refuse_strangers(self, asked: Communicator) -> None:
        averaged = self.communicator.group if self.communicator else self.replicas
        if averaged is None or averaged is asked.group:
            return
        if not set(members(asked.group)) <= set(members(averaged)):
            raise InexactError(
                f"The loss spans ranks {members(asked.group)}, but the gradient is averaged over "
                f"ranks {members(averaged)} only. The others hold copies of these rows, or rows "
                "of another model. Give the loss and `gather` the model's data-parallel group, "
                "which is their default if the model has a wrapper."
            )
