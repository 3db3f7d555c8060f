"""Takes a model's output apart, and stands in for the parts of it that cannot be joined."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._errors import GradCacheError, UsageError
from gradcache._tree import Flat, Node

_CONTAINERS = (tuple, list, Mapping, SimpleNamespace)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_USES = [f"{side}{name}" for name in _OPERATORS.split() for side in ("", "r")]
_USES += ["eq", "ne", "lt", "le", "gt", "ge", "hash", "neg", "abs", "bool", "int", "float", "index"]
_USES += ["round", "str", "format", "len", "iter", "contains", "getitem", "call", "array"]


def flatten_output(output: Any) -> Flat:
    """As `_tree.flatten`, but lists of plain values and objects of other classes stay whole."""
    if type(output) is Tensor:
        return Flat([output], None)
    return _tree.flatten(output, lambda x: is_foreign(x) or (x is not output and is_plain_data(x)))


def is_foreign(value: Any) -> bool:
    """Whether it holds tensors, and may hold more: a distribution has its batch shape."""
    is_known = isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(value)
    return not is_known and _tree.contents_of(value) is not None


def is_plain_data(value: Any) -> bool:
    """Whether it is a number, a string or None, or a list or tuple of such values."""
    if type(value) in (list, tuple):
        return all(map(is_plain_data, value))
    return value is None or isinstance(value, (int, float, str))


def by_name(outputs: Flat, root: str) -> dict[str, Any]:
    return dict(zip(_tree.paths(outputs.structure, root), outputs.items, strict=True))


def is_within(name: str, part: str) -> bool:
    """Whether the item `name` is the item or container `part`, or lies inside it."""
    return name == part or name.startswith((f"{part}[", f"{part}."))


def differences(left: Node | None, right: Node | None, name: str) -> Iterator[tuple[str, str]]:
    """The smallest parts in which two structures differ: the name of each, and how it differs."""
    if left is None or right is None or (left.kind, left.keys) != (right.kind, right.keys):
        if left != right:
            yield name, f"{_describe(left, name)}, not {_describe(right, name)}"
        return
    for key, *children in zip(left.keys, left.children, right.children, strict=True):
        yield from differences(children[0], children[1], _tree.child_path(name, left.kind, key))


def _describe(node: Node | None, name: str) -> str:
    if node is None:
        return "one value"
    return f"a {node.kind.__name__} of {len(node.keys)} ({', '.join(_tree.paths(node, name)):.100})"


class Constant:
    """An item that is not a tensor, which every micro-batch must repeat.

    An object that equals only itself is held weakly, unless `is_kept`. A model makes a cache of
    keys and values anew in each call, and holding that would keep the call's whole graph alive.
    """

    def __init__(self, value: Any, is_kept: bool) -> None:
        self.kind, self.is_plain = type(value), is_plain_data(value)
        self.get = lambda: value
        if not is_kept and self.kind.__eq__ is object.__eq__:
            with suppress(TypeError):
                self.get = weakref.ref(value)

    @property
    def is_gone(self) -> bool:
        return not self.is_plain and self.get() is None

    def difference(self, item: Any) -> str | None:
        """How an item differs from this one, if it does."""
        if type(item) is not self.kind:
            return f"is a {type(item).__name__}, not a {self.kind.__name__}"
        with suppress(RuntimeError, ValueError):  # It may compare the tensors that it holds.
            if item is self.get() or (not hasattr(item, "__array__") and item == self.get()):
                return None
        if self.is_plain:
            return f"is {item!r:.60}, not {self.get()!r:.60}"
        return f"is a new {self.kind.__name__}"


class _Refusing:
    """Raises its error for any attribute that it lacks, and for any torch function."""

    _refusal: GradCacheError

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise copy(self._refusal)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and libraries look for such names on any object.
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        for item in _tree.flatten([args, kwargs], lambda x: isinstance(x, _Refusing)).items:
            if isinstance(item, _Refusing):
                item._refuse()
        raise UsageError(
            "The loss reads an output that cannot be joined. Return tensors with a row for each "
            "sample, with `forward=`, and compute the rest in the loss."
        )

    def __repr__(self, **_: Any) -> str:
        return f"<placeholder: {self._refusal}>"


class PlaceholderTensor(_Refusing, Tensor):  # type: ignore[misc]
    """Code that bypasses this class finds a NaN."""


# Python looks for operators on the class, where `__getattr__` does not reach.
_METHODS = {f"__{use}__": _Refusing._refuse for use in _USES}
PlaceholderObject = type("PlaceholderObject", (_Refusing,), _METHODS)


def placeholder(refusal: GradCacheError, is_tensor: bool) -> Any:
    """A value on which every operation raises this error."""
    value = (
        torch.tensor(torch.nan).as_subclass(PlaceholderTensor) if is_tensor else PlaceholderObject()
    )
    value._refusal = refusal
    return value
