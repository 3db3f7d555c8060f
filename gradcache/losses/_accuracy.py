"""In-batch accuracy, counted while a loss is called and returned beside it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._distributed.collectives import Communicator
from gradcache._errors import UsageError
from gradcache.losses._masked import masked_max
from gradcache.losses._pairs import Pairs


@dataclass
class Tally:
    """Which of this rank's anchors were right, over all of one call's uses of `contrast`."""

    loss: nn.Module
    hits: list[Tensor] = field(default_factory=list)


_tally: ContextVar[Tally | None] = ContextVar("tally", default=None)


def open_tally(loss: nn.Module) -> Tally | None:
    """The tally of the call of `loss` that is under way, if that call reports its accuracy."""
    tally = _tally.get()
    return tally if tally is not None and tally.loss is loss else None


def hits(scores: Tensor, pairs: Pairs, candidates: int) -> Tensor:
    """`[rows]`, true where a positive beats every negative in the first `candidates` columns.

    A tie is a miss, or a model that gives every sample one embedding would always be right.
    """
    scores = scores.detach()[:, :candidates]
    best_positive = masked_max(scores, pairs.positive[:, :candidates])
    return best_positive > masked_max(scores, pairs.negative[:, :candidates])


def with_accuracy(
    loss: nn.Module,
    group: Communicator | None,
    call: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The result of `call`, and the share of all ranks' anchors that were right in it."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(with_accuracy)(loss, group, call, *args, **kwargs)
    tally = Tally(loss)
    token = _tally.set(tally)
    try:
        value = call(*args, **kwargs)
    finally:
        _tally.reset(token)
    if not tally.hits or not isinstance(value, Tensor):
        raise UsageError(
            f"`accuracy=True` needs {type(loss).__name__}.forward to call `self.contrast`, which "
            "counts the accuracy, and to return one tensor. Do both, or leave the option out."
        )
    own = torch.cat(tally.hits)
    right, anchors = own.sum(), len(own)
    if group is not None:
        counts = group.gather_status("the accuracy", int(right), anchors)
        right, anchors = right.fill_(sum(n for n, _ in counts)), sum(n for _, n in counts)
    dtype = torch.promote_types(value.dtype, torch.float32)
    return value, {"accuracy": right.to(dtype) / max(anchors, 1)}
