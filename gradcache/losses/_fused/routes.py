"""Which implementation computes a block's log-sum-exps.

The torch path, unless the Triton kernel has shown on this GPU, in a trial on a problem of the same
kind, that it agrees and is faster. Verdicts are logged at level INFO.
"""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from gradcache._errors import is_too_large
from gradcache._precision import without_autocast
from gradcache.losses._fused import softmax
from gradcache.losses._fused.block import Block, Sides
from gradcache.losses._fused.kernel import MAX_ROWS, Kernel, precision_for

_log = logging.getLogger(__name__)

_TRIAL_ROWS = (253, 1021, 4093)  # No tile divides them.
_TRIAL_ELEMENTS = 2**22  # In each of a trial's inputs.
_MAX_VERDICTS = 256


class Route(Protocol):
    """A way to compute a block's log-sum-exps and their gradient. `softmax` defines both."""

    def logsumexps(self, block: Block) -> Sides: ...

    def weighted_sums(self, block: Block, lse: Sides, weights: Sides) -> Sides: ...


@dataclass(frozen=True)
class _Kind:
    """What selects the kernel's binaries, and the size of the trial that stands for a problem."""

    device: torch.device
    precision: str
    width: int
    rows: int
    candidates: int | None
    periodic: bool
    ids: bool
    columns: bool
    timed: bool


_verdicts: dict[_Kind, Route] = {}


def choose(block: Block) -> Route:
    if not _suits_kernel(block):
        return softmax
    kind = _kind(block)
    if (route := _verdicts.get(kind)) is not None:
        return route
    if _capturing(kind.device):  # A trial would synchronise, and be recorded in the graph.
        return softmax
    try:
        with torch.no_grad(), without_autocast(kind.device.type):
            route, reason = _trial(kind)
    except Exception as error:
        if is_too_large(error):  # That says nothing about the kernel: try again next time.
            return softmax
        route, reason = softmax, f"failed with {error!r}"
    _log.info("The Triton kernel %s, for %s.", reason, kind)
    if len(_verdicts) >= _MAX_VERDICTS:
        _verdicts.pop(next(iter(_verdicts)), None)
    _verdicts[kind] = route
    return route


def _suits_kernel(block: Block) -> bool:
    return (
        block.a.is_cuda
        and not torch.compiler.is_compiling()
        and all(
            x.dtype == torch.float32 and x.numel() > 0 and len(x) <= MAX_ROWS
            for x in (block.a, block.candidates)
        )
    )


def _capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _kind(block: Block) -> _Kind:
    width = block.a.shape[1]

    def trial_rows(x: Tensor) -> int:
        nearest = min(_TRIAL_ROWS, key=lambda rows: abs(math.log(rows / len(x))))
        return min(nearest, max(3, _TRIAL_ELEMENTS // width))

    return _Kind(
        device=block.a.device,
        precision=precision_for(block.a.device),
        width=width,
        rows=trial_rows(block.a),
        candidates=None if block.b is None else trial_rows(block.b),
        periodic=block.period > 0,
        ids=block.ids is not None,
        columns=block.columns,
        timed=not torch.are_deterministic_algorithms_enabled(),
    )


def _trial(kind: _Kind) -> tuple[Route, str]:
    kernel = Kernel(kind.precision)
    block, weights = _problem(kind)
    if not _agrees(kernel, replace(block, scale=torch.full_like(block.scale, 100)), weights):
        return softmax, "disagrees with the torch path"
    if not kind.timed:  # Two runs must choose alike.
        return kernel, "is kept untimed"
    rounds = [[_seconds(route, block, weights) for route in (kernel, softmax)] for _ in range(4)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    timing = f"{ours * 1e3:.2f} ms against {theirs * 1e3:.2f} ms"
    return (kernel, f"is kept ({timing})") if ours < theirs else (softmax, f"is slower ({timing})")


def _problem(kind: _Kind) -> tuple[Block, Sides]:
    """Unit vectors at a common scale, and weights. The user's random state is not touched."""
    generator = torch.Generator(kind.device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=kind.device, dtype=torch.float32)

    def vectors(count: int) -> Tensor:
        return torch.nn.functional.normalize(random(count, kind.width))

    def ids(count: int) -> Tensor:
        return torch.arange(count, device=kind.device) % 61

    n, m = kind.rows, kind.candidates or kind.rows
    block = Block(
        a=vectors(n),
        b=None if kind.candidates is None else vectors(m),
        scale=random().fill_(20),
        period=(n + 1) // 2 if kind.periodic else 0,
        ids=(ids(n), ids(m)) if kind.ids else None,
        columns=kind.columns,
    )
    return block, (random(n), random(m) if kind.columns else None)


def _run(route: Route, block: Block, weights: Sides) -> list[Tensor]:
    lse = route.logsumexps(block)
    return [x for x in (*lse, *route.weighted_sums(block, lse, weights)) if x is not None]


def _agrees(kernel: Route, block: Block, weights: Sides) -> bool:
    """Whether the kernel is about as near to the float64 result as the torch path is."""
    results = _run(kernel, block, weights)  # First, so that a missing Triton costs little.
    b, for_columns = (None if x is None else x.double() for x in (block.b, weights[1]))
    wide = replace(block, a=block.a.double(), b=b, scale=block.scale.double(), tile=1024)
    truths = _run(softmax, wide, (weights[0].double(), for_columns))
    return all(
        ours.shape == truth.shape
        and (ours - truth).norm() <= 4 * (theirs - truth).norm() + 2e-5 * truth.norm()
        for ours, theirs, truth in zip(results, _run(softmax, block, weights), truths, strict=True)
    )


def _seconds(route: Route, block: Block, weights: Sides) -> float:
    """Wall time, because launches and the torch path's waits for the device count too."""
    torch.cuda.synchronize(block.a.device)
    start = time.perf_counter()
    _run(route, block, weights)
    torch.cuda.synchronize(block.a.device)
    return time.perf_counter() - start
