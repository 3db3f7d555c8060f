"""What calling a model can change, besides its gradients, and one snapshot of all that."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import is_not
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradcache import _tree
from gradcache._compat import buffer_table, hook_tables
from gradcache._random import Randomness
from gradcache._reachable import Reachable
from gradcache._state.buffers import Buffers

_MOST_COPIED = 64  # Entries of a list or a dictionary. A longer one is data.

Modes = Mapping[nn.Module, bool]  # Whether each module is training.


class State:
    """All modules, weights, devices and random generators of a step's towers and its loss."""

    def __init__(
        self,
        reachables: list[Reachable],
        devices: Iterable[torch.device],
        spares_others: bool = False,
    ) -> None:
        devices = {*devices, *(device for each in reachables for device in each.devices)}
        self.device_types = {"cpu", *(device.type for device in devices)}
        self.modules = list({id(m): m for each in reachables for m in each.modules}.values())
        weights = dict.fromkeys(weight for each in reachables for weight in each.weights)
        self.weights = [x for x in weights if not (is_lazy(x) or x.is_inference())]
        generators = (generator for each in reachables for generator in each.generators)
        self.random = Randomness(generators, devices, self.modules, spares_others)
        self.containers = [x for each in reachables for x in (*each.containers, *each.namespaces)]
        self.moving_weights: dict[Tensor, None] = {}  # Those that a forward is known to write to.
        self.moves = False  # Whether a forward is known to change any state.
        self.snapshots: WeakSet[Snapshot] = WeakSet()

    def track(self, weights: Iterable[Tensor]) -> None:
        """Make these weights part of every snapshot. Call it before they are written to."""
        new = [weight for weight in weights if weight not in self.moving_weights]
        self.moving_weights |= dict.fromkeys(new)
        for snapshot in self.snapshots if new else ():
            snapshot.buffers.copies.include(new)

    @contextmanager
    def preserved(self) -> Iterator["Snapshot"]:
        before = Snapshot(self, with_containers=True)
        try:
            yield before
        finally:
            before.restore()
            before.restore_attributes()
            before.restore_containers()


class Snapshot:
    """Buffers, moving weights, training modes and random generators at one moment.

    `with_containers` adds the hooks, and the lists and objects in which hooks collect tensors.
    """

    def __init__(self, state: State, with_containers: bool = False) -> None:
        self.buffers = Buffers(state.modules, state.moving_weights)
        self.random, self._generators = state.random.capture(), state.random
        self._modes = _modes_of(state.modules)
        modules, containers = (state.modules, state.containers) if with_containers else ((), ())
        self._hooks = [(table, set(table)) for module in modules for table in hook_tables(module)]
        self._lists = [(x, len(x), x[:_MOST_COPIED]) for x in containers if isinstance(x, list)]
        small = (x for x in containers if isinstance(x, dict) and len(x) <= _MOST_COPIED)
        self._dictionaries = [(each, each.copy()) for each in small]
        state.snapshots.add(self)

    def restore(self) -> None:
        self.buffers.restore()
        self._generators.restore(self.random)
        _set_modes(self._modes)

    def changed_modules(self) -> list[nn.Module]:
        return [
            module
            for module, saved in self.buffers.attributes.items()
            if len(vars(module)) != len(saved)
            or any(map(is_not, vars(module).values(), saved.values()))
        ]

    def left_behind(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each dictionary with a key and its new value, and each list with its new items.

        A buffer is state, and counts only if it has a graph.
        """
        for table in map(buffer_table, self.buffers.attributes):
            yield from ((table, k, x) for k, x in table.items() if x is not None and x.grad_fn)
        attributes = ((vars(m), self.buffers.attributes[m]) for m in self.changed_modules())
        for table, saved in (*attributes, *self._dictionaries):
            yield from ((table, k, x) for k, x in table.items() if x is not saved.get(k))
        for items, length, start in self._lists:
            known = set(map(id, start))
            new = [x for x in items[: min(length, _MOST_COPIED)] if id(x) not in known]
            if new := new + items[length:]:
                yield items, len(new), new

    def restore_attributes(self) -> None:
        for module in (changed := self.changed_modules()):
            saved = self.buffers.attributes[module]
            vars(module).update(saved)
            for name in vars(module).keys() - saved.keys():
                del vars(module)[name]
        # A forward may install hooks once, and note that in an attribute, as Hugging Face's do.
        for table, before in self._hooks if changed else ():
            for key in table.keys() - before:
                del table[key]

    def restore_containers(self) -> None:
        """Take new tensors out of them."""
        for items, length, start in self._lists:
            if _has_new_tensor(items[length:] + items[:_MOST_COPIED], start):
                items[:] = start + items[len(start) : length]
        for entries, saved in self._dictionaries:
            for key in [k for k, x in entries.items() if _has_new_tensor([x], [saved.get(k)])]:
                if key in saved:
                    entries[key] = saved[key]
                else:
                    del entries[key]


def _has_new_tensor(values: list[Any], before: Iterable[Any]) -> bool:
    known = set(map(id, before))
    new = [value for value in values if id(value) not in known]
    return bool(new) and any(isinstance(item, Tensor) for item in _tree.flatten(new).items)


@contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    before = _modes_of(modes)
    try:
        _set_modes({module: modes[module] for module in before})
        yield
    finally:
        _set_modes(before)


def _modes_of(modules: Iterable[nn.Module]) -> Modes:
    return {module: module.training for module in modules if hasattr(module, "training")}


def _set_modes(modes: Modes) -> None:
    for module, mode in modes.items():
        if module.training != mode:
            module.training = mode
