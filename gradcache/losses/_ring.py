"""Rows passed from each rank to the next, so that none holds more than a few ranks' at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from gradcache._distributed.collectives import Communicator

Message = dict[str, Tensor]  # Tensors with one row for each of a rank's candidates.


def circulate(
    group: Communicator | None,
    counts: Sequence[int],
    message: Message,
    visit: Callable[[int, Message, Tensor | None], None],
    total: Tensor | None = None,
    *,
    in_logs: bool = False,
    hops: int | None = None,
) -> None:
    """Call `visit(owner, message, answer)` for this rank's message, then for `hops` others.

    `counts` is each rank's number of rows. `visit` adds what it finds out about the rows to
    `answer`, which follows the message and ends up in its owner's `total`; `in_logs`, the sums are
    log-sum-exps. The next message is under way meanwhile.
    """
    if group is None:
        return visit(0, message, total)
    hops = group.size - 1 if hops is None else hops
    device = next(iter(message.values())).device
    is_staged = f"{device.type}:gloo" in dist.get_backend_config(group.group)  # It sends from RAM.

    def buffer(like: Tensor) -> Tensor:
        return like.new_empty(max(counts), *like.shape[1:], device="cpu" if is_staged else device)

    def send(leaving: list[Tensor], arriving: list[Tensor], owner: int, step: int) -> list[Any]:
        """Every rank sends `step` ranks ahead. Transfers pair up by order, as NCCL requires."""
        ways = (dist.isend, leaving, owner, step), (dist.irecv, arriving, owner - step, -step)
        operations = [
            dist.P2POp(call, rows, group=group.group, group_peer=(group.rank + peer) % group.size)
            for call, buffers, whose, peer in ways
            for x in buffers
            if (rows := x[: counts[whose % group.size]]).numel()
        ]
        with group.communicating():
            return dist.batch_isend_irecv(operations) if operations else []

    def wait(transfers: list[Any]) -> None:
        with group.communicating():
            for transfer in transfers:
                transfer.wait()

    held, coming = ([buffer(x) for x in message.values()] for _ in range(2))
    for x, own in zip(held, message.values(), strict=True):
        x[: len(own)] = own
    blank = -torch.inf if in_logs else 0
    answers = [] if total is None else [buffer(total).fill_(blank), buffer(total)]
    group.gather_status("a loss's ring")

    failure = None
    for hop in range(hops + 1):
        owner = (group.rank - hop) % group.size
        transfers, rows = send(held, coming, owner, 1) if hop < hops else [], counts[owner]
        try:
            answer = answers[0][:rows].to(device) if answers and hop else total
            if failure is None:
                visitor = {name: x[:rows].to(device) for name, x in zip(message, held, strict=True)}
                visit(owner, visitor, answer)
            if answer is not None and hop:
                answers[0][:rows] = answer
        except Exception as error:  # The others wait for messages, so keep passing them on.
            failure = error
        wait(transfers)
        held, coming = coming, held
        if answers and hop:  # After the last hop, the answer goes back to its owner.
            wait(send(answers[:1], answers[1:], owner, 1 if hop < hops else -hops))
            answers.reverse()
    if failure is not None:
        raise failure
    if total is not None:
        add = torch.logaddexp if in_logs else torch.add
        add(total, answers[0][: len(total)].to(device), out=total)
    group.gather_status("the end of a loss's ring")
