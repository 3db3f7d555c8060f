"""Makes a tape from the torch calls of one real forward.

Whatever could make the Python between those calls act differently on another micro-batch is a
reason not to use the tape.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradcache import _tree
from gradcache._batchnorm.intercept import Intercept, Sites
from gradcache._batchnorm.recorded.tape import (
    FreshGenerator,
    Memory,
    Op,
    Symbol,
    Tape,
    substitute,
    tensors_in,
)
from gradcache._batchnorm.site import Call, Site
from gradcache._inputs.reader import MicroBatch
from gradcache._precision import autocast_dtype
from gradcache._random import Randomness
from gradcache._torch.autograd import clock, in_functional_transform, made_at
from gradcache._torch.tensors import is_dense, storage_key, version

# What a tensor tells without its values. Shapes are checked when the tape runs.
_METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"),
    *("dtype", "device", "layout", "requires_grad", "element_size", "itemsize", "get_device"),
    *("type", "result_type", "grad_fn", "_version", "_base", "__hash__", "storage_offset"),
}
_AUTOGRAD = {
    *("backward", "grad", "register_hook", "retain_grad", "register_post_accumulate_grad_hook"),
    "__set__",
}


class Recorder(Intercept):
    """Makes a tape. A reason not to trace is noted, not raised, so the forward ends normally."""

    def __init__(
        self,
        sites: Sites,
        batch: MicroBatch,
        inputs: list[Any],
        random: Randomness,
        counters: list[Tensor],
        device_type: str,
    ) -> None:
        super().__init__(sites, batch, self._batch_norm)
        self.tape = Tape()
        self.reason: str | None = None
        self._random, self._start = random, random.capture()
        self._latest = self._start  # The generators, as they were when this segment began.
        self._counters = set(counters)
        self._clock = clock()
        self._running: set[int] = set()  # The storages of running statistics.
        self._consulted: set[int] = set()  # Those outside the tape whose values a call has used.
        self._device_type = device_type
        self._values = WeakIdKeyDictionary()
        for leaf in inputs:
            if isinstance(leaf, Tensor) and leaf not in self._values:
                self._define(leaf, Memory(has_data=True))
            self.tape.inputs.append(self._values[leaf] if isinstance(leaf, Tensor) else None)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._handler = _provisional  # Or the bound method would keep this alive in a cycle.

    def finish(self, outputs: list[Any], structure: _tree.Node | None) -> Tape:
        self.tape.outputs = [self._symbol(output) for output in outputs]
        self.tape.structure = structure
        self._note_draws()
        if self._running & self._consulted:
            self._refuse("it reads the running statistics that BatchNorm is moving")
        if self._random.python_has_moved(self._start):
            self._refuse("it draws from Python's or NumPy's random generators")
        return self.tape

    def _note_draws(self) -> None:
        before, self._latest = self._latest, self._random.capture()
        if self._random.reseeds_cudnn or self._latest != before:
            self.tape.random_segments.add(len(self.tape.segments) - 1)

    def _refuse(self, reason: str) -> None:
        self.reason = self.reason or reason

    def _batch_norm(self, site: Site, call: Call) -> Tensor:
        if call.input not in self._values:
            self._refuse("it applies BatchNorm to a tensor that does not come from its input")
        self._running.update(map(storage_key, call.running))
        self._note_draws()
        self.tape.sites.append(site)
        self.tape.segments.append([])
        op = self._op(site.normalize, (call.input, call.weight, call.bias, call.eps), {})
        result = call.provisional()
        op.results.append(self._define(result, Memory(has_data=True)))
        self.tape.segments[-1].append(op)
        return result

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", str(func))
        if name == "__get__":
            name = func.__self__.__name__
        if name in _AUTOGRAD:
            self._refuse(f"its forward uses autograd or sets a tensor's attribute ({name})")
        if name == "requires_grad_" and self._is_external(args[0]):
            self._refuse("its forward freezes or unfreezes a weight")
        if name.startswith("as_strided"):
            self._refuse("it reads memory by its strides, which the stash does not keep")
        if in_functional_transform():
            self._refuse("it uses a transform of torch.func")
        if self.reason:
            return func(*args, **kwargs)

        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        versions = [version(tensor) for tensor in tensors]
        op = self._op(func, args, kwargs)
        result = func(*args, **kwargs)
        results = list(tensors_in(result))
        written = [t for t, before in zip(tensors, versions, strict=True) if version(t) != before]
        has_data = any(value.memory.has_data for value in op.reads)
        if not (results or written) and _is_metadata(name):
            return result

        if tensors and not (results and _overlap(results[0], tensors[0])):  # More than a view.
            self._consulted.update(storage_key(t) for t in tensors if self._is_external(t))
        if not results and not written:
            self._note_read(name, op, has_data, is_silent=result is None)
        elif not (written and self._counters.issuperset(written)):
            self._note_call(op, tensors, results, written, has_data)
        return result

    def _is_external(self, tensor: Tensor) -> bool:
        return tensor not in self._values or self._values[tensor].memory.is_external

    def _note_read(self, name: str, op: Op, has_data: bool, is_silent: bool) -> None:
        if has_data or (op.reads and self._random.capture() != self._start):
            kind = "a call with an unknown effect" if is_silent else "Python"
            self._refuse(f"{kind} reads a tensor's values ({name}), as control flow does")

    def _note_call(
        self,
        op: Op,
        tensors: list[Tensor],
        results: list[Tensor],
        written: list[Tensor],
        has_data: bool,
    ) -> None:
        if any(t.layout != torch.strided or t.is_nested for t in results):
            return self._refuse("it makes sparse or nested tensors")
        external = [tensor for tensor in tensors if tensor not in self._values]
        if len(results) == 1 and not written and any(results[0] is t for t in external):
            return None  # Such as `weight.to(dtype)`, when it has that dtype.
        for tensor in written:
            before = self._values.get(tensor)
            if before is None or before.memory.is_external:
                return self._refuse("its forward writes to a buffer or a weight")
            before.memory.has_data |= has_data
            op.rewrites.append((before, self._define(tensor, before.memory)))
        for result in results:
            base = next((tensor for tensor in tensors if _overlap(result, tensor)), None)
            if base is None:
                memory = Memory(has_data=has_data)
            else:
                memory = self._values[base].memory if base in self._values else Memory(True)
            op.results.append(self._define(result, memory))
        return self.tape.segments[-1].append(op)

    def _op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Op:
        tensors = tensors_in((args, tuple(kwargs.values())))
        return Op(
            func,
            substitute(tuple(args), self._symbol),
            {key: substitute(value, self._symbol) for key, value in kwargs.items()},
            torch.is_grad_enabled(),
            autocast_dtype(self._device_type),
            [self._values[tensor] for tensor in tensors if tensor in self._values],
        )

    def _symbol(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            if (value := self._values.get(item)) is not None:
                value.requires_grad |= item.requires_grad  # A write to a view can change this.
                return value
            self.tape.constants.add(item)
            if item.grad_fn is not None and made_at(item.grad_fn) >= self._clock:
                self._refuse("part of it runs in TorchScript or a custom autograd function")
        if isinstance(item, torch.Generator) and not self._random.tracks(item):
            return FreshGenerator(item.device, item.get_state())
        return item

    def _define(self, tensor: Tensor, memory: Memory) -> Symbol:
        segment = len(self.tape.segments) - 1
        nbytes = tensor.numel() * tensor.element_size()
        strides = tensor.stride() if is_dense(tensor) else ()
        form = tensor.shape, strides, tensor.dtype, nbytes
        value = Symbol(segment, memory, *form, tensor.requires_grad)
        self._values[tensor] = value
        return value


def _provisional(site: Site, call: Call) -> Tensor:
    return call.provisional()


def _overlap(left: Tensor, right: Tensor) -> bool:
    return storage_key(left) == storage_key(right)


def _is_metadata(name: str) -> bool:
    return name in _METADATA or (name.startswith("is_") and name != "is_nonzero")
