"""The private names of torch that gradcache relies on. Check these after upgrading torch.

Each is here because torch has no public way to do the same, unless its comment gives a measurement.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm  # The base of all its kinds.
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.utils import _python_dispatch

__all__ = ["BatchNorm", "Convolution"]

_C: Any = torch._C

# Tensors: who shares their memory, and whether they were written to.

as_plain_tensors = _C.DisableTorchFunctionSubclass  # In here, subclasses override nothing.
outside_modes = _C.DisableTorchFunction  # This also bypasses every `TorchFunctionMode`.
outside_transforms = _C._DisableFuncTorch  # In here, those of `torch.func` do not apply.
is_transformed = _C._functorch.is_functorch_wrapped_tensor  # Then it has no storage.
copy_on_write = torch._lazy_clone  # The loss may write to the cache, but rarely does.
norms = torch._foreach_norm  # One kernel for all weights.


def version(tensor: Tensor) -> int:
    """A count that goes up with every write in place, except those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def storage_key(tensor: Tensor) -> int:
    """A number that is equal for a tensor and its views, even if they have no address."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor uses its storage."""
    return _C._storage_Use_Count(storage_key(tensor)) == 2  # Python's handle counts too.


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, or all of any other, without a graph."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def reshaped_result(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view of a new tensor. Autograd does not track it as one, so a write costs no copy."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


# Autograd: when a node was made, what it holds, and how to run it.

# Autograd numbers the nodes that a thread makes, which tells new ones from old.
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
will_run = _C._will_engine_execute_node  # Whether the running backward pass reaches a node.
in_functional_transform = _C._are_functorch_transforms_active


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def forward_class(node: Any) -> Any:
    """The custom autograd function that made this node."""
    return node._forward_cls


def result_shape(node: Any) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def took_batch_statistics(node: Any) -> bool:
    return "BatchNorm" in node.name() and getattr(node, "_saved_training", False)


def embedding_lookup(node: Any) -> tuple[Tensor, Tensor, int] | None:
    """The table, the indices and the padding index, if this node is a plain lookup in a leaf."""
    if node.name() != "EmbeddingBackward0" or node._saved_sparse or node._saved_scale_grad_by_freq:
        return None
    table = getattr(node.next_functions[0][0], "variable", None)
    # Unpacking under a hook would set off a checkpoint's recomputation. Older torch cannot tell.
    if table is None or getattr(node._raw_saved_indices, "unpack_hook", True):
        return None
    padding = node._saved_padding_idx  # Without one, this is -1 as an unsigned number.
    return table, node._saved_indices, padding if padding < len(table) else -1


def saved_tensors(node: Any) -> Iterator[Any]:
    """What a node keeps for its backward pass, unless that is packed by a hook."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        with suppress(RuntimeError):  # A tensor that was overwritten is the backward's to report.
            raw = getattr(node, f"_raw_saved_{name}")
            raws = raw if isinstance(raw, tuple) else [raw]
            # Unpacking under a hook would set off a checkpoint's recomputation.
            if all(getattr(each, "unpack_hook", None) is None for each in raws):
                is_custom = hasattr(node, "apply")
                saved = getattr(node, "saved_tensors" if is_custom else f"_saved_{name}")
                yield from saved if isinstance(saved, tuple) else [saved]


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    prefix = "_raw_saved_"
    return [name.removeprefix(prefix) for name in dir(kind) if name.startswith(prefix)]


def leaf_hook_tables(leaf: Tensor) -> list[dict[int, Any]]:
    """The dictionaries in which autograd looks for this leaf's hooks, unless they are empty."""
    return [table for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]


def run_backward(
    roots: list[Any], grads: list[Tensor], retain_graph: bool, inputs: Any, accumulates: bool = True
) -> None:
    """`torch.autograd.backward` without its checks in Python.

    Those cost a small model a tenth, and import SymPy at their first use. If it does not
    accumulate, only the hooks of `inputs` see their gradients.
    """
    arguments = tuple(roots), tuple(grads), retain_graph, False, tuple(inputs or ())
    torch.autograd.graph._engine_run_backward(
        *arguments, allow_unreachable=True, accumulate_grad=accumulates
    )


def after_backward(callback: Callable[[], Any]) -> None:
    """From inside a backward pass: call this when the pass, and its other callbacks, are done."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


# Modules: the tables in which they keep buffers, parameters and hooks. The public iterators skip
# entries of None and repeated tensors, and cannot put an entry back.

_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[kind] for kind in _HOOKS if kind in vars(module)]


def buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """These modules' own buffers, without those of their submodules."""
    return [x for module in modules for x in module._buffers.values() if x is not None]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def contents_of(module: nn.Module) -> list[Any]:
    """A module's parameters, submodules, forward hooks and the attributes that its author set."""
    return [
        *module._parameters.values(),
        *module._modules.values(),
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *[item for key, item in vars(module).items() if key not in _INTERNALS],
    ]


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that was given to `torch.compile`, if this is its result."""
    children = module._modules  # A scripted module's has no `get`.
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def batch_counters(modules: Iterable[nn.Module]) -> list[Tensor]:
    name = "num_batches_tracked"
    counters = (module._buffers[name] for module in modules if name in module._buffers)
    return [counter for counter in counters if counter is not None]


def is_recomputed_weight(module: nn.Module, name: str) -> bool:
    """Whether weight norm, spectral norm or pruning sets this attribute anew in each forward."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


def hooks_of(modules: Iterable[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Each hook that runs with these modules, after a name for what it is on."""
    for kind in _HOOKS:
        for hook in getattr(nn.modules.module, f"_global{kind}").values():
            yield "every module", hook
        for module in modules:
            yield from ((f"a {type(module).__name__}", h) for h in getattr(module, kind).values())


@contextmanager
def hooks_removed(modules: Iterable[nn.Module], package: str) -> Iterator[None]:
    """In here, the forward hooks that a package has put on these modules do not run."""
    tables = [t for m in modules for t in (m._forward_pre_hooks, m._forward_hooks) if t]
    saved = [dict(table) for table in tables]
    try:
        for table, hooks in zip(tables, saved, strict=True):
            for key, hook in hooks.items():
                if getattr(hook, "__module__", "").startswith(package):
                    del table[key]
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.clear()
            table.update(hooks)


# Modes and settings: torch can enter them, but not tell which are in force.

kernels_without_autocast = _C._DisableAutocast  # Python code still sees autocast on.
function_modes = overrides._get_current_function_mode_stack


def set_function_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    while _C._len_torch_function_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def hooks_for_saved_tensors() -> tuple[Any, Any] | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees each operation below autograd and autocast.

    torch's own base class also sets flags for the whole process, and imports the compiler.
    """

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _python_dispatch._pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def backend_switch(name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The getter and the setter of a switch that `torch.backends` cannot read in full."""
    get, set_ = getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")
    return get, lambda value: set_(*value) if isinstance(value, tuple) else set_(value)


def float32_switch(backend: str, operation: str) -> tuple[Callable[[], str], Callable[..., Any]]:
    """Likewise for a `fp32_precision`, of which some public setters change another one."""
    get, set_ = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return functools.partial(get, backend, operation), functools.partial(set_, backend, operation)


def compiler() -> Any:
    """The module that holds the stance. None until `torch.compile` has imported it."""
    return sys.modules.get("torch._dynamo.eval_frame")


def get_stance() -> Any:
    """What `torch.compiler.set_stance` chose."""
    return getattr(compiler(), "_stance", None)


def set_stance(stance: Any) -> None:
    """Takes a name too, or None for the default."""
    is_named = stance is None or isinstance(stance, str)
    compiler()._set_stance(compiler().DynamoStance(stance or "default") if is_named else stance)


def cudagraph_marks() -> Any:
    """What counts the calls of `cudagraph_mark_step_begin`. None until a graph was compiled."""
    return getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "MarkStepBox", None)
