"""Copies of a model's state: its buffers, their gradients, and the weights that it writes to."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradcache._compat import buffer_table, buffers_of, is_persistent, parameter_table, version
from gradcache._tensors import is_plain

_LARGE = 2**16  # Bytes. A smaller tensor is copied again, which does not wait for its device.
_shared: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # Copies in use, by tensor.


class TensorCopies:
    """The contents of some tensors at one moment."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.values: dict[Tensor, Tensor] = {}  # Nothing may write to these.
        self.include(tensors)

    def include(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self.values and _is_writable(tensor):
                self.values[tensor] = _copy_of(tensor)

    def restore(self, tensors: Iterable[Tensor] | None = None) -> None:
        """It writes through `.data`, so that graphs which saved a tensor stay valid."""
        for tensor in self.values if tensors is None else filter(self.values.__contains__, tensors):
            values = self.values[tensor]
            if _are_alike(tensor, values) and tensor.layout == torch.strided:
                tensor.data.copy_(values)
            else:
                tensor.data = values.clone()


class Slot(NamedTuple):
    """The place of one tensor of state. A forward may write to that tensor, or replace it."""

    module: int  # Its number among the model's modules.
    name: str
    is_grad: bool = False  # Whether the place is the `.grad` of this buffer.

    def get(self, modules: list[nn.Module]) -> Tensor | None:
        module = modules[self.module]
        table = (
            buffer_table(module) if self.name in buffer_table(module) else parameter_table(module)
        )
        tensor = dict(table.items()).get(self.name)  # A scripted module's table has no `get`.
        return _grad(tensor) if self.is_grad else tensor

    def set(self, modules: list[nn.Module], tensor: Tensor) -> None:
        table = buffer_table(modules[self.module])
        if self.is_grad:
            table[self.name].grad = tensor
        else:
            table[self.name] = tensor

    def describe(self, modules: list[nn.Module]) -> str:
        owner = modules[self.module]
        paths = (path for path, module in modules[0].named_modules() if module is owner)
        path = next(paths, "") or type(owner).__name__
        return f"{path}.{self.name}{'.grad' * self.is_grad}"


class Buffers:
    """The buffers of some modules at one moment, and the `weights` that are state too."""

    def __init__(self, modules: list[nn.Module], weights: Iterable[Tensor] = ()) -> None:
        self._tables = {module: dict(buffer_table(module).items()) for module in modules}
        self.attributes = {module: vars(module).copy() for module in modules}
        self._grads = {buffer: _grad(buffer) for buffer in buffers_of(modules)}
        tensors = [*self._grads, *(grad for grad in self._grads.values() if grad is not None)]
        self._versions = {tensor: version(tensor) for tensor in tensors}
        # Version counters miss writes through `.data` and by BatchNorm, so all are copied.
        self.copies = TensorCopies([*tensors, *weights])

    def tensor(self, modules: list[nn.Module], slot: Slot) -> Tensor | None:
        """The tensor that was in this slot."""
        if slot.name in parameter_table(module := modules[slot.module]):
            return slot.get(modules)
        buffer = self._tables[module].get(slot.name)
        return self._grads.get(buffer) if slot.is_grad else buffer  # type: ignore[arg-type]

    def value(self, modules: list[nn.Module], slot: Slot) -> Tensor | None:
        """What that tensor held."""
        tensor = self.tensor(modules, slot)
        return None if tensor is None else self.copies.values.get(tensor, tensor)

    def slots(self, modules: list[nn.Module], with_weights: bool = True) -> Iterator[Slot]:
        """Those that hold a tensor now, or held one then."""
        for number, module in enumerate(modules):
            for name, buffer in (self._tables[module] | dict(buffer_table(module).items())).items():
                yield Slot(number, name)
                if _grad(buffer) is not None or self._grads.get(buffer) is not None:
                    yield Slot(number, name, is_grad=True)
            for name, weight in parameter_table(module).items() if with_weights else ():
                if weight in self.copies.values:
                    yield Slot(number, name)

    def touched(self, modules: list[nn.Module], suspects: Container[Slot]) -> list[Slot]:
        """The `suspects`, and buffers that were visibly written to. It reads no values."""
        if not (suspects or self._grads or buffers_of(modules)):
            return []
        return [
            slot
            for slot in self.slots(modules, with_weights=bool(suspects))
            if slot in suspects
            or (now := slot.get(modules)) is not self.tensor(modules, slot)
            or (now in self._versions and version(now) != self._versions[now])
        ]

    def has_changed(self, modules: list[nn.Module], slot: Slot) -> bool:
        """This waits for the device."""
        now, then = slot.get(modules), self.value(modules, slot)
        return now is not then and (now is None or then is None or not _are_equal(now, then))

    def changed(self) -> list[Slot]:
        modules = list(self._tables)
        return [slot for slot in self.slots(modules) if self.has_changed(modules, slot)]

    def restore_slot(self, modules: list[nn.Module], slot: Slot) -> None:
        tensor, module = self.tensor(modules, slot), modules[slot.module]
        if slot.is_grad:
            buffer_table(module)[slot.name].grad = tensor
        elif slot.name not in parameter_table(module):
            self._rebind(module, [slot.name])
        self.copies.restore([] if tensor is None else [tensor])

    def restore(self) -> None:
        for module, table in self._tables.items():
            if table or buffer_table(module):
                self._rebind(module, [*table, *buffer_table(module).keys()])
        self.copies.restore()
        for buffer, grad in self._grads.items():
            if _grad(buffer) is not grad:
                buffer.grad = grad

    def _rebind(self, module: nn.Module, names: list[str]) -> None:
        table, before = buffer_table(module), self._tables[module]
        for name in names:
            old, new = before.get(name), table[name] if name in table else None  # noqa: SIM401
            if old is new:
                continue
            is_cache = old is None or new is None or old.shape != new.shape
            is_eager = not isinstance(module, torch.jit.ScriptModule)
            if is_eager and (is_cache or not is_persistent(module, name)):
                # A cache, such as a rotary table, must agree with the attributes that describe it.
                vars(module).clear()
                vars(module).update(self.attributes[module])
            if name in before:
                table[name] = old
            else:
                del table[name]


def _grad(buffer: Tensor | None) -> Tensor | None:
    return buffer.grad if buffer is not None and not buffer.requires_grad else None


def _copy_of(tensor: Tensor) -> Tensor:
    """All snapshots share one copy of a large tensor, for as long as it is equal."""
    now = tensor.detach()
    if not is_plain(now) or now.is_meta or now.nbytes < _LARGE:
        return now.clone()
    if (copy := _shared.get(id(tensor))) is None or not _are_equal(now, copy):
        copy = _shared[id(tensor)] = now.clone()
    return copy


def _are_alike(left: Tensor, right: Tensor) -> bool:
    return (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)


def _are_equal(left: Any, right: Any) -> bool:
    if not _are_alike(left, right) or left.is_meta:
        return left.is_meta
    left, right = left.detach().to_dense(), right.to_dense()
    if torch.equal(left, right):
        return True
    has_nan = left.is_floating_point() and bool(left.sum().isnan())
    return has_nan and bool(((left == right) | (left.isnan() & right.isnan())).all())


def _is_writable(tensor: Tensor) -> bool:
    if is_lazy(tensor) or tensor.is_inference():
        return False
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return True
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
