"""Interleaved timing, peak memory and gradient error of several ways to take one step."""

import os
import platform
import re
import statistics
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.support.measure import MIB, best_device, peak_bytes, seconds

DEVICE = torch.device(os.environ.get("BENCHMARK_DEVICE") or best_device())


def hardware():
    if DEVICE.type != "cpu":
        return torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else DEVICE.type
    info, threads = Path("/proc/cpuinfo"), torch.get_num_threads()
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{cpu}, {threads} thread{'s' * (threads > 1)}"


@contextmanager
def tf32(allowed):
    """Allows or forbids TF32, which has 10 bits of mantissa, in CUDA's products and in cuDNN."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@dataclass
class Row:
    name: str
    times: list[float] = field(default_factory=list)  # Empty if the method ran out of memory.
    ratio: float | None = None  # The median over rounds of this time / the baseline's.
    peak: int = 0
    error: float | None = None

    @property
    def seconds(self):
        return statistics.median(self.times)

    def time_cell(self):
        """The median, and half the interquartile range as a share of it."""
        if not self.times:
            return "does not fit"
        median = f"{1e3 * self.seconds:.{0 if self.seconds > 0.1 else 2}f}"
        if len(self.times) == 1:
            return median
        low, _, high = statistics.quantiles(self.times, n=4, method="inclusive")
        return f"{median} ± {(high - low) / 2 / self.seconds:.0%}"

    def ratio_cell(self):
        return "" if self.ratio is None else f"{self.ratio:.2f}"

    def peak_cell(self):
        return f"{self.peak / MIB:.1f}" if self.times else ""

    def error_cell(self):
        return "" if self.error is None else f"{self.error:.0e}" if self.error else "0"


def gradient(parameters):
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return torch.cat([grad.flatten().cpu() for grad in grads])


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.double().norm())


def compare(methods, parameters, *, rounds, reference=(), ungraded=(), expected=None):
    """A row for each of `methods`, which add to the gradients of `parameters`.

    Times are relative to the first method. Gradients are taken with TF32 off. They are compared
    with `expected`, or else with that of the first method in `reference` that fits in memory,
    except for the `ungraded`, which compute something else.
    """
    parameters, rows, grads = list(parameters), [Row(name) for name in methods], {}

    def measure(meter, row):
        for parameter in parameters:
            parameter.grad = None
        return meter(methods[row.name], DEVICE)

    for row in rows:  # Also the warm-up.
        try:
            with tf32(False):
                row.peak = measure(peak_bytes, row)
            found = gradient(parameters)
            if DEVICE.type != "cpu":  # Its libraries allocate their workspaces on first use.
                measure(seconds, row)
                row.peak = measure(peak_bytes, row)
            grads[row.name] = found
        except torch.OutOfMemoryError:
            pass
    fitting = [row for row in rows if row.name in grads]
    for index in range(rounds):
        for row in fitting[::-1] if index % 2 else fitting:
            row.times.append(measure(seconds, row))

    if expected is None:
        expected = next((grads[name] for name in reference if name in grads), None)
    for row in fitting:
        if base := rows[0].times:
            row.ratio = statistics.median(a / b for a, b in zip(row.times, base, strict=True))
        if expected is not None and row.name not in ungraded:
            row.error = distance(grads[row.name], expected)
    return rows


def markdown(header, lines):
    rule = "|---|" + "--:|" * (len(header) - 1)
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *lines))
    return "\n".join([first, rule, *rest])


def table(rows):
    return markdown(
        ["Method", "Time (ms)", "Ratio", "Peak (MiB)", "Gradient error"],
        [[r.name, r.time_cell(), r.ratio_cell(), r.peak_cell(), r.error_cell()] for r in rows],
    )
