"""The arithmetic in force, and how far its rounding can set two runs of one computation apart."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradcache._compat import Convolution, is_compiled


class Limits(NamedTuple):
    """The relative distances that rounding explains in one arithmetic."""

    replay: float  # Between two equal calls, which differ only if a kernel is not deterministic.
    outputs: float  # Between calls of different shapes.
    gradients: float  # Likewise. It is large, because rounding flips ReLUs.
    choices: float  # Between outputs, if rounding may have flipped a choice such as a top-k.


LIMITS = {
    torch.float64: Limits(1e-9, 1e-6, 1e-5, 1e-6),
    torch.float32: Limits(1e-4, 3e-4, 5e-2, 5e-2),
    torch.float16: Limits(4e-3, 3e-2, 0.25, 0.3),  # Also for TF32, which has as many digits.
    torch.bfloat16: Limits(3e-2, 0.1, 0.4, 0.3),
}


def distance(found: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The distance relative to the larger norm, or to `floor`. Equal NaNs count as equal.

    For whole numbers it is the square root of the share that differs.
    """
    if found.shape != expected.shape:
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.sqrt(int((found != expected).sum()) / max(found.numel(), 1))
    dtype = torch.promote_types(torch.promote_types(found.dtype, expected.dtype), torch.float32)
    found, expected = found.to(dtype), expected.to(dtype)
    same = (found == expected) | (found.isnan() & expected.isnan())
    if (apart := float((found - expected).masked_fill_(same, 0).norm())) == 0:
        return 0.0
    size = max(floor, *(float(x.nan_to_num(0, 0, 0).norm()) for x in (found, expected)))
    return apart / size if size and apart == apart else math.inf


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """None if autocast is off."""
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def without_autocast(*device_types: str) -> ExitStack:
    """For a `with` statement."""
    stack = ExitStack()
    for device_type in filter(autocast_dtype, device_types):
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


@contextmanager
def without_cast_cache() -> Iterator[None]:
    """Autocast keeps a cast of every leaf that requires a gradient, not only of the weights."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


def coarsest(dtypes: Iterable[torch.dtype], device: torch.device) -> Limits:
    """The limits of the coarsest among `dtypes`, autocast's dtype and matrix products."""
    dtypes = {dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    if dtypes != {torch.float64}:
        if reduced := autocast_dtype(device.type):
            dtypes.add(reduced)
        if uses_tf32(device, "matmul"):
            dtypes.add(torch.float16)
    found = (LIMITS.get(dtype, LIMITS[torch.bfloat16]) for dtype in dtypes)
    return max(found, default=LIMITS[torch.float64])


def tolerance(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    return coarsest(dtypes, device).replay


def uses_tf32(device: torch.device, operation: str) -> bool:
    """Whether float32 "matmul", "conv" or "rnn" runs in TF32. By default the last two do."""
    library = torch.backends.cuda if operation == "matmul" else torch.backends.cudnn
    return device.type == "cuda" and getattr(library, operation).fp32_precision == "tf32"


class Precision:
    """The arithmetic that a model computes in: its weights' dtypes, and its cuDNN operations.

    Modules show the operations that are frozen or compiled. Graphs show direct calls.
    """

    def __init__(self, weights: Iterable[Tensor], modules: Iterable[nn.Module]) -> None:
        self._dtypes = {weight.dtype for weight in weights}
        self._operations: set[str] = set()
        self.is_compiled = False
        for module in modules:
            self.is_compiled |= is_compiled(module)
            if isinstance(module, Convolution):
                self._operations.add("conv")
            elif isinstance(module, nn.RNNBase):
                self._operations.add("rnn")

    def note_graph(self, nodes: Iterable[Any]) -> None:
        names = {node.name() for node in nodes}
        self.is_compiled |= any(name.startswith("CompiledFunction") for name in names)
        if self.is_compiled or any(name.startswith("Convolution") for name in names):
            self._operations.add("conv")

    @property
    def has_half_weights(self) -> bool:
        return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in self._dtypes)

    def limits(self, dtypes: Iterable[torch.dtype], device: torch.device) -> Limits:
        """The limits for a call whose operations have results of these dtypes."""
        dtypes = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
        if dtypes != {torch.float64} and any(uses_tf32(device, name) for name in self._operations):
            dtypes.add(torch.float16)
        return coarsest(dtypes, device)

    def is_coarse(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether a result of this dtype has passed through fewer digits than float32's."""
        return self.tolerance(dtype, device) > LIMITS[torch.float32].replay

    def tolerance(self, dtype: torch.dtype, device: torch.device) -> float:
        """How far a replay's result of this dtype may be from the first."""
        dtypes = {dtype} if dtype == torch.float64 else {dtype, *self._dtypes}
        return self.limits(dtypes, device).replay
