"""What a model or a callable can reach: modules, leaf tensors, random generators and code."""

import functools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from gradcache._compat import BatchNorm, buffer_table, buffers_of, contents_of
from gradcache._random import is_generator

_DEPTH = 3  # Attribute, item or variable lookups away from a module or a given callable.
_WIDTH = 64  # A longer container is data, and is not searched.
_INERT = (str, int, float, bytes, type, types.NoneType, types.ModuleType)


class Reachable:
    """What a search from `roots` finds in submodules, attributes, hooks, closures and globals.

    Where `look_only_at(module)` gives an object, the search skips that module's other contents.
    """

    def __init__(self, *roots: Any, look_only_at: Callable[[Any], Any] = lambda _: None) -> None:
        self._look_only_at = look_only_at
        self.modules: list[nn.Module] = []
        self.weights: list[Tensor] = []  # Parameters, and other leaves that require gradients.
        self.generators: list[Any] = []
        self.names: set[str] = set()  # The names that code outside torch mentions.
        self.containers: list[Any] = []  # Lists and dictionaries.
        self.namespaces: list[dict[str, Any]] = []  # The attributes of other objects than modules.
        self.switches: list[Any] = []  # Code and booleans, which decide the way through a forward.
        self._functions: list[types.FunctionType] = []
        self._depths: dict[int, tuple[int, Any]] = {}
        for root in roots:
            self._visit(root, _DEPTH)

    @property
    def devices(self) -> set[torch.device]:
        replicas = (
            torch.device(module.src_device_obj.type, index)
            for module in self.modules
            if isinstance(module, nn.DataParallel)
            for index in module.device_ids
        )
        return {
            *replicas,
            *(tensor.device for tensor in (*self.weights, *buffers_of(self.modules))),
        }

    @property
    def tables(self) -> list[Any]:
        """The dictionaries and lists in which a forward or a hook could leave a value."""
        own = (table for module in self.modules for table in (vars(module), buffer_table(module)))
        return [*own, *self.containers, *self.namespaces]

    def variables(self) -> dict[str, Any]:
        """The present values of the global and nonlocal variables that its code names."""
        return {name: value for each in self._functions for name, value in variables_of(each)}

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in weakref.ProxyTypes:  # It passes for its target, but cannot be hashed.
            value = _target(value)
        if isinstance(value, _INERT):
            if value is True or value is False:
                self.switches.append(value)
            return
        if isinstance(value, nn.Module):
            depth = _DEPTH
        known = self._depths.get(id(value))
        if known is not None and known[0] >= depth:
            return
        self._depths[id(value)] = depth, value  # Holding the value keeps its id taken.
        if isinstance(value, Tensor):
            if not known and (isinstance(value, nn.Parameter) or _is_trainable_leaf(value)):
                self.weights.append(value)
        elif is_generator(value):
            if not known:
                self.generators.append(value)
        elif depth > 0:
            for child in self._children(value):
                self._visit(child, depth - 1)

    def _children(self, value: Any) -> list[Any]:
        if isinstance(value, nn.Module):
            self.modules.append(value)
            if (part := self._look_only_at(value)) is not None:
                return [part]
            return [*contents_of(value), *_methods(type(value))]  # type: ignore[arg-type]
        if isinstance(value, types.FunctionType):
            self.switches.append(value.__code__)
            self._functions.append(value)
            self.names.update(() if _is_torch(value) else _names(value.__code__))
            return [*(value.__defaults__ or ()), *(each for _, each in variables_of(value))]
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, (list, tuple, dict)):
            if type(value) in (list, dict):
                self.containers.append(value)
            if len(value) > _WIDTH:
                return []
            return list(value.values() if isinstance(value, dict) else value)
        self.namespaces.append(getattr(value, "__dict__", {}))
        attributes = list(self.namespaces[-1].values())
        return [*attributes, type(value).__call__] if callable(value) else attributes


def uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, BatchNorm) or (
        isinstance(module, ScriptModule) and "BatchNorm" in getattr(module, "original_name", "")
    )
    return is_norm and (module.training or getattr(module, "running_mean", None) is None)


def may_use_batch_statistics(reachable: Reachable) -> bool:
    """A layer does, or some code names `batch_norm`. A wrong yes costs one extra forward."""
    return "batch_norm" in reachable.names or any(map(uses_batch_statistics, reachable.modules))


def variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            yield name, cell.cell_contents
    scope = {} if _is_torch(function) else function.__globals__
    yield from ((name, scope[name]) for name in _names(function.__code__) if name in scope)


def _target(proxy: Any) -> Any:
    try:
        return getattr(proxy.__repr__, "__self__", None)
    except ReferenceError:
        return None


def _is_trainable_leaf(tensor: Tensor) -> bool:
    if not tensor.requires_grad:
        return False
    try:
        return tensor.is_leaf
    except RuntimeError:  # A stale view of a weight that an optimizer has changed since.
        return False


def _is_torch(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] == "torch"


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> tuple[Any, ...]:
    """A class's `forward` and the methods and class attributes that it leads to."""
    found: dict[str, Any] = {}
    pending = ["forward"]
    while pending:
        name = pending.pop()
        owners = [base for base in kind.__mro__ if name in vars(base) and not _is_torch(base)]
        for base in owners:
            member = vars(base)[name]
            member = getattr(member, "__func__", member)  # Static and class methods.
            if (key := f"{base.__qualname__}.{name}") not in found:
                found[key] = member
                pending += _names(member.__code__) if hasattr(member, "__code__") else ()
    return tuple(found.values())


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return (*code.co_names, *(name for inner in nested for name in _names(inner)))
