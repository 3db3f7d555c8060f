"""One tensor output of every micro-batch, end to end in a single block of memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradcache import _cudagraphs, _graphs
from gradcache._cache.layout import Layout
from gradcache._compat import copy_on_write
from gradcache._errors import InexactError, UsageError
from gradcache._inputs.subclasses import without_metadata
from gradcache._precision import autocast_dtype
from gradcache._tensors import is_plain

SELECT = "or return only what the loss needs, with `forward=`."
_LARGE = 2**22  # Bytes. A larger block gets its full size only with the second piece.


class CachedOutput:
    """Copies of one output, a piece for each micro-batch, and later their gradient.

    A copy lets go of the output's base, and of memory that the next call overwrites. One block
    also keeps the process small: a little tensor left among each micro-batch's large ones would
    stop the host's allocator from reusing their space.
    """

    def __init__(
        self, name: str, first: Tensor, expected: int, is_buffer: bool, feeds_another: bool
    ) -> None:
        if first.layout != torch.strided or first.is_nested:
            raise UsageError(f"{name} is a sparse or nested tensor. Make it dense, {SELECT}")
        self.name, self.dtype, self.device = name, first.dtype, first.device
        self.is_parameter = is_buffer or _graphs.is_parameter_function(first)  # Or a buffer.
        self.is_constant = first.dim() == 0 or self.is_parameter
        self.resembles_parameter = _graphs.resembles_parameter(first)
        self.shapes: list[torch.Size] = []
        self.last_trainable: int | None = None  # The last micro-batch in which it has a graph.
        self.layout = Layout()  # How it was joined.
        self.grad: Tensor | None = None
        self.was_differentiated = False  # Whether the loss took a gradient with respect to it.
        self._feeds_another = feeds_another  # Whether the model computes another output from it.
        first = without_metadata(first)
        self._expected_size = size = first.numel() * max(expected, 1)
        if size * first.element_size() > _LARGE:  # It may be given up before the second piece.
            size = first.numel()
        self._block = first.new_empty((size,), requires_grad=False)
        self._ends = [0]
        # Views for the pieces, for as long as all are like the first. One call makes them quickest.
        self._views = self._block.view(-1, *first.shape).unbind() if size else ()
        self._slices: Sequence[Tensor] = ()

    def add(self, output: Tensor) -> None:
        index, shape = len(self.shapes), output.shape
        if output.requires_grad:
            self.last_trainable = index
        if output.dtype != self.dtype:
            raise self.unjoinable(self.dtype, output.dtype, index)
        used = self._ends[-1]
        end = used + shape.numel()
        if end > self._block.numel():
            size = max(end, used * 3 // 2 if end > self._expected_size else self._expected_size)
            old, self._block = self._block, self._block.new_empty((size,))
            self._block[:used], self._views = old[:used], ()
        if index and shape != self.shapes[0]:
            self._views = ()
        self.shapes.append(shape)
        self._ends.append(end)
        values = output.detach()
        self.piece(index).copy_(values if type(values) is Tensor else without_metadata(values))

    def piece(self, index: int) -> Tensor:
        if self._views:
            return self._views[index]
        shape = self.shapes[index]
        return self._block.as_strided(shape, _strides(shape), self._ends[index])

    def pieces(self) -> list[Tensor]:
        return [self.piece(index) for index in range(len(self.shapes))]

    def values(self) -> Tensor:
        """All pieces, flattened into one vector."""
        return self._block[: self._ends[-1]]

    @property
    def rows(self) -> list[int]:
        return [shape[0] for shape in self.shapes]

    def varies(self) -> Tensor:
        """For each micro-batch, whether its piece differs from the first. They have one shape."""
        values = self.values().view(len(self.shapes), self.shapes[0].numel())
        same = (values == values[0]) | (values.isnan() & values[0].isnan())
        return ~same.all(dim=1)

    def join(self, layout: Layout) -> Tensor:
        """The full batch's output, which the loss may write to. Its gradient ends up in `grad`."""
        self.layout = layout
        if self.last_trainable is None:
            return self.joined_values()
        joined = _Joined.apply(torch.empty(0, requires_grad=True), self)
        if self._feeds_another:
            joined.register_hook(self._note_differentiation)
        return joined

    def joined_values(self) -> Tensor:
        if self.layout.is_shared:
            pieces = [self.piece(0).clone()]
        elif self.layout != Layout() or len({shape[1:] for shape in self.shapes}) > 1:
            pieces = self.pieces() if len(self.shapes) > 1 else [self.piece(0).clone()]
        else:
            rows = self.values().view(sum(self.rows), *self.shapes[0][1:])
            # A loss that only reads the rows then costs no second copy. Not on CUDA, where a copy
            # on write would not wait for the stream that fills the block.
            pieces = [copy_on_write(rows) if rows.is_cpu else rows.clone()]
        return out_of_autocast(self.layout.join(pieces))

    def _note_differentiation(self, grad: Tensor) -> None:
        self.was_differentiated = True

    def add_gradient(self, grad: Tensor) -> None:
        if self.layout.is_placeholder and grad.numel() > self._ends[-1]:
            padding = self.layout.padding_of(grad.to_dense(), self.shapes)
            if padding.nan_to_num(0, 0, 0).any():
                raise InexactError(
                    f"The loss depends on {self.name} at padded positions, which the micro-batches "
                    "do not have. Apply the mask in the loss, or give all micro-batches the full "
                    "width: split by rows, and do not pad each to its own length."
                )
        grad = grad.clone() if _cudagraphs.in_use() else grad  # The next call would overwrite it.
        self.grad = grad if self.grad is None else self.grad + grad

    def has_gradient_throughout(self) -> bool:
        """A quick look, which says no if it would have to wait for a device."""
        grad = self.grad
        is_readable = grad is not None and is_plain(grad) and grad.is_cpu and grad.numel() > 0
        return is_readable and not self.layout.is_shared and bool(grad.all())  # type: ignore[union-attr]

    def gradient_slice(self, index: int) -> Tensor | None:
        """The gradient for one micro-batch's piece. A shared output's goes to just one."""
        if self.grad is None or self.layout.is_shared:
            return self.grad if index == self.last_trainable else None
        if not self._slices:
            self._slices = self.layout.split(self.grad.to_dense(), self.shapes)
        return self._slices[index]

    def unjoinable(self, first: object, other: object, index: int) -> UsageError:
        return UsageError(
            f"{self.name} cannot be joined: it has {first} in micro-batch 0 and {other} in "
            f"micro-batch {index}. Outputs may differ only in their number of rows. Return "
            f"token-level outputs together with their mask, {SELECT}"
        )

    def not_shared(self) -> UsageError:
        index = int(self.varies().nonzero()[0])
        return UsageError(
            f"{self.name} has no batch dimension, so it is shared and must be equal in all "
            f"micro-batches. It is {self.piece(0).tolist()!s:.40} in micro-batch 0 and "
            f"{self.piece(index).tolist()!s:.40} in micro-batch {index}. If it is a mean "
            "over samples, return one value for each sample and take the mean in the loss."
        )


def out_of_autocast(joined: Tensor) -> Tensor:
    """In float32, because the cached gradient takes this dtype and would underflow in 16 bits."""
    is_half = joined.dtype in (torch.float16, torch.bfloat16)
    return joined.float() if is_half and autocast_dtype(joined.device.type) else joined


class _Joined(torch.autograd.Function):
    """Where the loss's graph ends. Not a leaf, so the loss may change it in place, as usual."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, cached: CachedOutput) -> Tensor:
        ctx.cached = cached
        ctx.set_materialize_grads(False)
        return cached.joined_values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        if grad is not None:
            ctx.cached.add_gradient(grad)
        return None, None


@functools.lru_cache(maxsize=256)
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
