"""A process group in which an error on one rank reaches all, and nobody waits for a time-out.

Every run of collectives starts with `gather_status`, whose message always has the same size. A rank
that fails sends that message once, marked as a failure. The others get it as their next status, and
raise too. A rank can only do so while its device works. After a device-side assert it cannot,
unless the group has a back end for the CPU, as "cpu:gloo,cuda:nccl" has.
"""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from gradcache._errors import GradCacheError, InexactError, OutOfMemoryError, is_too_large

_SLOTS = 10  # The numbers that one status can carry.
_FAILED = -1
_KNOWN_IN = "_gradcache_known_in"  # On an error: the groups whose ranks all know of it.
_alone = ContextVar("alone", default=False)
_current: ContextVar["StepGroup | None"] = ContextVar("group", default=None)


class Retry(GradCacheError):
    """Not a failure: all ranks are to try another way. Any real error outranks it."""


@contextmanager
def _setting(variable: ContextVar[Any], value: Any, in_backward: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        # A device's own autograd thread would not see the value when it recomputes a checkpoint.
        with torch.autograd.set_multithreading_enabled(False) if in_backward else nullcontext():
            yield
    finally:
        variable.reset(token)


def alone() -> AbstractContextManager[None]:
    """In here, steps and losses act as if there were no other rank."""
    return _setting(_alone, True, in_backward=True)


def is_alone() -> bool:
    return _alone.get()


def has_other_ranks() -> bool:
    is_started = dist.is_available() and dist.is_initialized()
    return is_started and not is_alone() and dist.get_world_size() > 1


def is_known_to_all(error: BaseException) -> bool:
    """Whether the other ranks are raising this error too, so that it must not be swallowed."""
    return isinstance(error, dist.DistError) or hasattr(error, _KNOWN_IN)


class SpansRanks:
    """The base of a loss that communicates. A step that reaches one involves the same ranks."""

    def _communicator(self) -> "Communicator | None":
        raise NotImplementedError


class Communicator:
    """The ranks of one process group, and the collectives between them."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.size = dist.get_world_size(group)
        self.rank = dist.get_rank(group)

    @staticmethod
    def of(group: Any = None) -> "Communicator | None":
        """`group`, by default all ranks; None if there is only this process."""
        if not has_other_ranks():
            return None
        # A wrapper may use a copy of the world. Statuses pair up only within one group.
        group = dist.group.WORLD if group is None or _are_alike(group, dist.group.WORLD) else group
        return Communicator(group) if dist.get_world_size(group) > 1 else None

    @property
    def device(self) -> torch.device:
        """Where small messages live."""
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or "cpu:" in dist.get_backend_config(self.group):
            return torch.device("cpu")
        current = torch.device(accelerator.type, torch.accelerator.current_device_index())
        return self.group.bound_device_id or current

    def device_for(self, tensor: Tensor) -> torch.device:
        """Where a large message is sent from: its own device, if the group has a back end there."""
        has_backend = f"{tensor.device.type}:" in dist.get_backend_config(self.group)
        is_usable = self.device.type == "cpu" or tensor.device == self.device
        return tensor.device if has_backend and is_usable else self.device

    def gather_status(self, place: str, *numbers: int) -> list[list[int]]:
        """Wait for all ranks, and return each one's numbers. They must all be at this `place`."""
        code = zlib.crc32(place.encode())
        rows = self._exchange([code, *numbers])
        if any(row[0] == _FAILED for row in rows):
            raise self._learn(None)
        if any(row[0] != code for row in rows):
            raise self.known(
                InexactError(
                    f"The ranks are out of step: this one is at {place}, and another is not. All "
                    "must run the same model and loss, and take the same way through them."
                )
            )
        return [row[1 : 1 + len(numbers)] for row in rows]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in here is raised by the other ranks too, with their next status."""
        try:
            yield
        except BaseException as error:
            known_in = getattr(error, _KNOWN_IN, ())
            if isinstance(error, dist.DistError) or any(g is self.group for g in known_in):
                raise
            try:
                self._exchange([_FAILED])
            except RuntimeError:  # The device or the connection is lost. Report what broke it.
                raise self.known(error) from None
            gravest = self._learn(self.known(error))
            if isinstance(error, Retry) and not isinstance(gravest, Retry):
                raise gravest from None
            raise

    def known(self, error: Any) -> Any:
        """Mark an error that all ranks are raising anyway, because they saw the same numbers."""
        setattr(error, _KNOWN_IN, (*getattr(error, _KNOWN_IN, ()), self.group))
        return error

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Each rank's tensor; they have one shape. Gather a status first."""
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        with self.communicating():
            dist.all_gather(parts, tensor.contiguous(), group=self.group)
        return parts

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with self.communicating(), torch.accelerator.device_index(self.device.index):
            dist.all_gather_object(values, value, self.group)
        return values

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor with its sum over the ranks. Gather a status first."""
        with self.communicating():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """If the connection itself fails, there is no point in telling the others through it."""
        try:
            yield
        except BaseException as error:
            self.known(error)
            raise

    def _exchange(self, numbers: list[int]) -> list[list[int]]:
        padded = numbers + [0] * (1 + _SLOTS - len(numbers))
        return torch.stack(self.all_gather(torch.tensor(padded, device=self.device))).tolist()

    def _learn(self, own: BaseException | None) -> GradCacheError:
        """Swap descriptions of what went wrong, and make this rank's copy of the gravest."""
        reports = self.all_gather_object(None if own is None else _report(own))
        failures: list[Any] = [(rank, *report) for rank, report in enumerate(reports) if report]
        rank, kind, message = min(failures, key=lambda failure: issubclass(failure[1], Retry))
        prefix = "" if issubclass(kind, Retry) else f"Rank {rank} failed, so all ranks stopped. "
        return self.known(kind(prefix + message))


class StepGroup:
    """The process group of one step, which its losses must keep within.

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

    def applied(self) -> AbstractContextManager[None]:
        is_narrow = self.replicas is not None and self.replicas.size() < dist.get_world_size()
        return _setting(_current, self, in_backward=is_narrow)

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
        averaged = self.communicator.group if self.communicator else self.replicas
        is_other = self._is_training and averaged is not None and averaged is not asked.group
        if is_other and not set(members(asked.group)) <= set(members(averaged)):
            raise InexactError(
                f"The loss spans ranks {members(asked.group)}, but the gradient is averaged over "
                f"ranks {members(averaged)} only. The others hold copies of these rows, or rows "
                "of another model. Give the loss and `gather` the model's data-parallel group, "
                "which is their default if the model has a wrapper."
            )
        if self.communicator is None:
            self.communicator, self.is_late = asked, True
        # Statuses pair up only within one group, so a copy of the step's is not used.
        return self.communicator if _are_alike(self.communicator.group, asked.group) else asked


def communicator_for(group: Any = None) -> Communicator | None:
    """The ranks of a loss or a `gather` that names this group, or with None that names none."""
    if not has_other_ranks():
        return None
    return Communicator.of(group) if (step := _current.get()) is None else step.admit(group)


def members(group: Any) -> list[int]:
    """A process group's ranks, by their numbers in the whole job."""
    return dist.get_process_group_ranks(group)


def _are_alike(group: Any, other: Any) -> bool:
    return group is other or (
        members(group) == members(other)
        and dist.get_backend_config(group) == dist.get_backend_config(other)
    )


def _report(error: BaseException) -> tuple[type[GradCacheError], str]:
    if isinstance(error, GradCacheError):
        return type(error), str(error)
    kind = OutOfMemoryError if is_too_large(error) else GradCacheError
    return kind, f"{type(error).__name__}: {error}"
