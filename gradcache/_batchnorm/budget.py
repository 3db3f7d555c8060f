"""The room that one tower's activations may take, and what the user is told before they do."""

from gradcache._batchnorm.intercept import CallTable
from gradcache._batchnorm.plan import CheckpointPlan, Segments
from gradcache._batchnorm.trace import Untraceable
from gradcache._encoder import Encoder
from gradcache._errors import warn_once
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._memory.store import OffloadStore, in_units

WORTH_A_WARNING = 2**30  # Bytes off the device.
OR_MICRO = 'or pass batch_norm="micro" if a micro-batch is large enough for statistics of its own'

Group = tuple[Segments, int]  # A trace, and the number of micro-batches that it serves.


class Budget:
    """`memory` bytes of the device, and one part in `towers_left` of the room elsewhere."""

    def __init__(
        self,
        encoder: Encoder,
        calls: CallTable,
        store: OffloadStore,
        kept: KeptGraphs,
        memory: int,
        towers_left: int,
    ) -> None:
        self.store, self._model, self._calls, self._kept = store, encoder.model, calls, kept
        self._has_bus = encoder.device_type not in ("cpu", "mps")
        self._memory = memory
        self._elsewhere = store.room() // towers_left
        self._host = min(store.host_budget() // towers_left, self._elsewhere)
        self._taken = 0  # Of `memory`.

    def __enter__(self) -> "Budget":
        """Other towers' graphs make way, until it is known how much the offload store takes."""
        self._kept.set_aside(self._memory)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self.store.allow_on_device(-self._taken)
            self._taken = 0
        self._kept.set_aside(self._taken - self._memory)

    def claim(self, groups: list[Group], is_training: bool) -> tuple[list[CheckpointPlan], int]:
        """A plan that fits for each group, and what they leave of `memory`."""
        device = max(self._memory - max(segments.plain_bytes for segments, _ in groups), 0)
        total = sum(segments.boundary_bytes * count for segments, count in groups) or 1
        longest = len(groups[0][0])
        spacings = sorted({round(1.4**n) for n in range(32) if 1.4 ** (n - 1) < longest})
        # Across a bus, one more forward is quicker than a place that is further away.
        rooms = [device, device + self._host] if self._has_bus else []
        choices = [(room, True) for room in (*rooms, device + self._elsewhere) if room]
        for room, stores_spans in (*choices, (device + self._elsewhere, False)):
            for spacing in spacings:
                style = spacing, stores_spans, self._has_bus and (room > device or spacing > 1)
                plans = []
                for segments, _ in groups:
                    plans.append(CheckpointPlan(segments, is_training, *style))
                    if plans[-1].peak * total > room * segments.boundary_bytes:  # Its share.
                        break
                else:
                    need = sum(plan.peak * n for plan, (_, n) in zip(plans, groups, strict=True))
                    self._announce(max(need - device, 0))
                    self.store.expect(max(need - device, 0))
                    self._taken = min(need, device)
                    self.store.allow_on_device(self._taken)
                    return plans, self._memory - self._taken
        raise Untraceable(
            f"its activations do not fit in {in_units(device + self._elsewhere)} (`offload=` can "
            f"name a larger disk than {self.store.directory!r}, and `memory=` more of the device)"
        )

    def _announce(self, size: int) -> None:
        """Warn, once, if these bytes off the device are many or go to a disk unasked."""
        spills = size > self._host
        if size <= WORTH_A_WARNING and not (spills and self.store.is_automatic):
            return
        place = f"a file in {self.store.directory!r}" if spills else "host memory"
        warn_once(
            (self._model, "store in a file" if spills else "store"),
            f"Exact BatchNorm will keep {in_units(size)} of activations in "
            f"{'host memory and ' * (spills and self._host > 0)}{place} during each step. The "
            f"largest BatchNorm input is that of {self._calls.describe_largest()}. They stay on "
            f"the device only as far as its free memory and `memory=` allow. Use a smaller batch, "
            f"{OR_MICRO}.",
        )
