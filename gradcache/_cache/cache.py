"""The cache: it joins the micro-batches' outputs, and hands each its share of the gradient."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._cache.column import SELECT, Column
from gradcache._cache.layout import Layout
from gradcache._cache.replay_check import ReplayCheck, mismatch
from gradcache._errors import InexactError, UsageError
from gradcache._model.graphs import Graph
from gradcache._torch.modules import buffers_of
from gradcache._tree import Flat

Share = tuple[list[Tensor], list[Tensor]]  # Outputs to backpropagate from, and their gradients.
_CONTAINERS = (tuple, list, Mapping, SimpleNamespace)


class Cache:
    """One tower's outputs without their graphs, and later their gradient.

    Args:
        name: What errors call the output.
        expected: The number of micro-batches, or 0 if that is not known.
        fills: Whether a shared output takes part in every backward pass, with zeros in all but one.
    """

    def __init__(
        self, name: str, modules: list[nn.Module], expected: int, check: ReplayCheck, fills: bool
    ) -> None:
        self._name, self._modules, self._expected = name, modules, expected
        self._check, self._fills = check, fills
        self.clear()

    def clear(self) -> None:
        self.columns: dict[int, Column] = {}  # The tensors, by their position among the items.
        self.structure: _tree.Node | None = None
        self._constants: dict[int, Any] = {}  # All other items.
        self._stand_ins: dict[str, Tensor] = {}
        self._count = 0

    def add(self, outputs: Flat) -> None:
        if self._count == 0:
            self._begin(outputs)
        elif problem := self._difference(outputs):
            raise UsageError(
                f"Outputs differ between micro-batches: in micro-batch {self._count}, {problem}. "
                f"Only tensors are joined. Keep the rest the same in every micro-batch, {SELECT}"
            )
        for position, column in self.columns.items():
            column.add(outputs.items[position])
        self._count += 1

    def _begin(self, outputs: Flat) -> None:
        items, self.structure = outputs
        _check_containers(self.structure, self._name)
        buffers = set(map(id, buffers_of(self._modules)))
        has_several = sum(isinstance(item, Tensor) and item.requires_grad for item in items) > 1
        graph = Graph(items if has_several else [], since=0)
        for position, name in enumerate(_tree.paths(self.structure, self._name)):
            if isinstance(item := items[position], Tensor):
                facts = id(item) in buffers, graph.feeds_another(item)
                self.columns[position] = Column(name, item, self._expected, *facts)
            else:
                self._constants[position] = item

    def _difference(self, outputs: Flat) -> str | None:
        """How an output differs from the first, in anything but its tensors."""
        items, structure = outputs
        if structure != self.structure:
            now, first = (_describe(node, self._name) for node in (structure, self.structure))
            return f"the structure is {now}, not {first}"
        for position, column in self.columns.items():
            if not isinstance(items[position], Tensor):
                return f"{column.name} is a {type(items[position]).__name__}, not a tensor"
        for position, constant in self._constants.items():
            if not _equal(items[position], constant):
                name = _tree.paths(structure, self._name)[position]
                now, first = f"{items[position]!r:.60}", f"{constant!r:.60}"
                new = f"{name} is a new {type(constant).__name__}"
                return new if now == first else f"{name} is {now}, not {first}"
        return None

    def withhold(self, stand_ins: dict[str, Tensor]) -> None:
        """The loss gets these in place of the outputs that have their names."""
        self._stand_ins = stand_ins

    def join(self, layouts: Mapping[int, Layout]) -> Any:
        """The output of the full batch, with a graph that ends at the cache."""
        joined = {place: self.columns[place].join(layout) for place, layout in layouts.items()}
        items = {**self._constants, **joined}
        for place, name in enumerate(
            _tree.paths(self.structure, self._name) if self._stand_ins else ()
        ):
            if name in self._stand_ins:
                items[place] = self._stand_ins[name]
        return _tree.unflatten([items[position] for position in sorted(items)], self.structure)

    @property
    def has_gradient(self) -> bool:
        return any(column.grad is not None for column in self.columns.values())

    def share(self, index: int, outputs: Flat, fill: bool = False) -> Share:
        """The outputs of one micro-batch that the loss depends on, and their gradients."""
        roots, grads = [], []
        for position, column in self.columns.items():
            if column.grad is not None and (root := outputs.items[position]).requires_grad:
                share = column.share(index)
                if share is not None or fill or self._fills:
                    roots.append(root)
                    grads.append(torch.zeros_like(root) if share is None else share)
        return roots, grads

    def shares_at(self, index: int, positions: Container[int]) -> dict[int, Tensor]:
        """As `share` with `fill`, for the outputs at these positions of a graph that was kept."""
        shares = {}
        for position, column in self.columns.items():
            if column.grad is not None and position in positions:
                share = column.share(index)
                shares[position] = torch.zeros_like(column.piece(index)) if share is None else share
        return shares

    def zero_share(self, outputs: Flat) -> Share:
        """For a backward pass that must happen, and must change nothing."""
        roots, _ = self.share(0, outputs, fill=True)
        return roots, [torch.zeros_like(root) for root in roots]

    def compare(self, index: int, outputs: Flat) -> None:
        """Hand a replay's outputs to the replay check, if the loss depends on them."""
        if problem := self._difference(outputs):
            raise mismatch(index, problem)
        if self._check.is_enabled:
            for position, column in self.columns.items():
                if column.grad is not None:
                    self._check.compare(column, index, outputs.items[position])

    def expect_equal_replays(self) -> None:
        """Note that the model has repeated a call to the bit."""
        self._check.be_strict_with(self.columns.values())

    def agrees(self, index: int, outputs: Flat) -> bool:
        """Whether all of a call's outputs are the cached ones. This waits for the device."""
        if self._difference(outputs):
            return False
        check = ReplayCheck(self._check.precision, is_enabled=True)
        try:
            for position, column in self.columns.items():
                check.compare(column, index, outputs.items[position])
            check.conclude()
        except InexactError:
            return False
        return True


def columns_of(caches: Sequence[Cache]) -> list[Column]:
    return [column for cache in caches for column in cache.columns.values()]


def _check_containers(node: _tree.Node | None, name: str) -> None:
    """Another object may hold more than its tensors show: a distribution has its batch shape."""
    if node is None:
        return
    if not (issubclass(node.kind, _CONTAINERS) or dataclasses.is_dataclass(node.kind)):
        raise UsageError(
            f"{name} is a {node.kind.__name__}, which cannot be joined. Return its tensors in a "
            "tuple, mapping or dataclass (with `forward=` if need be), and build it in the loss."
        )
    for key, child in zip(node.keys, node.children, strict=True):
        _check_containers(child, _tree.child_path(name, node.kind, key))


def _equal(left: Any, right: Any) -> bool:
    if left is right:
        return True
    return type(left) is type(right) and not hasattr(left, "__array__") and bool(left == right)


def _describe(node: _tree.Node | None, root: str) -> str:
    return "one value" if node is None else f"a {node.kind.__name__} of {_tree.paths(node, root)}"
