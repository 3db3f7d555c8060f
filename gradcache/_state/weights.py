"""Notices writes to weights without holding a copy of them."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradcache._torch.modules import parameter_table
from gradcache._torch.tensors import fetch, is_freed, is_plain, local_part, norms, version


class WeightWatch:
    """Watches the version counters of all weights, and the values of those that it is asked to.

    Version counters miss writes through `.data` and by fused optimizers. An L1 norm stands for a
    weight's values.
    """

    def __init__(self, weights: list[Tensor], modules: Iterable[nn.Module] = ()) -> None:
        self._weights, self._versions = weights, list(map(version, weights))
        self._checksums: dict[Tensor, Tensor] = {}
        self._threads = torch.get_num_threads()
        self._moved: list[Tensor] = []
        # An embedding with `max_norm` rescales each row once, whatever the order of the calls.
        self._capped = {
            parameter_table(m).get("weight") for m in modules if vars(m).get("max_norm")
        }

    def written(self) -> list[Tensor]:
        """The weights that are known to have been written to. This does not wait for the device."""
        versions = zip(self._weights, self._versions, strict=True)
        return [*{*self._moved, *(x for x, before in versions if version(x) != before)}]

    def watch_values(self, weights: Iterable[Tensor]) -> None:
        new = (x for x in weights if x not in self._checksums and x not in self._capped)
        self._checksums |= _checksums(new)

    def changed_values(self, beyond_rounding: bool = False) -> list[Tensor]:
        """The watched weights that differ now. This waits for the device, if there are any."""
        if torch.get_num_threads() != self._threads:  # The sums would round otherwise.
            return []
        after = _checksums(self._checksums)
        values = fetch([*after.values(), *(self._checksums[weight] for weight in after)])
        return [
            weight
            for weight, now, then in zip(after, values, values[len(after) :], strict=False)
            if abs(now - then) > beyond_rounding * _rounding(weight.dtype) * then
        ]

    def find_moved(self) -> list[Tensor]:
        """The watched weights that forwards keep changing. They count as `written` from now on."""
        self._moved = self.changed_values(beyond_rounding=True)
        return self._moved


def _rounding(dtype: torch.dtype) -> float:
    """What normalising a weight a second time may change."""
    return torch.finfo(dtype).eps * (16 if dtype.itemsize >= 4 else 1)


def _checksums(weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    kinds: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = defaultdict(dict)
    for weight in weights:
        local = local_part(weight)
        is_real = local.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        if is_real and is_plain(local) and not (local.is_meta or is_freed(local)):
            kinds[local.device, torch.promote_types(local.dtype, torch.float32)][weight] = local
    return {
        weight: norm
        for (_, dtype), members in kinds.items()
        for weight, norm in zip(members, norms(list(members.values()), 1, dtype), strict=True)
    }
