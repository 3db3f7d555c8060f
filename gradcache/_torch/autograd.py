"""Questions about autograd's nodes and hooks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradcache._cleanup import finally_do

# Autograd numbers the nodes that a thread makes. The clock shows the number of the next one.
clock: Callable[[], int] = torch.autograd._get_sequence_nr
will_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined]  # In this backward pass.
in_functional_transform = torch._C._are_functorch_transforms_active


def made_at(node: Any) -> int:
    """What the clock showed when this node was made."""
    return node._sequence_nr()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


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


def hook_tables(leaf: Tensor) -> list[dict[int, Any]]:
    """The dictionaries in which autograd looks for this leaf's hooks, unless they are empty."""
    return [table for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]


@contextmanager
def hooked(leaf: Tensor, hook: Callable[[Tensor], Any]) -> Iterator[None]:
    """In here, the leaf has this hook."""

    def remove() -> None:
        table = leaf._backward_hooks or {}
        for key in [key for key in table if table[key] is hook]:
            del table[key]

    with finally_do(remove):
        leaf.register_hook(hook)
        yield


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
