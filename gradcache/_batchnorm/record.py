"""Makes a trace from the torch calls of one real forward."""

import dis
import inspect
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from gradcache import _tree
from gradcache._batchnorm.intercept import (
    CallTable,
    Handler,
    Intercept,
    callers,
    checkpoint_node,
    refusing_derivatives,
)
from gradcache._batchnorm.statistics import Call, Statistics
from gradcache._batchnorm.trace import (
    SCALARS,
    Captured,
    CustomFunction,
    FreshGenerator,
    Identity,
    Memory,
    Op,
    Symbol,
    Trace,
    Untraceable,
    substitute,
    tensors_in,
)
from gradcache._compat import (
    batch_counters,
    forward_class,
    in_functional_transform,
    next_sequence_number,
    saved_tensors,
    sequence_number,
    storage_key,
    version,
)
from gradcache._graphs import Graph
from gradcache._inputs import subclasses
from gradcache._inputs.reader import MicroBatch
from gradcache._precision import autocast_dtype
from gradcache._tensors import is_dense, is_plain
from gradcache._tower import Tower

# What a tensor tells without its values. Shapes are checked when the trace runs.
_METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"),
    *("dtype", "device", "layout", "requires_grad", "element_size", "itemsize", "get_device"),
    *("result_type", "_version", "__hash__", "storage_offset"),
}
# A module's backward hooks show as a read of `grad_fn`.
_AUTOGRAD = {
    *("backward", "grad", "grad_fn", "register_hook", "retain_grad"),
    "register_post_accumulate_grad_hook",
}
_ASSIGNMENTS = "STORE_FAST", "STORE_DEREF", "DELETE_FAST"
_UNKNOWN = object()


@dataclass
class Externals:
    """What is known of the tensors that a forward reads and was not seen to make."""

    # Each one's first reader, by the index of the micro-batch. The model's own tensors have -1.
    readers: WeakIdKeyDictionary
    written: set[Tensor] = field(default_factory=set)


class Recorder(Intercept):
    """Makes a trace. A reason not to trace is noted, not raised, so the forward ends normally.

    A trace that `is_shared` will serve all micro-batches of one shape. So anything that could make
    the Python between the calls act differently on another micro-batch is such a reason.
    """

    def __init__(
        self,
        tower: Tower,
        calls: CallTable,
        batch: MicroBatch,
        externals: Externals,
        is_shared: bool,
        normalize: Handler = lambda _, call: refusing_derivatives(call.provisional),
    ) -> None:
        super().__init__(calls, batch, normalize)
        self.trace = Trace()
        self.has_news = False  # It found more externals, so the forward must be recorded again.
        self._tower, self._batch, self._externals = tower, batch, externals
        self._is_shared, self._reason = is_shared, ""
        self._counters = set(batch_counters(tower.modules))
        self._values = WeakIdKeyDictionary()
        self._functions: dict[int, tuple[Op, int]] = {}  # Custom ones and their segments, by node.
        self._running: set[int] = set()  # The storages of running statistics.
        self._consulted: set[int] = set()  # Those outside the trace whose values a call has used.
        self._fed: set[Tensor] = set()  # The externals that data was written to.

    def record(self, inputs: list[Any], repeats: Trace | None = None) -> _tree.Flat:
        """Call the model, which fills `trace`, and return its outputs.

        If it `repeats` a trace, that one's draws and graph are not looked for again.
        """
        tower, trace = self._tower, self.trace
        self._is_repeat, trace.draws = repeats is not None, repeats.draws if repeats else {}
        self._began, self._start = next_sequence_number(), tower.random.capture()
        self._latest = self._start  # The generators, as they were when this segment began.
        for leaf in inputs:
            if isinstance(leaf, Tensor) and leaf not in self._values:
                self._define(leaf, Memory(has_data=True))
            trace.inputs.append(self._values[leaf] if isinstance(leaf, Tensor) else None)
        outputs = tower.first_call(self._batch, inputs, self)
        trace.outputs, trace.structure = list(map(self._symbol, outputs.items)), outputs.structure
        self._note_draws()
        returned = (x for x in outputs.items if is_dense(x) and self._is_external(x))
        if self._running & {*self._consulted, *map(storage_key, returned)}:
            self._refuse("it uses the running statistics that BatchNorm is moving")
        if self._is_shared and tower.random.python_has_moved(self._start):
            self._refuse("it draws from Python's or NumPy's random generators")
        if not self._is_repeat:
            self._note_graph(Graph(outputs.items, self._began).nodes)
        if self._reason:
            raise Untraceable(self._reason)
        trace.drop_dead_calls()
        return outputs

    def _refuse(self, reason: str) -> None:
        self._reason = self._reason or reason

    def _has_drawn(self) -> bool:
        return self._tower.random.capture() != self._start

    def _note_draws(self) -> None:
        if self._is_repeat:
            return
        before, self._latest = self._latest, self._tower.random.capture()
        if self._tower.random.reseeds_cudnn or self._latest != before:
            self.trace.draws[len(self.trace.segments) - 1] = before

    def _note_graph(self, nodes: list[Any]) -> None:
        saved = {storage_key(x): x.nbytes for n in nodes for x in saved_tensors(n) if is_plain(x)}
        resident = {storage_key(x) for x in self._tower.encoder.reachable.weights if is_dense(x)}
        self.trace.graph_bytes = sum(size for key, size in saved.items() if key not in resident)
        seen = {value.node for ops in self.trace.segments for op in ops for value in op.results}
        for node in nodes:
            is_custom = isinstance(node, BackwardCFunction) or "CppNode" in node.name()
            is_unseen = (
                is_custom
                and sequence_number(node) >= self._began
                and sequence_number(node) not in seen
            )
            if is_unseen and not _is_checkpoint(node):
                self._refuse(f"it runs a custom autograd function out of sight ({node.name()})")

    def batch_norm(self, stats: Statistics, call: Call) -> Tensor:
        if self._enclosing_function():
            self._refuse("it calls BatchNorm inside a custom autograd function")
        if any(self._owner(tensor) is None for tensor in call.running):
            self._refuse("it gives BatchNorm a copy of the running statistics")
        op = self._op(stats.normalize, call.arguments, {})
        if not isinstance(op.args[0], Symbol):
            self._refuse("it applies BatchNorm to a tensor that does not come from its input")
        self._running.update(map(storage_key, call.running))
        self._note_draws()
        self.trace.order.append(stats)
        self.trace.segments.append([op])
        result = super().batch_norm(stats, call)
        op.results.append(self._define(result, Memory(has_data=True)))
        return result

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", str(func))
        if name == "__set__" and func.__self__.__name__ == "data" and self._is_external(args[0]):
            self._note_write(args[0], self._op(func, args[1:], {}))
            return func(*args)
        name = func.__self__.__name__ if name == "__get__" else name
        self._check(name, args)
        if self._reason or name in _METADATA or (name.startswith("is_") and name != "is_nonzero"):
            return func(*args, **kwargs)
        inside = self._enclosing_function()
        if name == "_set_grad_enabled":
            return func(self._grad_mode(*args))

        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        versions = [version(tensor) for tensor in tensors]
        op = self._op(func, args, kwargs)
        op.inside = inside
        result = func(*args, **kwargs)
        results = list(tensors_in(result))
        written = [t for t, before in zip(tensors, versions, strict=True) if version(t) != before]
        if name in ("type", "_base") and not results:  # Without a tensor, these are metadata too.
            return result

        if written or not (tensors and results and _overlap(results[0], tensors[0])):  # No view.
            self._consulted.update(storage_key(t) for t in tensors if self._is_external(t))
        if not results and not written:
            if self._is_shared and (_has_data(op) or (op.reads and self._has_drawn())):
                self._refuse(f"Python reads a tensor's values ({name})")
        elif external := list(filter(self._is_external, written)):
            for tensor in external:
                self._note_write(tensor, op)
        else:
            self._note_call(op, tensors, results, written)
        return result

    def _check(self, name: str, args: Any) -> None:
        """Refuse the calls whose effect on the gradient a trace would miss."""
        if name in _AUTOGRAD or name == "__set__":
            self._refuse(f"it has a backward hook, uses autograd or sets a tensor's field ({name})")
        if name == "requires_grad_" and self._is_external(args[0]):
            self._refuse("its forward freezes or unfreezes a weight")
        if name.startswith("as_strided"):
            self._refuse("it reads memory by its strides, which an offloaded tensor does not keep")
        if in_functional_transform():
            self._refuse("it uses a transform of torch.func")

    def _owner(self, tensor: Tensor) -> Tensor | None:
        """The external that this tensor is, or is a view of."""
        return value.memory.owner if (value := self._values.get(tensor)) else tensor

    def _is_external(self, tensor: Tensor) -> bool:
        return self._owner(tensor) is not None

    def _note_write(self, tensor: Tensor, op: Op) -> None:
        """A write to the model's state is left to the real forward. The trace reads copies."""
        if (owner := self._owner(tensor)) is None or owner in self._counters:
            return
        if owner.requires_grad:
            self._refuse("its forward writes to a trainable weight")
        if _has_data(op):
            self._fed.add(owner)
        self.has_news |= owner not in self._externals.written
        self._externals.written.add(owner)

    def _note_call(
        self, op: Op, tensors: list[Tensor], results: list[Tensor], written: list[Tensor]
    ) -> None:
        if any(t.layout != torch.strided or t.is_nested for t in results):
            return self._refuse("it makes sparse or nested tensors")
        is_unchanged = len(results) == 1 and not written and any(results[0] is t for t in tensors)
        if is_unchanged and results[0] not in self._values:
            return None  # Such as `weight.to(dtype)`, when it has that dtype.
        for tensor in written:
            before = self._values[tensor]
            if op.inside and any(value.memory is before.memory for value in op.inside.reads):
                self._refuse("a custom autograd function writes to its input")
            before.memory.has_data |= _has_data(op)
            op.rewrites.append((before, self._define(tensor, before.memory)))
        for result in results:
            base = next((tensor for tensor in tensors if _overlap(result, tensor)), None)
            if base is None:
                memory = Memory(has_data=_has_data(op))
            else:
                memory = self._values[base].memory if base in self._values else Memory(base)
            op.results.append(self._define(result, memory))
        return self.trace.segments[-1].append(op)

    def _op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Op:
        reads: list[Symbol] = []

        def read(item: Any) -> Any:
            if type(value := self._symbol(item)) is Symbol:
                reads.append(value)
            return value

        args = substitute(tuple(args), read)
        kwargs = {key: substitute(value, read) for key, value in kwargs.items()}
        autocast = autocast_dtype(self._tower.encoder.device_type)
        return Op(func, args, kwargs, torch.is_grad_enabled(), autocast, reads)

    def _symbol(self, item: Any) -> Any:
        """What stands for this argument in the trace."""
        if isinstance(item, torch.Generator) and not self._tower.random.tracks(item):
            return FreshGenerator(item.device, item.get_state())
        if not isinstance(item, Tensor):
            return item
        value, node = self._values.get(item), item.grad_fn
        is_new = node is not None and sequence_number(node) >= self._began
        if is_new and isinstance(node, BackwardCFunction):
            return self._custom_output(item, value)
        if (owner := value.memory.owner if value else item) in self._externals.written:
            if self._is_shared and owner in self._fed:
                self._refuse("it reads a buffer to which it has written data")
            return item.clone() if self._is_shared else self._capture(item, is_state=True)
        if value is not None:
            value.requires_grad |= item.requires_grad  # A write to a view can change this.
            return value
        if is_new:
            self._refuse("part of it runs out of sight, as TorchScript does")
        self.has_news |= self._is_shared and item not in self._externals.readers
        is_own = self._externals.readers.setdefault(item, self._batch.index) == self._batch.index
        if is_own and not self._is_shared and is_plain(item) and not item.requires_grad:
            return self._capture(item, is_state=False)
        return item

    def _capture(self, tensor: Tensor, is_state: bool) -> Symbol:
        """State gets a symbol for this read alone, since it may change before the next."""
        copy = subclasses.plain(tensor).detach().clone()
        op = self._op(Captured(copy, copy.device), (), {})
        op.results.append(self._define(copy if is_state else tensor, Memory(has_data=True)))
        self.trace.segments[-1].append(op)
        return op.results[0]

    def _enclosing_function(self) -> Op | None:
        """The call of the custom autograd function whose forward is running, if there is one."""
        if torch.is_grad_enabled() or not self._tower.is_training:
            return None
        if not (found := list(filter(None, map(_function_call, callers())))):
            return None
        cls, args, node = found[-1]
        if node not in self._functions:
            op = self._op(CustomFunction(cls), args, {})
            op.grad = True
            self.trace.segments[-1].append(op)
            self._functions[node] = op, len(self.trace.segments) - 1
        return self._functions[node][0]

    def _grad_mode(self, asked: bool) -> bool:
        """Reentrant checkpointing is traced as the plain calls that its backward pass makes."""
        outside = (f for f in callers() if f.f_globals.get("__name__") != torch.no_grad.__module__)
        if not (node := next(map(checkpoint_node, outside), None)):
            return asked
        # The checkpoint will replace the `grad_fn` by which a custom function's output is known.
        for tensor in list(self._values) if self._functions else ():
            if tensor.grad_fn is not None and sequence_number(tensor.grad_fn) in self._functions:
                self._symbol(tensor)
        return bool(node.next_functions)

    def _custom_output(self, tensor: Tensor, value: Symbol | None) -> Any:
        """From now on the tensor comes from the function, and the calls inside that are dead."""
        node: Any = tensor.grad_fn
        if value and (
            value.node is not None if _is_checkpoint(node) else value.node == sequence_number(node)
        ):
            return value
        op, segment = self._functions.get(sequence_number(node)) or self._identity_call(node, value)
        items: list[Any] = []
        substitute(op.args if op else (), items.append)
        is_simple = all(isinstance(item, (Symbol, Tensor, *SCALARS)) for item in items)
        if op is None or value in op.reads or not is_simple:
            self._refuse(f"its custom autograd function cannot be run alone ({node.name()})")
            return tensor
        aliased = (read.memory for read in op.reads if value and read.memory is value.memory)
        op.func.outputs.append(tensor.output_nr)
        op.results.append(self._define(tensor, next(aliased, Memory(has_data=True))))
        op.results[-1].segment = segment
        return op.results[-1]

    def _identity_call(self, node: Any, value: Symbol | None) -> tuple[Op | None, int]:
        """A forward that only returns its input makes no call. torch then makes a view of that."""
        ops = self.trace.segments[value.segment] if value else []
        view = next((op for op in ops if value in op.results and op.func is Tensor.view_as), None)
        is_simple = all(isinstance(item, SCALARS) for item in vars(node).values())
        if not (view and is_simple and len(node.next_functions) == 1) or node.saved_tensors:
            return None, 0
        ctx = SimpleNamespace(**vars(node), needs_input_grad=node.needs_input_grad)
        function = CustomFunction(Identity, (forward_class(node), ctx))
        op = Op(function, view.args[:1], {}, True, view.autocast, view.reads[:1])
        ops.insert(ops.index(view), op)
        return op, view.results[0].segment

    def _define(self, tensor: Tensor, memory: Memory) -> Symbol:
        form = tensor.shape, tensor.stride() if is_dense(tensor) else (), tensor.dtype
        node = None if tensor.grad_fn is None else sequence_number(tensor.grad_fn)
        value = Symbol(len(self.trace.segments) - 1, memory, *form, tensor.requires_grad, node)
        self._values[tensor] = value
        return value


def _function_call(frame: FrameType) -> tuple[Any, list[Any], int] | None:
    """The class, arguments and node number, if this frame is a custom autograd function's forward.

    torch does not show `Function.apply` to a mode. The arguments are left unknown if the forward
    has assigned to one of them by now.
    """
    code = frame.f_code
    if code.co_name not in ("forward", "decorate_fwd") or checkpoint_node(frame):
        return None
    names, rest, keywords, values = inspect.getargvalues(frame)
    args = [*map(values.get, names), *values.get(rest or "", ())]
    if args and isinstance(args[0], BackwardCFunction):
        cls, args, node = forward_class(args[0]), args[1:], sequence_number(args[0])
    elif args and not isinstance(args[0], torch.nn.Module):  # One with `setup_context`.
        kinds = torch.autograd.Function.__subclasses__()
        cls = next((k for k in kinds if getattr(k.forward, "__code__", None) is code), None)
        node = next_sequence_number() - 1  # Its node is the latest that was made.
    else:
        return None
    is_changed = values.get(keywords or "") or any(
        offset < frame.f_lasti and name in (*names, rest) for offset, name in _assignments(code)
    )
    return cls and (cls, [_UNKNOWN] if is_changed else args, node)


@lru_cache
def _assignments(code: CodeType) -> list[tuple[int, str]]:
    stores = (x for x in dis.get_instructions(code) if x.opname.startswith(_ASSIGNMENTS))
    return [(x.offset, name) for x in stores for name in _tree.flatten(x.argval).items]


def _is_checkpoint(node: Any) -> bool:
    return node.name() == "CheckpointFunctionBackward"


def _has_data(op: Op) -> bool:
    return any(value.memory.has_data for value in op.reads)


def _overlap(left: Tensor, right: Tensor) -> bool:
    return storage_key(left) == storage_key(right)
