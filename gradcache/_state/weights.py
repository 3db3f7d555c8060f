"""Notices writes to weights without holding a copy of them.

Version counters miss writes through `.data` and by fused optimizers, so each weight's L1 norm is
compared too.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from gradcache._cache.checks import fetch
from gradcache._model.graphs import is_freed


class Norms:
    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        self._before = _norms(weights)
        self._threads = torch.get_num_threads()

    def add(self, weights: Iterable[Tensor]) -> None:
        self._before |= _norms(weight for weight in weights if weight not in self._before)

    def changed(self, beyond_rounding: bool = False) -> list[Tensor]:
        """The weights that differ now. This waits for the device, if there are any to compare."""
        if torch.get_num_threads() != self._threads:  # The sums would round otherwise.
            return []
        after = _norms(self._before)
        values = fetch([*after.values(), *(self._before[weight] for weight in after)])
        return [
            weight
            for weight, now, then in zip(after, values, values[len(after) :], strict=False)
            if abs(now - then) > beyond_rounding * _rounding(weight.dtype) * then
        ]


def _rounding(dtype: torch.dtype) -> float:
    """What normalising a weight a second time may change."""
    return torch.finfo(dtype).eps * (16 if dtype.itemsize >= 4 else 1)


def _norms(weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    kinds: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = defaultdict(dict)
    for weight in weights:
        local = getattr(weight, "_local_tensor", weight).detach()  # Of a sharded one.
        if _is_readable(local):
            kinds[local.device, torch.promote_types(local.dtype, torch.float32)][weight] = local
    return {
        weight: norm
        for (_, dtype), members in kinds.items()
        for weight, norm in zip(
            members, torch._foreach_norm(list(members.values()), 1, dtype), strict=True
        )
    }


def _is_readable(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or is_freed(tensor))
    )
