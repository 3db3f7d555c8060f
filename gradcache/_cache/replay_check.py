"""Tests invariant 1 on every step: a replay must give the output that was cached."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradcache._cache.cached_output import CachedOutput
from gradcache._errors import InexactError
from gradcache._precision import LIMITS, Precision
from gradcache._tensors import fetch

CAUSES = """Likely causes:
- Python state that each forward changes, such as a call counter or a growing cache. Keep it in a \
registered buffer, or change it between steps.
- A random generator that gradcache cannot reach. Make it an attribute of a module.
- Another thread that draws from the same generator as the model. Give it one of its own.
- A parameter that the forward writes to. Update it between steps.
- A loader that reuses one tensor for every micro-batch. Yield a new tensor each time.
- torch.compile reached its recompile limit and drew other dropout masks eagerly. Raise \
torch._dynamo.config.recompile_limit, or compile with dynamic=True.
- A kernel that is not deterministic has flipped a choice, such as a router's top-k. Call \
torch.use_deterministic_algorithms(True).
If the difference is harmless, pass check=False."""


class ReplayError(InexactError):
    """A replay did not repeat its first pass."""


class ReplayCheck:
    """Compares replayed outputs with cached ones. Distances stay on the device until `conclude`."""

    def __init__(self, precision: Precision, is_enabled: bool) -> None:
        self.precision, self.is_enabled = precision, is_enabled
        self._norms: list[Tensor] = []  # Of each difference, and of what was cached.
        self._places: list[tuple[CachedOutput, int]] = []
        self._strict: set[CachedOutput] = set()

    def be_strict_with(self, tensors: Iterable[CachedOutput]) -> None:
        """On a CPU, eager code gets the same kernels again, however coarse its arithmetic is."""
        if not self.precision.is_compiled:
            self._strict.update(cached for cached in tensors if cached.device.type == "cpu")

    def compare(self, cached: CachedOutput, index: int, output: Tensor) -> None:
        first = cached.piece(index)
        if first.is_cpu and torch.equal(output, first):
            return
        if output.shape != first.shape:
            shapes = f"{tuple(output.shape)}, not {tuple(first.shape)}"
            raise mismatch(index, f"{cached.name} has shape {shapes}")
        first = _finite(first)
        self._norms += [(_finite(output.detach()) - first).norm(), first.norm()]
        self._places.append((cached, index))

    def conclude(self) -> None:
        """Raise if a replay differed by more than rounding explains. This waits for the device."""
        norms, places, self._norms, self._places = fetch(self._norms), self._places, [], []
        for (cached, index), apart, size in zip(places, norms[::2], norms[1::2], strict=True):
            allowed = self.precision.tolerance(cached.dtype, cached.device)
            if cached in self._strict:
                allowed = min(allowed, LIMITS[torch.float32].replay)
            if apart > allowed * size:
                raise mismatch(
                    index,
                    f"{cached.name} differs by {apart / size if size else math.inf:.2g} of its "
                    f"size, where rounding explains at most {allowed:.0e}",
                )


def _finite(tensor: Tensor) -> Tensor:
    """An overflow is the scaler's business, and must not hide a difference in other entries."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0, 0, 0)


def mismatch(index: int, problem: str) -> ReplayError:
    return ReplayError(
        f"The replay of micro-batch {index} did not repeat its first pass: {problem}. The "
        f"gradient would be wrong, so the step was undone. {CAUSES}"
    )
