"""The room that one tower's activations may take, and what the user is told before they do."""

import errno
from typing import NamedTuple

from gradcache._batchnorm.intercept import Sites
from gradcache._encoder import Encoder
from gradcache._errors import StorageError, warn_once
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._memory.stash import Stash, in_units

WORTH_A_WARNING = 2**30  # Bytes off the device.
OR_MICRO = 'or pass batch_norm="micro" if a micro-batch is large enough for statistics of its own'

# Rough prices of one byte, in arithmetic operations. They only rank ways to the same result.
_TOUCH, _BUS, _FILE = 10, 2000, 8000  # On an accelerator.
_CPU_TOUCH, _CPU_FILE = 4, 30


class Tier(NamedTuple):
    """A place for the stash."""

    room: int  # Bytes, here and in the nearer places together.
    price: int  # Of moving one byte between here and the device.


class Allowance:
    """`memory` bytes of the device, and one part in `towers_left` of the stash's room elsewhere.

    The room elsewhere is `most` bytes, if that is less.
    """

    def __init__(
        self,
        encoder: Encoder,
        sites: Sites,
        stash: Stash,
        kept: KeptGraphs,
        memory: int,
        towers_left: int,
        most: int | None,
    ) -> None:
        self.stash, self._model, self._sites, self._kept = stash, encoder.model, sites, kept
        self._has_bus = encoder.device_type not in ("cpu", "mps")
        self.touch_price = _TOUCH if self._has_bus else _CPU_TOUCH
        self._memory = memory
        self._elsewhere = stash.room() // towers_left
        self._elsewhere = self._elsewhere if most is None else min(self._elsewhere, most)
        self._host = min(stash.host_room() // towers_left, self._elsewhere)
        self._taken = 0  # Of `memory`.

    def __enter__(self) -> "Allowance":
        """Other towers' graphs make way, until it is known how much the stash takes."""
        self._kept.set_aside(self._memory)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self.stash.allow_on_device(-self._taken)
            self._taken = 0
        self._kept.set_aside(self._taken - self._memory)

    def tiers(self, graph: int) -> list[Tier]:
        """The device, the host and the disk. One micro-batch's `graph` needs its room first."""
        device = max(self._memory - graph, 0)
        return [
            Tier(device, 0),
            Tier(device + self._host, _BUS if self._has_bus else 0),
            Tier(device + self._elsewhere, _FILE if self._has_bus else _CPU_FILE),
        ]

    def fits(self, need: int, graph: int) -> bool:
        return need <= self.tiers(graph)[-1].room

    def claim(self, need: int, graph: int, is_least: bool = False) -> int:
        """Say what the stash will take, and allow it. Returns what is left of `memory`.

        A claim that `is_least` will be followed by a larger one, which replaces it.
        """
        on_device = min(need, self.tiers(graph)[0].room)
        if not self.fits(need, graph):
            raise StorageError(
                errno.ENOSPC,
                f"Exact BatchNorm needs room for at least {in_units(need)} of activations, and has "
                f"{in_units(on_device + self._elsewhere)}. Nothing was changed. Pass `offload=` a "
                f"directory on a larger disk than {self.stash.directory!r}, give it more device "
                f"memory with `memory=`, use a smaller batch, {OR_MICRO}.",
            )
        self._announce(need - on_device, is_least)
        self.stash.expect(0 if is_least else need - on_device)
        taken = self.tiers(graph)[0].room if is_least else on_device
        self.stash.allow_on_device(taken - self._taken)
        self._taken = taken
        return self._memory - on_device

    def _announce(self, size: int, is_least: bool) -> None:
        """Warn, once, if these bytes off the device are many or go to a disk unasked."""
        spills = size > self._host
        if size <= WORTH_A_WARNING and not (spills and self.stash.is_automatic):
            return
        place = f"a file in {self.stash.directory!r}" if spills else "host memory"
        warn_once(
            (self._model, "stash in a file" if spills else "stash"),
            f"Exact BatchNorm will keep {'at least ' * is_least}{in_units(size)} of activations in "
            f"{'host memory and ' * (spills and self._host > 0)}{place} during each step. The "
            f"largest BatchNorm input is that of {self._sites.describe_largest()}. They stay on "
            f"the device only as far as its free memory and `memory=` allow. Use a smaller batch, "
            f"{OR_MICRO}.",
        )
