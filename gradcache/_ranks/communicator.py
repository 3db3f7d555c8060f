"""A process group in which an error on one rank reaches all, and nobody waits for a time-out.

Every run of collectives starts with `meet`, whose message always has the same size. A rank that
fails sends that message once, marked as a failure. It pairs with whichever `meet` the others reach
next, and they raise too. A rank can only do so while its device works. After a device-side assert
it cannot, unless the group has a back end for the CPU, as "cpu:gloo,cuda:nccl" has.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from gradcache._errors import GradCacheError, InexactError, OutOfMemoryError, is_too_large

_SLOTS = 10  # The numbers that one `meet` can carry.
_FAILED = -1
_KNOWN_IN = "_gradcache_known_in"  # On an error: the groups whose ranks all know of it.
_alone = ContextVar("alone", default=False)


class Retry(GradCacheError):
    """Not a failure: all ranks are to try another way. Any real error outranks it."""


@contextmanager
def alone() -> Iterator[None]:
    """In here, steps and losses act as if there were no other rank."""
    token = _alone.set(True)
    try:
        # A device's own autograd thread would not see the flag when it recomputes a checkpoint.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _alone.reset(token)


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
        # A wrapper may use a copy of the world. Errors and meetings pair up only within one group.
        group = dist.group.WORLD if group is None or _are_alike(group, dist.group.WORLD) else group
        return Communicator(group) if dist.get_world_size(group) > 1 else None

    def is_like(self, group: Any) -> bool:
        return _are_alike(group, self.group)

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

    def meet(self, place: str, *numbers: int) -> list[list[int]]:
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
        """An error in here is raised by the other ranks too, at their next `meet`."""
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
        """Each rank's tensor; they have one shape. Call `meet` before."""
        parts = [
            torch.empty_like(tensor, memory_format=torch.contiguous_format)
            for _ in range(self.size)
        ]
        with self.communicating():
            dist.all_gather(parts, tensor.contiguous(), group=self.group)
        return parts

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor with its sum over the ranks. Call `meet` before."""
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
        reports: list[Any] = [None] * self.size
        with self.communicating(), torch.accelerator.device_index(self.device.index):
            dist.all_gather_object(reports, None if own is None else _report(own), self.group)
        failures: list[Any] = [(rank, *report) for rank, report in enumerate(reports) if report]
        rank, kind, message = min(failures, key=lambda failure: issubclass(failure[1], Retry))
        prefix = "" if issubclass(kind, Retry) else f"Rank {rank} failed, so all ranks stopped. "
        return self.known(kind(prefix + message))


def _are_alike(group: Any, other: Any) -> bool:
    return group is other or (
        dist.get_process_group_ranks(group) == dist.get_process_group_ranks(other)
        and dist.get_backend_config(group) == dist.get_backend_config(other)
    )


def _report(error: BaseException) -> tuple[type[GradCacheError], str]:
    if isinstance(error, GradCacheError):
        return type(error), str(error)
    kind = OutOfMemoryError if is_too_large(error) else GradCacheError
    return kind, f"{type(error).__name__}: {error}"
