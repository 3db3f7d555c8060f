"""Notices writes to weights without holding a copy of them."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from gradcache._compat import local_part, norms, version
from gradcache._tensors import fetch, is_freed, is_plain

_SAMPLE = 1024  # The elements that stand for a weight which is not read in full.


class WeightWatch:
    """Watches the version counters of all weights, and the values of those that it is asked to.

    Version counters miss writes through `.data` and by fused optimizers.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self._versions = {weight: version(weight) for weight in weights}
        self._checksums: dict[bool, dict[Tensor, Tensor]] = {True: {}, False: {}}  # By `in_full`.
        self._threads = torch.get_num_threads()
        self._moved: list[Tensor] = []

    def written(self) -> list[Tensor]:
        """The weights that are known to have been written to. This does not wait for the device."""
        return [*{*self._moved, *(x for x, seen in self._versions.items() if version(x) != seen)}]

    def watch_values(self, weights: Iterable[Tensor], in_full: bool = True) -> None:
        """A sample is enough for a change to all of a weight, such as a momentum update."""
        known = self._checksums[in_full]
        known |= checksums((weight for weight in weights if weight not in known), in_full)

    def is_watched(self, weight: Tensor) -> bool:
        return any(weight in known for known in self._checksums.values())

    def changed_values(self) -> list[Tensor]:
        """The watched weights that differ now, and count as `written` from now on.

        This waits for the device, if there are any.
        """
        if torch.get_num_threads() != self._threads:  # The sums would round otherwise.
            return []
        pairs = [
            (weight, (now - known[weight]).nan_to_num())
            for in_full, known in self._checksums.items()
            for weight, now in checksums(known, in_full).items()
        ]
        changes = zip(pairs, fetch([change for _, change in pairs]), strict=True)
        self._moved = [weight for (weight, _), change in changes if change]
        return self._moved


def checksums(tensors: Iterable[Tensor], in_full: bool = True) -> dict[Tensor, Tensor]:
    """The L1 norm of each tensor that can be read, or of a sample from its middle."""
    kinds: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if is_plain(local := local_part(tensor)) and not (local.is_meta or is_freed(local)):
            local = local if in_full else _sample(local)
            if not local.is_floating_point() or local.itemsize < 2:
                local = local.abs() if local.is_complex() else local.float()
            kinds[local.device, torch.promote_types(local.dtype, torch.float32)][tensor] = local
    return {
        tensor: norm
        for (_, dtype), members in kinds.items()
        for tensor, norm in zip(members, norms(list(members.values()), 1, dtype), strict=True)
    }


def _sample(values: Tensor) -> Tensor:
    """Neighbours in memory, so that one kernel takes the norms of all samples."""
    if values.numel() <= _SAMPLE or 0 in values.stride():
        return values
    order = sorted(range(values.dim()), key=values.stride, reverse=True)
    if not (values := values.permute(order)).is_contiguous():
        return values
    return values.view(-1).narrow(0, (values.numel() - _SAMPLE) // 2, _SAMPLE)
