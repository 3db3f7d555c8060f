"""Rows passed from each rank to the next, so that none holds more than a few ranks' at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from gradcache._distributed.collectives import Communicator

Parcel = dict[str, Tensor]  # Tensors with one row for each of a rank's candidates.
_Message = tuple[Tensor, int, int]  # A buffer, the rank whose rows it holds, and the peer rank.


@dataclass(frozen=True)
class Reply:
    """What the ranks work out for a parcel's owner. It follows the parcel, one hop behind.

    Attributes:
        total: The owner's, updated in place.
        merge: Joins two partial replies, as `merge(x, y, out=x)`.
        blank: The value that merging ignores.
    """

    total: Tensor
    merge: Callable[..., Tensor] = torch.add
    blank: float = 0.0


@dataclass(frozen=True)
class Ring:
    """The ranks in a circle, in which each sends to the next."""

    group: Communicator
    counts: Sequence[int]  # The rows of each rank's parcel.

    def circulate(
        self,
        parcel: Parcel,
        visit: Callable[[int, Parcel, Tensor | None], None],
        reply: Reply | None = None,
        hops: int | None = None,
    ) -> None:
        """Call `visit(owner, parcel, answer)` for this rank's parcel, then for `hops` others.

        `visit` merges what it has to say into `answer`, if a `reply` is wanted. Meanwhile the next
        parcel is under way. Transfers are matched by their order, as NCCL requires.
        """
        group, rank = self.group, self.group.rank
        hops = group.size - 1 if hops is None else hops
        with group.sharing_errors():
            held, coming = ({k: self._buffer(x) for k, x in parcel.items()} for _ in range(2))
            for name, tensor in parcel.items():
                held[name][: len(tensor)] = tensor
            device = next(iter(parcel.values())).device
            if reply is not None:
                answer = reply.total.new_empty(max(self.counts), *reply.total.shape[1:])
                leaving, arriving = self._buffer(answer), self._buffer(answer)
            group.gather_status("a loss's ring")

            failure = None
            for hop in range(hops + 1):
                owner = (rank - hop) % group.size
                sends, receives = [], []
                if hop < hops:
                    sends += [(x, owner, rank + 1) for x in held.values()]
                    receives += [(x, owner - 1, rank - 1) for x in coming.values()]
                if reply is not None and hop > 1:
                    sends.append((leaving, owner + 1, rank + 1))
                    receives.append((arriving, owner, rank - 1))
                transfers = self._start(sends, receives)
                rows = self.counts[owner]
                try:
                    if failure is None:
                        own = None if reply is None else reply.total
                        if reply is not None and hop:
                            own = answer[:rows].fill_(reply.blank)
                        visit(owner, {k: x[:rows].to(device) for k, x in held.items()}, own)
                except Exception as error:  # The others wait for parcels, so keep passing them on.
                    failure = error
                self._finish(transfers)
                held, coming = coming, held
                if reply is not None and hop:
                    leaving[:rows] = answer[:rows]
                    if hop > 1:
                        reply.merge(leaving[:rows], arriving[:rows], out=leaving[:rows])

            if reply is not None:
                homeward = (leaving, rank - hops, rank - hops)
                self._finish(self._start([homeward], [(arriving, rank, rank + hops)]))
                reply.merge(reply.total, arriving[: len(reply.total)].to(device), out=reply.total)
            if failure is not None:
                raise failure
            group.gather_status("the end of a loss's ring")

    def _buffer(self, like: Tensor) -> Tensor:
        # Gloo sends from the host's memory only.
        staged = f"{like.device.type}:gloo" in dist.get_backend_config(self.group.group)
        device = "cpu" if staged else like.device
        return like.new_empty(max(self.counts), *like.shape[1:], device=device)

    def _start(self, sends: list[_Message], receives: list[_Message]) -> list[Any]:
        size = self.group.size
        operations = [
            dist.P2POp(operation, rows, group=self.group.group, group_peer=peer % size)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for buffer, owner, peer in messages
            if (rows := buffer[: self.counts[owner % size]]).numel()
        ]
        with self.group.communicating():
            return dist.batch_isend_irecv(operations) if operations else []

    def _finish(self, transfers: list[Any]) -> None:
        with self.group.communicating():
            for transfer in transfers:
                transfer.wait()
