"""Tests invariant 1 on every step: a replay must give the output that was cached."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradcache._cache.column import Column
from gradcache._errors import InexactError, warn
from gradcache._precision import Precision
from gradcache._torch.tensors import fetch

# The share of rows that may be outliers on a device that does not repeat its own rounding.
_RARE = 0.01
_STRICT = 1e-4

CAUSES = """Likely causes:
- Python state that each forward changes, such as a call counter or a growing cache. Keep it in a \
registered buffer, or change it between steps.
- A random generator that gradcache cannot reach. Make it an attribute of a module.
- Another thread that draws from the same generator as the model. Give it one of its own.
- A parameter that the forward writes to. Update it between steps.
- A loader that reuses one tensor for every micro-batch. Yield a new tensor each time.
- torch.compile reached its recompile limit and drew other dropout masks eagerly. Raise \
torch._dynamo.config.recompile_limit, or compile with dynamic=True.
If the difference is harmless, such as that of a non-deterministic kernel, pass check=False."""

_FLIPPED = (
    "The replay of an isolated sample differed from its first pass, on a device that does not "
    "repeat its own rounding. Rounding has probably flipped a discrete choice, such as a router's "
    "top-k. That sample's gradient is approximate, and the step was kept. For exact replays, call "
    "torch.use_deterministic_algorithms(True)."
)


class ReplayCheck:
    """Compares replayed outputs with cached ones. Distances stay on the device until `conclude`."""

    def __init__(self, precision: Precision, is_enabled: bool) -> None:
        self.precision, self.is_enabled = precision, is_enabled
        self._distances: list[Tensor] = []
        self._places: list[tuple[Column, int]] = []
        self._strict: set[Column] = set()

    def be_strict_with(self, columns: Iterable[Column]) -> None:
        """On a CPU, eager code gets the same kernels again, however coarse its arithmetic is."""
        if not self.precision.is_compiled:
            self._strict.update(column for column in columns if column.device.type == "cpu")

    def compare(self, column: Column, index: int, output: Tensor) -> None:
        cached = column.piece(index)
        if cached.is_cpu and torch.equal(output, cached):
            return
        if output.shape != cached.shape:
            shapes = f"{tuple(output.shape)}, not {tuple(cached.shape)}"
            raise mismatch(index, f"{column.name} has shape {shapes}")
        self._distances.append(_row_norms(_finite(output.detach()) - _finite(cached)))
        self._places.append((column, index))

    def conclude(self) -> None:
        """Raise if a replay differed by more than rounding explains. This waits for the device."""
        if not self._places:
            return
        sizes = [_row_norms(_finite(column.piece(index))) for column, index in self._places]
        norms = fetch([*self._distances, *sizes])
        places, self._places, self._distances = self._places, [], []
        faults: dict[tuple[Column, int], tuple[str, int]] = {}
        noisy: set[Column] = set()  # The outputs in which rounding alone differed somewhere.
        for (column, index), distances, row_sizes in zip(
            places, norms, norms[len(places) :], strict=False
        ):
            allowed = self.precision.tolerance(column.dtype, column.device)
            allowed = min(allowed, _STRICT) if column in self._strict else allowed
            distance, size = math.hypot(*distances), math.hypot(*row_sizes)
            if distance > allowed * size:
                problem = (
                    f"{column.name} differs by {distance / size if size else math.inf:.2g} of its "
                    f"size, where rounding explains at most {allowed:.0e}"
                )
                rows = sum(d > allowed * s for d, s in zip(distances, row_sizes, strict=True))
                faults[column, index] = problem, rows
            elif distance:
                noisy.add(column)
        for (column, index), (problem, _) in faults.items():
            outliers = sum(rows for (other, _), (_, rows) in faults.items() if other is column)
            if (
                column.layout.kind != "rows"
                or column not in noisy
                or outliers > _most_outliers(column)
            ):
                raise mismatch(index, problem)
        if faults:
            warn(_FLIPPED)


def _most_outliers(column: Column) -> float:
    return max(1, _RARE * sum(column.rows))


def _finite(tensor: Tensor) -> Tensor:
    """An overflow is the scaler's business, and must not hide a difference in other entries."""
    return (
        tensor.nan_to_num(0, 0, 0)
        if tensor.is_floating_point() or tensor.is_complex()
        else tensor.float()
    )


def _row_norms(tensor: Tensor) -> Tensor:
    rows = tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(-1, 1)
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return torch.linalg.vector_norm(rows, dim=1, dtype=dtype)


def mismatch(index: int, problem: str) -> InexactError:
    return InexactError(
        f"The replay of micro-batch {index} did not repeat its first pass: {problem}. The "
        f"gradient would be wrong, so the step was undone. {CAUSES}"
    )
