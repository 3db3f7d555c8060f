"""The cache: join the micro-batches' outputs, and hand each its share of the gradient."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._cache.pieces import Pieces
from gradcache._device import cudagraphs
from gradcache._errors import UsageError
from gradcache._model import graphs
from gradcache._state.autocast import autocast_dtype

_CONTAINERS = (tuple, list, Mapping, SimpleNamespace)
_SELECT = "or return only what the loss needs, with `forward=`."


class Column:
    """One tensor output, across all micro-batches."""

    def __init__(self, name: str, first: Tensor, is_buffer: bool, expected: int) -> None:
        if first.layout != torch.strided or first.is_nested:
            raise UsageError(f"{name} is a sparse or nested tensor. Make it dense, {_SELECT}")
        if graphs.is_freed(first):
            raise UsageError(f"{name} is a parameter that FSDP has freed. Return its `.clone()`.")
        self.name = name
        self.pieces = Pieces(first, expected)
        self.shared = first.dim() == 0 or is_buffer or graphs.is_parameter_function(first)
        self.resembles_parameter = graphs.resembles_parameter(first)
        self.feeds_another = False  # Whether another output is computed from this one.
        self.was_differentiated = False
        self.last_trainable: int | None = None  # The last micro-batch in which it has a graph.
        self.is_finite: Tensor  # Set by `join`, before the loss can write to the result.
        self.grad: Tensor | None = None
        self._shares: Sequence[Tensor] = ()

    def add(self, output: Tensor) -> None:
        if output.requires_grad:
            self.last_trainable = len(self.pieces)
        if output.dtype != self.pieces.dtype:
            raise _unjoinable(self, self.pieces.dtype, output.dtype, len(self.pieces))
        self.pieces.append(output)

    @property
    def rows(self) -> list[int]:
        return [shape[0] for shape in self.pieces.shapes]

    def varies(self) -> Tensor:
        """For each micro-batch, whether its value differs from the first one's."""
        values = self.pieces.flat().view(len(self.pieces), self.pieces.shapes[0].numel())
        same = (values == values[0]) | (values.isnan() & values[0].isnan())
        return ~same.all(dim=1)

    def join(self) -> Tensor:
        joined = self.pieces[0].clone() if self.shared else self.pieces.concatenate()
        if self.last_trainable is not None:
            self.is_finite = joined.isfinite().all()
        return self.widen(joined)

    @staticmethod
    def widen(joined: Tensor) -> Tensor:
        """The cached gradient takes the latents' dtype, and would underflow in half precision."""
        is_half = joined.dtype in (torch.float16, torch.bfloat16)
        return joined.float() if is_half and autocast_dtype(joined.device.type) else joined

    def note_gradient(self, grad: Tensor) -> None:
        self.was_differentiated = True

    def share(self, index: int) -> Tensor | None:
        """The gradient for one micro-batch's output. A shared output's goes to just one."""
        if self.grad is None or self.shared:
            return self.grad if index == self.last_trainable else None
        if not self._shares:
            self._shares = self.grad.to_dense().split(self.rows)
        share, shape = self._shares[index], self.pieces.shapes[index]
        return share if share.shape == shape else share[:, : shape[1]]


class _Joined(torch.autograd.Function):
    """Where the loss's graph ends. Not a leaf, so the loss may change it in place, as usual."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, column: Column) -> Tensor:
        ctx.column = column
        ctx.set_materialize_grads(False)
        return column.join()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        if grad is not None:
            grad = grad.clone() if cudagraphs.in_use() else grad
            ctx.column.grad = grad if ctx.column.grad is None else ctx.column.grad + grad
        return None, None


class Latents:
    """One tower's outputs, without their graphs."""

    def __init__(self, name: str, modules: Sequence[nn.Module], expected: int) -> None:
        self._expected = expected  # Micro-batches, or 0 if that is not known.
        self.name = name
        self._modules = modules
        self.count = 0
        self.structure: _tree.Node | None = None
        self.columns: dict[int, Column] = {}  # By position among the leaves.
        self._constants: dict[int, Any] = {}

    def add(self, leaves: list[Any], structure: _tree.Node | None) -> None:
        if self.count == 0:
            self._begin(leaves, structure)
        elif problem := self.compare_structure(leaves, structure):
            raise UsageError(
                f"Outputs differ between micro-batches: in micro-batch {self.count}, {problem}. "
                f"Only tensors are joined. Keep the rest the same in every micro-batch, {_SELECT}"
            )
        for position, column in self.columns.items():
            column.add(leaves[position])
        self.count += 1

    def _begin(self, leaves: list[Any], structure: _tree.Node | None) -> None:
        _check_containers(structure, self.name)
        self.structure = structure
        buffers = {id(buffer) for module in self._modules for buffer in module._buffers.values()}
        for position, name in enumerate(_tree.paths(structure, self.name)):
            if isinstance(leaf := leaves[position], Tensor):
                self.columns[position] = Column(name, leaf, id(leaf) in buffers, self._expected)
            else:
                self._constants[position] = leaf
        if sum(leaves[position].requires_grad for position in self.columns) > 1:
            graph = graphs.Graph(leaves, since=0)
            for position, column in self.columns.items():
                column.feeds_another = graph.feeds_another(leaves[position])

    def compare_structure(self, leaves: list[Any], structure: _tree.Node | None) -> str | None:
        """How an output differs from the first, in anything but its tensors."""
        if structure != self.structure:
            now, first = (_describe(node, self.name) for node in (structure, self.structure))
            return f"the structure is {now}, not {first}"
        for position, column in self.columns.items():
            if not isinstance(leaves[position], Tensor):
                return f"{column.name} is a {type(leaves[position]).__name__}, not a tensor"
        for position, constant in self._constants.items():
            if not _equal(leaves[position], constant):
                name = _tree.paths(structure, self.name)[position]
                now, first = f"{leaves[position]!r:.60}", f"{constant!r:.60}"
                kind = type(constant).__name__
                return (
                    f"{name} is {now}, not {first}" if now != first else f"{name} is a new {kind}"
                )
        return None

    def join(
        self, input_rows: list[int | None], arrange: Callable[[int, Column, Tensor], Tensor]
    ) -> Any:
        """The output of the full batch, with a graph that ends at the cache."""
        columns = list(self.columns.values())
        for column in columns:
            _check_shapes(column, columns)
        for column in columns:
            column.shared = column.shared or _is_broadcast(column, columns, input_rows)
        leaves = dict(self._constants)
        for position, column in self.columns.items():
            if column.last_trainable is None:
                leaves[position] = column.join()
            else:
                leaves[position] = _Joined.apply(torch.empty(0, requires_grad=True), column)
                if column.feeds_another:
                    leaves[position].register_hook(column.note_gradient)
            leaves[position] = arrange(position, column, leaves[position])
        return _tree.unflatten([leaves[position] for position in sorted(leaves)], self.structure)

    @property
    def has_gradient(self) -> bool:
        return any(column.grad is not None for column in self.columns.values())

    def shares(
        self, index: int, outputs: list[Any], fill: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs of one micro-batch that the loss depends on, and their gradients.

        With `fill`, a shared output gets zeros where it would get nothing.
        """
        roots, grads = [], []
        for position, column in self.columns.items():
            share = column.share(index)
            if share is None and fill and column.grad is not None:
                share = torch.zeros_like(column.grad)
            if outputs[position].requires_grad and share is not None:
                roots.append(outputs[position])
                grads.append(share)
        return roots, grads


def _check_shapes(column: Column, columns: list[Column]) -> None:
    first = column.pieces.shapes[0]
    own = 0 if column.shared else 2 if _is_masked(column, columns) else 1  # Free dimensions.
    for index, shape in enumerate(column.pieces.shapes):
        if (len(shape), shape[own:]) != (len(first), first[own:]):
            raise _unjoinable(column, f"shape {tuple(first)}", tuple(shape), index)


def _unjoinable(column: Column, first: object, other: object, index: int) -> UsageError:
    return UsageError(
        f"{column.name} cannot be joined: it has {first} in micro-batch 0 and {other} in "
        f"micro-batch {index}. Outputs may differ only in their number of rows. Return "
        f"token-level outputs together with their mask, {_SELECT}"
    )


def _is_masked(column: Column, columns: list[Column]) -> bool:
    """Whether a column's length varies, and a mask among the outputs varies with it."""
    if len({shape[1:2] for shape in column.pieces.shapes}) == 1:
        return False
    shapes = [shape[:2] for shape in column.pieces.shapes]
    for mask in columns:
        if mask.last_trainable is None and mask.pieces.shapes == shapes:
            values = mask.pieces.flat()
            if values.dtype == torch.bool or ((values == 0) | (values == 1)).all():
                return True
    return False


def _is_broadcast(column: Column, columns: list[Column], input_rows: list[int | None]) -> bool:
    """Whether this is a constant that only looks like rows: a scale of shape [1], prototypes."""
    first, rows = column.pieces[0], column.rows
    embeddings = (c for c in columns if not c.shared and c.pieces[0].is_floating_point())
    trainable = (c for c in columns if not c.shared and c.last_trainable is not None)
    has_other_rows = (
        (first.is_floating_point() or rows[0] == 1)
        and (column.last_trainable is not None or first.dim() > 1 or rows[0] == 1 or input_rows[0])
        and rows != input_rows
        and any(other.rows != rows for other in embeddings)
        # Weights or labels that happen to be equal have the rows of what they belong to.
        and not (column.last_trainable is None and any(c.rows == rows for c in trainable))
    )
    return bool(
        (has_other_rows or column.resembles_parameter)
        and len(set(column.pieces.shapes)) == 1
        and not column.varies().any()
    )


def _check_containers(node: _tree.Node | None, name: str) -> None:
    """Another object may hold more than its tensors show: a distribution has its batch shape."""
    if node is None:
        return
    if not (issubclass(node.kind, _CONTAINERS) or dataclasses.is_dataclass(node.kind)):
        raise UsageError(
            f"{name} is a {node.kind.__name__}, which cannot be joined. Return its tensors in a "
            "tuple, mapping or dataclass (with `forward=` if need be), and build it in the loss."
        )
    for key, child in zip(node.keys, node.children, strict=True):
        _check_containers(child, _tree.child_path(name, node.kind, key))


def _equal(left: Any, right: Any) -> bool:
    if left is right:
        return True
    return type(left) is type(right) and not hasattr(left, "__array__") and bool(left == right)


def _describe(node: _tree.Node | None, root: str) -> str:
    return "one value" if node is None else f"a {node.kind.__name__} of {_tree.paths(node, root)}"
