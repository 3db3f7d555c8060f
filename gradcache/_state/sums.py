"""Two kinds of gradient that are added up apart from `.grad`: in 16 bits, and of large tables."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._compat import embedding_lookup, local_part, version
from gradcache._errors import OutOfMemoryError
from gradcache._graphs import Graph
from gradcache._memory.limits import memory_budget, unreserved_bytes

_SHORT = 8  # Up to this many backward passes, a 16-bit sum is about as good as plain training's.
_PERIOD_ON_DEVICE = 4  # Backward passes between two moves into the totals.
_PERIOD_ON_HOST = 16  # Longer, because each move crosses the bus.
_LEAST_BYTES = 2**22  # A smaller table costs less than the search for its lookups.


class WideSums:
    """Float32 totals for 16-bit weights. They are on the device if they fit, else on the host.

    A 16-bit `.grad` rounds at every addition, so its error grows with the number of micro-batches.
    Here it only ever holds a few micro-batches' gradients, which are then moved into the total.
    """

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        self._leaves = [leaf for leaf in leaves if leaf.dtype in (torch.float16, torch.bfloat16)]
        self._totals: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}  # Of each gradient, as it was last emptied.
        self._passes = 0
        self._period = _PERIOD_ON_DEVICE
        self._on_host = False

    def before_backward(self) -> None:
        if not self._leaves:
            return
        if self._passes == _SHORT:
            self._choose_place()
        if self._passes >= _SHORT and (self._passes - _SHORT) % self._period == 0:
            for leaf in self._leaves:
                self._move(leaf)
        self._passes += 1

    def finish(self) -> None:
        """Round each total into `.grad`, once."""
        while self._totals:
            leaf, total = self._totals.popitem()
            if (grad := _local_gradient(leaf)) is not None:
                grad.copy_(total.add_(grad.to(total.device)))

    def _choose_place(self) -> None:
        sizes: Counter[torch.device] = Counter()
        for local in map(local_part, self._leaves):
            sizes[local.device] += 4 * local.numel()
        if all(size <= unreserved_bytes(device) for device, size in sizes.items()):
            return
        self._on_host, self._period = True, _PERIOD_ON_HOST
        if sum(sizes.values()) > memory_budget():
            raise OutOfMemoryError(
                "There is no room, on the device or the host, for a float32 copy of the 16-bit "
                "gradients, and in 16 bits their sum would drift. Free some host memory, or use "
                f"at most {_SHORT} micro-batches."
            )

    def _move(self, leaf: Tensor) -> None:
        grad = _local_gradient(leaf)
        if grad is None or version(grad) == self._versions.get(leaf):
            return
        share = grad.cpu() if self._on_host else grad
        if leaf in self._totals:
            self._totals[leaf].add_(share)
        else:
            self._totals[leaf] = share.float()
        # Emptied in place, because it may be a view of a wrapper's bucket.
        self._versions[leaf] = version(grad.zero_())


def _local_gradient(leaf: Tensor) -> Tensor | None:
    """This process's part of a dense gradient."""
    grad = leaf.grad
    return None if grad is None or grad.layout != torch.strided else local_part(grad)


def large_tables(modules: Iterable[nn.Module]) -> list[Tensor]:
    weights = (
        weight
        for module in modules
        if isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
    )
    return [
        weight
        for weight in weights
        if type(weight) is nn.Parameter and weight.is_cpu and weight.nbytes >= _LEAST_BYTES
        if weight.requires_grad and weight.dtype in (torch.float32, torch.float64)
    ]


class RowSums:
    """The rows of gradient that `tables` have yet to get. At most a quarter of a table waits.

    For each micro-batch, autograd would fill a whole table with zeros and write a few rows into it.
    On a CPU that takes a tenth of a small text encoder's time, and more memory than its
    activations. Here the rows are taken before that node runs, and the gradient is made once.
    """

    def __init__(self, tables: Iterable[Tensor]) -> None:
        self._waiting: dict[Tensor, list[tuple[Tensor, Tensor]]] = {table: [] for table in tables}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @contextmanager
    def taking_rows(self, roots: list[Any]) -> Iterator[None]:
        """Around one backward pass from `roots`."""
        with ExitStack() as stack:
            for node in Graph(roots, since=0).nodes:
                if (lookup := embedding_lookup(node)) and lookup[0] in self._waiting:
                    stack.enter_context(node.register_prehook(partial(self._take, *lookup)))
            yield
        for table, waiting in self._waiting.items():
            if table.grad is not None or sum(len(rows) for _, rows in waiting) > len(table) // 4:
                self._add(table)

    def finish(self) -> None:
        for table in self._waiting:
            self._add(table)

    def _take(
        self, table: Tensor, indices: Tensor, padding: int, grads: tuple[Tensor | None]
    ) -> tuple[None]:
        """A node that gets no gradient computes none."""
        if grads[0] is not None:
            counts = indices != padding
            self._waiting[table].append(_merged(indices[counts], grads[0][counts]))
        return (None,)

    def _add(self, table: Tensor) -> None:
        waiting = self._waiting[table]
        while waiting:
            table.grad = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
            table.grad.index_add_(0, *waiting.pop(0))


def _merged(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """One row for each index that occurs."""
    unique, places = indices.unique(return_inverse=True)
    return unique, rows.new_zeros(len(unique), rows.shape[-1]).index_add_(0, places, rows)
