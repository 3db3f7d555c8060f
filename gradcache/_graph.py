"""Questions about an autograd graph: which leaves it reaches, and what it shares."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# Functions of one tensor, which cannot bring in anything from the micro-batch.
_UNARY = (
    *("Exp", "Log", "Neg", "Reciprocal", "Sigmoid", "Softplus", "Tanh", "Abs"),
    *("Clone", "ToCopy", "Alias", "T", "Transpose"),
)
_UNARY_NODES = {f"{name}Backward0" for name in (*_UNARY, "ClampMin", "ClampMax")} | {
    "ClampBackward1"
}


def clock() -> int:
    """Autograd numbers its nodes as they are made. This is the number of the next one."""
    return torch.autograd._get_sequence_nr()


class Graph:
    """One walk from `roots` to the leaves. `since` is the `clock()` from before they were made."""

    def __init__(self, roots: Iterable[Any], since: int) -> None:
        self.leaves: list[Tensor] = []
        self.nodes: list[Any] = []
        self.borrowed: list[Any] = []  # The older nodes that the new ones read directly.
        pending: list[tuple[Any, bool]] = []
        for root in roots:
            if isinstance(root, Tensor) and root.requires_grad:
                pending.append((root.grad_fn, True))
                if root.is_leaf:
                    self.leaves.append(root)
        seen = {None}
        while pending:
            node, from_new = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                self.leaves.append(node.variable)
                continue
            self.nodes.append(node)
            # Autocast shares its casts of the weights. They save nothing, so they do not matter.
            is_new = node._sequence_nr() >= since or node.name() == "ToCopyBackward0"
            if from_new and not is_new:
                self.borrowed.append(node)
            pending += [(parent, from_new and is_new) for parent, _ in node.next_functions]


def is_parameter_function(tensor: Tensor) -> bool:
    """Whether this is a parameter, or as plain a function of one as `logit_scale.exp()`."""
    node: Any = tensor.grad_fn
    while node is not None and node.name() in _UNARY_NODES:
        node = node.next_functions[0][0]
    return isinstance(tensor, nn.Parameter) or isinstance(
        getattr(node, "variable", None), nn.Parameter
    )
