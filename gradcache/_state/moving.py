"""Moves a model's state once for the batch, by the rules that the audit has measured.

State under the rule "order" needs nothing: each micro-batch continues from the last. Under the
other rules, each micro-batch starts from the state that the step found. The ends are then "equal",
as for a momentum encoder, or are averaged by rows, as a running "mean" is.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from gradcache._compat import BatchNorm, batch_counters, is_persistent
from gradcache._state.buffers import Buffers, Slot
from gradcache._state.weights import checksums
from gradcache._tensors import fetch

Rule = Literal["equal", "mean", "order"]


class MovingState:
    """One tower's state in one pass."""

    def __init__(self, modules: list[nn.Module], start: Buffers) -> None:
        self._modules, self._start = modules, start
        self._rules: dict[Slot, Rule] = {}  # Without those that go in order.
        self.forget()

    def follow(self, rules: Mapping[Slot, Rule]) -> None:
        """This may come as late as between the first two calls."""
        self._rules = {slot: rule for slot, rule in rules.items() if rule != "order"}

    def follows(self, rules: Mapping[Slot, Rule]) -> bool:
        return self._rules == {slot: rule for slot, rule in rules.items() if rule != "order"}

    def goes_in_order(self, suspects: Container[Slot]) -> bool:
        """Whether a call may depend on state that the calls before it have left."""
        return any(slot not in self._rules for slot in self._touched(suspects))

    def moved_without_a_rule(self, rules: Container[Slot], suspects: Container[Slot]) -> list[Slot]:
        """Apart from caches, which are not saved and change shape."""
        modules, start, found = self._modules, self._start, []
        for slot in self._touched(suspects):
            now, then = slot.get(modules), start.value(modules, slot)
            is_resized = now is None or then is None or now.shape != then.shape
            is_cache = is_resized and not is_persistent(modules[slot.module], slot.name)
            if not (slot in rules or is_cache) and start.has_changed(modules, slot):
                found.append(slot)
        return found

    def _touched(self, suspects: Container[Slot]) -> Iterator[Slot]:
        """BatchNorm's state is left out, because the option `batch_norm` decides on that."""
        for slot in self._start.touched(self._modules, suspects):
            module = self._modules[slot.module]
            is_statistic = isinstance(module, BatchNorm) and slot.name.startswith("running_")
            if not (is_statistic or slot.get(self._modules) in set(batch_counters([module]))):
                yield slot

    def __bool__(self) -> bool:
        return bool(self._rules)

    def forget(self) -> None:
        self._rows = 0
        self._means: dict[Slot, Tensor] = {}  # Of the ends so far.
        self._checksums: list[Tensor] = []  # Of the ends that must be equal, for each call.

    def rewind(self) -> None:
        for slot in self._rules:
            self._start.restore_slot(self._modules, slot)

    @torch.no_grad()
    def collect(self, rows: int) -> None:
        """Note where a call with this many rows has left the state."""
        self._rows += rows
        ends = {slot: x for slot in self._rules if (x := slot.get(self._modules)) is not None}
        for slot, end in ends.items():
            if self._rules[slot] == "mean":
                wide = end.to(
                    torch.promote_types(end.dtype, torch.float32), copy=slot not in self._means
                )
                self._means.setdefault(slot, wide).lerp_(wide, rows / self._rows)
        equal = (end for slot, end in ends.items() if self._rules[slot] == "equal")
        if sums := list(checksums(equal).values()):
            self._checksums.append(torch.stack([each.to(sums[0]) for each in sums]))

    @torch.no_grad()
    def finish(self) -> bool:
        """Write the averages. Returns whether the other ends were equal, which waits for them."""
        while self._means:
            slot, mean = self._means.popitem()
            end = slot.get(self._modules)
            assert end is not None
            if end is not self._start.tensor(self._modules, slot):
                # A graph may hold this one. The copy keeps its history, so a use of that is seen.
                with torch.enable_grad():
                    slot.set(self._modules, end := end.clone())
            end.data.copy_(mean)
        first, *others = fetch([each.nan_to_num() for each in self._checksums]) or [None]
        return all(other == first for other in others)
