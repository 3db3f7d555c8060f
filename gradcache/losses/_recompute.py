"""Run a tile without keeping its activations, and again, identically, in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from gradcache._distributed.collectives import Communicator
from gradcache._errors import InexactError
from gradcache._random import Randomness, RandomState


def recomputed(
    tile: Callable[[Tensor], Tensor],
    index: Tensor,
    hooks: nn.Module | None,
    random: Randomness | None,
    group: Communicator | None,
) -> Tensor:
    """`tile(index)`, with gradients for everything it reads, closures included.

    `hooks` is the loss if the tile runs a user's code, which may draw from `random` or keep state.
    If that fails in the backward pass, the other ranks of `group` are told.
    """
    if random is None:
        return checkpoint(tile, index, use_reentrant=False, preserve_rng_state=False)

    start = random.checkpoint()
    first: Tensor | None = None

    def checked(index: Tensor) -> Tensor:
        nonlocal first
        if first is None:
            losses = tile(index)
            first = losses.detach().clone()
            if random.spared & random.moved_since(start):  # By the hooks, or by another thread?
                with torch.no_grad():
                    random.drawn_by(lambda: tile(index))
            return losses
        with nullcontext() if group is None else group.sharing_errors(), _rewound(random, start):
            losses = tile(index)
            _require_same(first, losses.detach(), type(hooks).__name__)
        return losses

    with set_checkpoint_early_stop(False):  # An early stop would skip the comparison.
        return checkpoint(checked, index, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def _rewound(random: Randomness, start: RandomState) -> Iterator[None]:
    current = random.capture()
    random.restore(start)
    try:
        yield
    finally:
        random.restore(current)


def _require_same(first: Tensor, again: Tensor, name: str) -> None:
    # Not bitwise: some GPU reductions add in a different order each time.
    tolerance = 256 * torch.finfo(first.dtype).eps
    size = first.nan_to_num(0, 0, 0).abs().max()
    if ((first - again).abs() > tolerance * size).any():
        raise InexactError(
            f"{name}'s hooks gave other values when a tile was recomputed for the backward pass, "
            "so the gradient would be wrong. Keep `similarity` and `anchor_loss` free of state "
            "that changes before `backward()`, and draw random numbers from torch; or set "
            "`tile_size` to at least the number of anchors, which recomputes nothing."
        )
