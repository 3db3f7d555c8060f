"""Adds up the gradients of 16-bit weights in float32.

A 16-bit `.grad` rounds at every addition, so its error grows with the number of micro-batches.
Here it only ever holds a few micro-batches' shares, which are then moved into a float32 total.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from gradcache._errors import OutOfMemoryError
from gradcache._memory.room import memory_room, unreserved_bytes
from gradcache._torch.tensors import local_part, version

_SHORT = 8  # Up to this many backward passes, a 16-bit sum is about as good as plain training's.
_PERIOD_ON_DEVICE = 4  # Backward passes between two moves into the totals.
_PERIOD_ON_HOST = 16  # Longer, because each move crosses the bus.


class WideSums:
    """The float32 totals of one step. They are on the device if they fit, else on the host."""

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        self._leaves = [leaf for leaf in leaves if leaf.dtype in (torch.float16, torch.bfloat16)]
        self._totals: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}  # Of each gradient, as it was last emptied.
        self._passes = 0
        self._period = _PERIOD_ON_DEVICE
        self._on_host = False

    def before_backward(self) -> None:
        if not self._leaves:
            return
        if self._passes == _SHORT:
            self._choose_place()
        if self._passes >= _SHORT and (self._passes - _SHORT) % self._period == 0:
            for leaf in self._leaves:
                self._move(leaf)
        self._passes += 1

    def finish(self) -> None:
        """Round each total into `.grad`, once."""
        while self._totals:
            leaf, total = self._totals.popitem()
            if (grad := _local_gradient(leaf)) is not None:
                grad.copy_(total.add_(grad.to(total.device)))

    def _choose_place(self) -> None:
        sizes: Counter[torch.device] = Counter()
        for local in map(local_part, self._leaves):
            sizes[local.device] += 4 * local.numel()
        if all(size <= unreserved_bytes(device) for device, size in sizes.items()):
            return
        self._on_host, self._period = True, _PERIOD_ON_HOST
        if sum(sizes.values()) > memory_room():
            raise OutOfMemoryError(
                "There is no room, on the device or the host, for a float32 copy of the 16-bit "
                "gradients, and in 16 bits their sum would drift. Free some host memory, or use "
                f"at most {_SHORT} micro-batches."
            )

    def _move(self, leaf: Tensor) -> None:
        grad = _local_gradient(leaf)
        if grad is None or version(grad) == self._versions.get(leaf):
            return
        share = grad.cpu() if self._on_host else grad
        if leaf in self._totals:
            self._totals[leaf].add_(share)
        else:
            self._totals[leaf] = share.float()
        # Emptied in place, because it may be a view of a wrapper's bucket.
        self._versions[leaf] = version(grad.zero_())


def _local_gradient(leaf: Tensor) -> Tensor | None:
    """This process's part of a dense gradient."""
    grad = leaf.grad
    return None if grad is None or grad.layout != torch.strided else local_part(grad)
