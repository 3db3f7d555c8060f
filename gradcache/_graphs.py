"""Questions about an autograd graph: which leaves it reaches, and what it shares."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from gradcache._compat import sequence_number

# Functions of one tensor, which cannot bring in anything from the micro-batch.
_UNARY = re.compile(
    "(Exp|Log|Neg|Reciprocal|Sigmoid|Softplus|Tanh|Abs|Clone|ToCopy|Alias|T|Transpose"
    r"|Clamp|ClampMin|ClampMax)Backward\d"
)
_ARITHMETIC = re.compile(r"(Add|Sub|Rsub|Mul|Div|Pow|Sqrt|LinalgVectorNorm|Expand)Backward\d")


class Graph:
    """One walk from `roots` to the leaves. `since` is a sequence number from before them."""

    def __init__(self, roots: Iterable[Any], since: int) -> None:
        self.leaves: list[Tensor] = []
        self.nodes: list[Any] = []
        self.borrowed: list[Any] = []  # The older nodes that the new ones read directly.
        pending: list[tuple[Any, bool]] = []
        self.has_reentrant_checkpoint = False
        for root in roots:
            if isinstance(root, GradientEdge):
                pending.append((root.node, True))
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
            self.has_reentrant_checkpoint |= type(node).__name__ == "CheckpointFunctionBackward"
            # Autocast shares its casts of the weights. They save nothing, so they do not matter.
            is_new = sequence_number(node) >= since or node.name() == "ToCopyBackward0"
            if from_new and not is_new:
                self.borrowed.append(node)
            pending += [(parent, from_new and is_new) for parent, _ in node.next_functions]

    def feeds_another(self, root: Tensor) -> bool:
        edge = root.grad_fn, root.output_nr
        return root.grad_fn is not None and any(edge in node.next_functions for node in self.nodes)


class GraphInfo:
    """What the graphs of a step have shown so far."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        # The leaves that can get a gradient, in the order in which they were found.
        self.trainables = dict.fromkeys(weight for weight in weights if weight.requires_grad)
        self.reached: set[Tensor] = set()  # The leaves that a graph has led to.
        self.latest: list[Tensor] = []  # The leaves of the graph that was added last.
        self.shares_graph = False  # Whether several backward passes go through the same nodes.
        self.has_reentrant_checkpoint = False

    def add(self, roots: Iterable[Any], since: int) -> Graph:
        graph = Graph(roots, since)
        self.trainables.update(dict.fromkeys(graph.leaves))
        self.reached.update(graph.leaves)
        self.latest = graph.leaves
        self.shares_graph |= bool(graph.borrowed)
        self.has_reentrant_checkpoint |= graph.has_reentrant_checkpoint
        return graph


def is_parameter_function(tensor: Tensor) -> bool:
    """Whether this is a parameter, or as plain a function of one as `logit_scale.exp()`."""
    node: Any = tensor.grad_fn
    while node is not None and _UNARY.fullmatch(node.name()) and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", tensor), nn.Parameter)


def resembles_parameter(tensor: Tensor) -> bool:
    """Whether this is arithmetic on parameters of its own shape, such as normalised prototypes."""
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            if not isinstance(node.variable, nn.Parameter) or node.variable.shape != tensor.shape:
                return False
        elif not (_UNARY.fullmatch(node.name()) or _ARITHMETIC.fullmatch(node.name())):
            return False
        pending += [parent for parent, _ in node.next_functions]
    return tensor.grad_fn is not None
