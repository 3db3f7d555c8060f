"""Nested batches and outputs, taken apart into leaves and put together again."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


class Node(NamedTuple):
    """A container without its contents, so that it keeps no tensor alive. A leaf is `None`."""

    kind: type
    keys: Sequence[Any]
    children: tuple["Node | None", ...]


def items(value: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The keys and values of a container, or None for a leaf."""
    if isinstance(value, (Tensor, str, int, float, PackedSequence)) or value is None:
        return None
    if isinstance(value, (tuple, list)):
        return range(len(value)), value
    if not isinstance(value, Mapping):
        value = _attributes(value)
    return None if value is None else (tuple(value), tuple(value.values()))


def _attributes(value: Any) -> dict[str, Any] | None:
    """The contents of a dataclass, or of a plain object that holds tensors."""
    if isinstance(value, (type, nn.Module)):
        return None
    held = getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {**{name: getattr(value, name) for name in names}, **held}
    if not callable(value) and any(isinstance(item, Tensor) for item in held.values()):
        return held
    return None


def build(kind: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    """The inverse of `items`."""
    if issubclass(kind, (tuple, list)):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    contents = dict(zip(keys, values, strict=True))
    if issubclass(kind, Mapping):
        if kind is dict or issubclass(kind, defaultdict):
            return contents
        mapping: Any = kind
        if not dataclasses.is_dataclass(kind):
            with suppress(TypeError):
                return mapping(contents)
        with suppress(TypeError):
            return mapping(**contents)
        return contents  # It has a constructor of its own; the call rule needs only the keys.
    instance = kind.__new__(kind)
    for key, value in contents.items():
        object.__setattr__(instance, key, value)  # Frozen dataclasses too.
    return instance


def flatten(value: Any) -> tuple[list[Any], Node | None]:
    leaves: list[Any] = []
    return leaves, _collect(value, leaves)


def _collect(value: Any, leaves: list[Any]) -> Node | None:
    contents = items(value)
    if contents is None:
        leaves.append(value)
        return None
    keys, values = contents
    return Node(type(value), keys, tuple([_collect(child, leaves) for child in values]))


def unflatten(leaves: Sequence[Any], node: Node | None) -> Any:
    return leaves[0] if node is None else _fill(iter(leaves), node)


def _fill(leaves: Iterator[Any], node: Node | None) -> Any:
    if node is None:
        return next(leaves)
    return build(node.kind, node.keys, [_fill(leaves, child) for child in node.children])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    leaves, node = flatten(value)
    return unflatten([function(x) if isinstance(x, Tensor) else x for x in leaves], node)


def child_path(path: str, kind: type, key: Any) -> str:
    return f"{path}[{key!r}]" if issubclass(kind, (tuple, list, Mapping)) else f"{path}.{key}"


def paths(node: Node | None, root: str) -> list[str]:
    """Each leaf as the user would write it, such as `output['text'][0]`."""
    if node is None:
        return [root]
    return [
        path
        for key, child in zip(node.keys, node.children, strict=True)
        for path in paths(child, child_path(root, node.kind, key))
    ]
