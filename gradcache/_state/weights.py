"""Notices writes to weights without holding a copy of them."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcache._torch.modules import parameter_table
from gradcache._torch.tensors import fetch, is_freed, is_plain, local_part, norms, version

_SAMPLE = 1024  # The elements that stand for a weight which is not read in full.
_SECOND_READING, _PERIOD = 10, 1000  # The steps that read frozen weights in full, after the first.
_MOST_SITUATIONS = 32

# For each model and situation, how many steps in a row have left the frozen weights alone.
_quiet_steps: WeakKeyDictionary[nn.Module, dict[int, int]] = WeakKeyDictionary()


class _Frozen(NamedTuple):
    """One model's frozen weights, the quiet steps before this one, and where those are counted."""

    weights: list[Tensor]
    steps: int
    counts: dict[int, int]


class WeightWatch:
    """Watches the version counters of all weights, and the values of those that it is asked to.

    Version counters miss writes through `.data` and by fused optimizers. An L1 norm stands for a
    weight's values: that of the whole weight, or of a sample from its middle.
    """

    def __init__(self, weights: list[Tensor], modules: Iterable[nn.Module] = ()) -> None:
        self._weights, self._versions = weights, list(map(version, weights))
        self._checksums: dict[Tensor, Tensor] = {}
        self._sampled: dict[Tensor, int] = {}  # Each one's version when its sample was taken.
        self._frozen: dict[int, _Frozen] = {}  # By situation.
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
        self._checksums |= _checksums(new, self._sampled)

    def watch_samples(self, weights: Iterable[Tensor]) -> None:
        """This notices a change to all of a weight, such as a momentum update or an optimizer's."""
        new = [x for x in weights if x not in self._checksums]
        self._sampled |= {x: version(x) for x in new if x.numel() > _SAMPLE}
        self.watch_values(new)

    def watch_frozen(self, weights: Iterable[Tensor], model: nn.Module) -> None:
        """Watch the weights that a model's graph does not reach, mostly by their samples.

        They are read in full now and then, and in every step after one that wrote to any of them.
        """
        if not (frozen := [x for x in weights if x not in self._capped]):
            return
        modes = (getattr(module, "training", False) for module in model.modules())
        situation = hash((id(model), *map(id, frozen), *modes))
        if situation in self._frozen:  # The model is in two towers.
            return
        counts = _quiet_steps.setdefault(model, {})
        # Until `find_moved` puts the count back, nothing is known, so a failed step starts anew.
        steps = counts.pop(situation, 0)
        self._frozen[situation] = _Frozen(frozen, steps, counts)
        if steps == _SECOND_READING or steps % _PERIOD == 0:
            self.watch_values(frozen)
        else:
            self.watch_samples(frozen)

    def changed_values(self, beyond_rounding: bool = False) -> list[Tensor]:
        """The watched weights that differ now. This waits for the device, if there are any."""
        if torch.get_num_threads() != self._threads:  # The sums would round otherwise.
            return []
        after = _checksums(self._checksums, self._sampled)
        values = fetch([*after.values(), *(self._checksums[weight] for weight in after)])
        return [
            weight
            for weight, now, then in zip(after, values, values[len(after) :], strict=False)
            if abs(now - then) > beyond_rounding * _rounding(weight.dtype) * then
        ]

    def find_moved(self) -> list[Tensor]:
        """The watched weights that forwards keep changing. They count as `written` from now on."""
        self._moved = self.changed_values(beyond_rounding=True)
        # A sample cannot show that a write has left the rest of the weight as it was.
        self._moved += [x for x, before in self._sampled.items() if version(x) != before]
        written = set(self.written() if self._frozen else ())
        for situation, (frozen, steps, counts) in self._frozen.items():
            counts[situation] = steps + 1 if written.isdisjoint(frozen) else 0
            if len(counts) > _MOST_SITUATIONS:
                del counts[next(iter(counts))]
        return self._moved


def _rounding(dtype: torch.dtype) -> float:
    """What normalising a weight a second time may change."""
    return torch.finfo(dtype).eps * (16 if dtype.itemsize >= 4 else 1)


def _sample(values: Tensor) -> Tensor:
    """Neighbours in memory, so that one kernel takes the norms of all samples."""
    if values.numel() <= _SAMPLE or 0 in values.stride():
        return values
    order = sorted(range(values.dim()), key=values.stride, reverse=True)
    if not (values := values.permute(order)).is_contiguous():
        return values
    return values.view(-1).narrow(0, (values.numel() - _SAMPLE) // 2, _SAMPLE)


def _checksums(weights: Iterable[Tensor], sampled: Container[Tensor]) -> dict[Tensor, Tensor]:
    kinds: dict[tuple[torch.device, torch.dtype], dict[Tensor, Tensor]] = defaultdict(dict)
    for weight in weights:
        local = local_part(weight)
        is_real = local.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        if is_real and is_plain(local) and not (local.is_meta or is_freed(local)):
            local = _sample(local) if weight in sampled else local
            kinds[local.device, torch.promote_types(local.dtype, torch.float32)][weight] = local
    return {
        weight: norm
        for (_, dtype), members in kinds.items()
        for weight, norm in zip(members, norms(list(members.values()), 1, dtype), strict=True)
    }
