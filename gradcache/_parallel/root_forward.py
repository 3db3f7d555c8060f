"""Calls a part or a method of a sharded model as if it were the model's forward.

FSDP2 and ZeRO-3 gather the outermost module's parameters, and begin an iteration, in hooks around
that module's forward. A tower or a method that is called directly would pass none of them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradcache import _tree
from gradcache._compat import hooks_removed
from gradcache._parallel.deepspeed import wrapped_module

Tensors = tuple[Tensor, ...]


def as_root_forward(
    wrapper: nn.Module, call: Callable[[nn.Module, Any], Any], part: nn.Module, batch: Any
) -> Any:
    """`call(part, batch)`, between the hooks of an FSDP2 root or of a DeepSpeed engine's module."""
    inner = wrapped_module(wrapper)
    root, package = (wrapper, "torch.distributed.fsdp") if inner is None else (inner, "deepspeed")

    def hooks(table: dict[int, Any]) -> list[tuple[int, Any]]:
        return [
            (k, h) for k, h in table.items() if getattr(h, "__module__", "").startswith(package)
        ]

    def before(inputs: Tensors) -> Tensors:
        for key, hook in hooks(root._forward_pre_hooks):
            if key in root._forward_pre_hooks_with_kwargs:
                inputs, _ = hook(root, inputs, {}) or (inputs, {})
            else:
                inputs = hook(root, inputs) or inputs
        return inputs

    def after(outputs: Tensors) -> Tensors:
        for _, hook in hooks(root._forward_hooks):
            outputs = hook(root, (), outputs) or outputs
        return outputs

    batch = _through(before, batch)
    with hooks_removed([root], package):  # In case `call` calls the root itself.
        output = call(part, batch)
    return _through(after, output)


def _through(function: Callable[[Tensors], Tensors], value: Any) -> Any:
    """Pass all of a nested value's tensors through the function at once."""
    items, structure = _tree.flatten(value)
    results = iter(function(tuple(item for item in items if isinstance(item, Tensor))))
    return _tree.unflatten(
        [next(results) if isinstance(x, Tensor) else x for x in items], structure
    )
