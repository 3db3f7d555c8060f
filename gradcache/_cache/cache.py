"""The cache: it joins the micro-batches' outputs, and hands each its share of the gradient."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._cache.cached_output import CachedOutput
from gradcache._cache.layout import Layout
from gradcache._cache.outputs import (
    Constant,
    by_name,
    differences,
    is_foreign,
    is_within,
    placeholder,
)
from gradcache._cache.replay_check import ReplayCheck, mismatch
from gradcache._compat import buffers_of, norms
from gradcache._errors import GradCacheError, InexactError, UsageError
from gradcache._graphs import Graph
from gradcache._tensors import fetch, is_dense, is_freed
from gradcache._tree import Flat

Slices = tuple[list[Tensor], list[Tensor]]  # Outputs to backpropagate from, and their gradients.
_FOREIGN = (
    "{name} is a {kind}, which cannot be joined. Return its tensors in a tuple, mapping or "
    "dataclass (with `forward=` if need be), and build it in the loss."
)


class Cache:
    """One tower's outputs without their graphs, by name, and later their gradient.

    A part of the output that cannot be joined is not kept. The loss gets a placeholder for it, and
    is refused only if it uses that.

    Args:
        name: What errors call the output.
        expected: The number of micro-batches, or 0 if that is not known.
        fills: Whether a shared output takes part in every backward pass, with zeros in all but one.
    """

    def __init__(
        self, name: str, modules: list[nn.Module], expected: int, check: ReplayCheck, fills: bool
    ) -> None:
        self.name, self._modules, self._expected = name, modules, expected
        self._check, self._fills = check, fills
        self.clear()

    def clear(self) -> None:
        self.tensors: dict[str, CachedOutput] = {}  # The tensors.
        self.refusals: dict[str, GradCacheError] = {}  # For the parts that cannot be joined.
        self._constants: dict[str, Constant] = {}  # The other items.
        self._structure: _tree.Node | None = None
        self._names: list[str] = []
        self._tensor_names: set[str] = set()  # Even of those that are not kept.
        self._count = 0

    def add(self, outputs: Flat) -> None:
        """Objects that cannot be joined are taken out of `outputs`, which may be kept for long."""
        if self._count == 0:
            self._begin(outputs)
        items = self.named(outputs)
        for name, problem in self._differences(outputs, items):
            self.give_up_on(name, self._varies(problem))
        for name, cached in list(self.tensors.items()):
            try:
                cached.add(items[name])
            except UsageError as error:
                self.give_up_on(name, error)
        for position, name in enumerate(items if self.refusals else ()):
            if name in self.refusals and not isinstance(items[name], Tensor):
                outputs.items[position] = None
        self._count += 1

    def _begin(self, outputs: Flat) -> None:
        items, self._structure = outputs
        self._names = _tree.paths(self._structure, self.name)
        buffers = set(map(id, buffers_of(self._modules)))
        has_several = sum(isinstance(item, Tensor) and item.requires_grad for item in items) > 1
        graph = Graph(items if has_several else [], since=0)
        is_cheap = self._expected == 1 or not torch.is_grad_enabled()  # To keep an object alive.
        for name, item in zip(self._names, items, strict=True):
            if is_dense(item) and is_freed(item):
                raise freed(name)
            self._tensor_names.update([name] * isinstance(item, Tensor))
            if self._is_placeholder(name):
                continue
            with self.deferring_errors(name):
                if isinstance(item, Tensor):
                    facts = id(item) in buffers, graph.feeds_another(item)
                    self.tensors[name] = CachedOutput(name, item, self._expected, *facts)
                elif is_foreign(item):
                    raise UsageError(_FOREIGN.format(name=name, kind=type(item).__name__))
                else:
                    self._constants[name] = Constant(item, is_kept=is_cheap)

    def named(self, outputs: Flat) -> dict[str, Any]:
        if outputs.structure is None:
            return {self.name: outputs.items[0]}
        if outputs.structure != self._structure:
            return by_name(outputs, self.name)
        return dict(zip(self._names, outputs.items, strict=True))

    def _differences(
        self, outputs: Flat, items: Mapping[str, Any], with_objects: bool = True
    ) -> list[tuple[str, str]]:
        """Where and how an output differs from the first, in anything but its tensors' values."""
        found = []
        if outputs.structure != self._structure:
            for name, how in differences(outputs.structure, self._structure, self.name):
                if not self._is_placeholder(name):
                    found.append((name, f"the structure is {how}"))
        for name in self.tensors:
            if name in items and not isinstance(items[name], Tensor):
                found.append((name, f"{name} is a {type(items[name]).__name__}, not a tensor"))
        for name, constant in self._constants.items():
            is_compared = name in items and (with_objects or constant.is_plain)
            if is_compared and (problem := constant.difference(items[name])):
                found.append((name, f"{name} {problem}"))
        return found

    def _varies(self, problem: str) -> UsageError:
        return UsageError(
            f"Outputs differ between micro-batches: in micro-batch {self._count}, {problem}. "
            "Only tensors are joined. Return what the loss needs as tensors with a row for each "
            "sample, with `forward=`, and keep the rest the same in every micro-batch."
        )

    def _is_placeholder(self, name: str) -> bool:
        return any(is_within(name, part) for part in self.refusals)

    def give_up_on(self, name: str, refusal: GradCacheError) -> None:
        """Let go of an item or a container. A loss that reads it gets this error."""
        if name == self.name:  # It is all that the loss could read.
            raise refusal
        self.refusals.setdefault(name, copy(refusal))  # Its traceback would hold a call's outputs.
        for table in (self.tensors, self._constants):
            for key in [key for key in table if is_within(key, name)]:
                del table[key]

    @contextmanager
    def deferring_errors(self, name: str) -> Iterator[None]:
        """An error about this item waits until the loss reads it."""
        try:
            yield
        except UsageError as error:
            self.give_up_on(name, error)

    def join(self, layouts: Mapping[str, Layout]) -> Any:
        """The output of the full batch, with a graph that ends at the cache."""
        for name, constant in list(self._constants.items()):
            if constant.is_gone:
                self.give_up_on(name, self._varies(f"{name} is a new {constant.kind.__name__}"))
        return self._assemble(self._structure, self.name, layouts)

    def _assemble(self, node: _tree.Node | None, name: str, layouts: Mapping[str, Layout]) -> Any:
        if name in self.refusals:
            return placeholder(self.refusals[name], name in self._tensor_names)
        if name in self.tensors:
            return self.tensors[name].join(layouts[name])
        if node is None:
            return self._constants[name].get()
        names = (_tree.child_path(name, node.kind, key) for key in node.keys)
        parts = [self._assemble(*each, layouts) for each in zip(node.children, names, strict=True)]
        return _tree.build(node.kind, node.keys, parts)

    @property
    def has_gradient(self) -> bool:
        return any(cached.grad is not None for cached in self.tensors.values())

    def without_gradient(self) -> set[int]:
        """The micro-batches whose share is zero, except the last. This waits for the device."""
        read = {self._count - 1}
        found, sizes = list[int](), []
        for cached in self.tensors.values():
            if cached.has_gradient_throughout():
                return set()
            slices = {
                i: x.to_dense()
                for i in range(self._count)
                if (x := cached.gradient_slice(i)) is not None
            }
            if slices:
                found += slices
                sizes.append(torch.stack(norms(list(slices.values()), 1)))
        read.update(compress(found, chain.from_iterable(fetch(sizes))))
        return set(range(self._count)) - read

    def gradient_slice(self, index: int, outputs: Flat, fill: bool = False) -> Slices:
        """The outputs of one micro-batch that the loss depends on, and their gradients."""
        roots, grads, items = [], [], self.named(outputs)
        for name, cached in self.tensors.items():
            if cached.grad is not None and (root := items[name]).requires_grad:
                gradient_slice = cached.gradient_slice(index)
                if gradient_slice is not None or fill or self._fills:
                    roots.append(root)
                    grads.append(
                        torch.zeros_like(root) if gradient_slice is None else gradient_slice
                    )
        return roots, grads

    def zero_slice(self, outputs: Flat) -> Slices:
        """For a backward pass that must happen, and must change nothing."""
        roots, _ = self.gradient_slice(0, outputs, fill=True)
        return roots, [torch.zeros_like(root) for root in roots]

    def compare(self, index: int, outputs: Flat) -> None:
        """Hand a replay's outputs to the replay check, if the loss depends on them."""
        items = self.named(outputs)
        for _, problem in self._differences(outputs, items, with_objects=False):
            raise mismatch(index, problem)
        for name, cached in self.tensors.items() if self._check.is_enabled else ():
            if cached.grad is not None:
                self._check.compare(cached, index, items[name])

    def expect_equal_replays(self) -> None:
        """Note that the model has repeated a call to the bit."""
        self._check.be_strict_with(self.tensors.values())

    def agrees(self, index: int, outputs: Flat) -> bool:
        """Whether all of a call's outputs are the cached ones. This waits for the device."""
        items, check = self.named(outputs), ReplayCheck(self._check.precision, is_enabled=True)
        if self._differences(outputs, items):
            return False
        try:
            for name, cached in self.tensors.items():
                check.compare(cached, index, items[name])
            check.conclude()
        except InexactError:
            return False
        return True


def freed(name: str) -> UsageError:
    return UsageError(f"{name} is a parameter that sharding has freed. Return its `.clone()`.")
