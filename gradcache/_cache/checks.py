"""The checks on every step: one before the replay and one after, each one wait for the device."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._cache.latents import Column, Latents
from gradcache._cache.rounding import Precision
from gradcache._errors import InexactError, NonFiniteError, UsageError, warn

# The share of rows that may be outliers on a device that does not repeat its own rounding.
_RARE = 0.01

CAUSES = """Likely causes:
- Python state that each forward changes, such as a call counter or a growing cache. Keep it in a \
registered buffer, or change it between steps.
- A random generator that gradcache cannot reach. Make it an attribute of a module.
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


def fetch(values: Sequence[Tensor]) -> list[Any]:
    """Bring 0-d tensors to the host, in one transfer from each device."""
    fetched = {
        device: iter(torch.stack([value for value in values if value.device == device]).tolist())
        for device in {value.device for value in values}
    }
    return [next(fetched[value.device]) for value in values]


def check_latents(caches: Sequence[Latents], losses: list[Tensor], finite: bool) -> None:
    """Shared outputs must not vary, and if `finite`, nothing trainable is NaN or infinite."""
    columns = [column for latents in caches for column in latents.columns.values()]
    shared = [column for column in columns if column.shared]
    faults = [column.varies().any() for column in shared]
    if finite:
        faults += [~loss.isfinite().all() for loss in losses]
        faults += [~c.is_finite for c in columns if c.last_trainable is not None]
    found = fetch(faults)
    if any(found[len(shared) :]):
        raise NonFiniteError(
            next(_non_finite(columns), None)
            or f"The loss is {losses[0].item()}, although the latents are finite. Look in the "
            "loss for a division by zero, a logarithm of zero or an overflow."
        )
    for column, varies in zip(shared, found, strict=False):
        if varies:
            index = int(column.varies().nonzero()[0])
            raise UsageError(
                f"{column.name} has no batch dimension, so it is shared and must be equal in all "
                f"micro-batches. It is {column.pieces[0].tolist()!s:.40} in micro-batch 0 and "
                f"{column.pieces[index].tolist()!s:.40} in micro-batch {index}. If it is a mean "
                "over samples, return one value for each sample and take the mean in the loss."
            )


def _non_finite(columns: list[Column]) -> Iterator[str]:
    # Outputs without a graph come last: their infinities may be a mask's.
    for column in sorted(columns, key=lambda column: column.last_trainable is None):
        for index, piece in enumerate(column.pieces):
            for position in (~torch.atleast_1d(piece).isfinite()).nonzero()[:1]:
                row = "" if column.shared else f", row {int(position[0])}"
                yield (
                    f"{column.name} is NaN or infinite in micro-batch {index}{row} (counting from "
                    "0). Check that sample and the weights, and apply any -inf mask in the loss. "
                    "For float16, pass a GradScaler as `scaler=`, which skips such steps."
                )


class ReplayCheck:
    """Compares each replayed output with the cached one. Distances stay on the device."""

    def __init__(self, precision: Precision, enabled: bool) -> None:
        self._enabled = enabled
        self.precision = precision
        self._distances: list[Tensor] = []
        self._places: list[tuple[Column, int]] = []

    def compare(
        self,
        latents: Latents,
        index: int,
        outputs: list[Any],
        structure: _tree.Node | None,
        every_output: bool = False,
    ) -> None:
        if problem := latents.compare_structure(outputs, structure):
            raise _mismatch(index, problem)
        for position, column in latents.columns.items():
            if not (every_output or (self._enabled and column.grad is not None)):
                continue
            cached, output = column.pieces[index], outputs[position]
            if output.shape != cached.shape:
                shapes = f"{tuple(output.shape)}, not {tuple(cached.shape)}"
                raise _mismatch(index, f"{column.name} has shape {shapes}")
            if not (cached.is_cpu and torch.equal(output, cached)):
                self._distances.append(_row_norms(_finite(output.detach()) - _finite(cached)))
                self._places.append((column, index))

    def agrees(
        self, latents: Latents, index: int, outputs: list[Any], structure: _tree.Node | None
    ) -> bool:
        """Whether all outputs match the cache. This waits for the device."""
        check = ReplayCheck(self.precision, enabled=True)
        try:
            check.compare(latents, index, outputs, structure, every_output=True)
            check.conclude()
        except InexactError:
            return False
        return True

    def conclude(self) -> None:
        """Raise if a replay differed by more than rounding explains. This waits for the device."""
        if not self._places:
            return
        sizes = [_row_norms(_finite(column.pieces[index])) for column, index in self._places]
        norms = _fetch_rows([*self._distances, *sizes])
        places, self._places, self._distances = self._places, [], []
        faults: dict[tuple[Column, int], tuple[str, int]] = {}
        noisy: set[Column] = set()  # The outputs in which rounding alone differed somewhere.
        for (column, index), distances, row_sizes in zip(
            places, norms, norms[len(places) :], strict=False
        ):
            allowed = self.precision.tolerance(column.pieces.dtype, column.pieces[index].device)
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
            if column.shared or column not in noisy or outliers > max(1, _RARE * sum(column.rows)):
                raise _mismatch(index, problem)
        if faults:
            warn(_FLIPPED)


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


def _fetch_rows(vectors: Sequence[Tensor]) -> list[list[float]]:
    """Bring vectors to the host, in one transfer from each device."""
    fetched = {
        device: iter(torch.cat([vector for vector in vectors if vector.device == device]).tolist())
        for device in {vector.device for vector in vectors}
    }
    return [list(islice(fetched[vector.device], len(vector))) for vector in vectors]


def _mismatch(index: int, problem: str) -> InexactError:
    return InexactError(
        f"The replay of micro-batch {index} did not repeat its first pass: {problem}. The "
        f"gradient would be wrong, so the step was undone. {CAUSES}"
    )
