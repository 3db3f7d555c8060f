"""Interleaved timing, peak memory and gradient error of several ways to take one step."""

import statistics
from dataclasses import dataclass

import torch

from examples._measure import MIB, best_device, interleaved, peak_bytes

DEVICE = best_device()


@dataclass
class Row:
    name: str
    seconds: float  # The median.
    spread: float  # Half the interquartile range, as a share of the median.
    ratio: float  # The median over rounds of this time / the baseline's time in that round.
    peak: int
    error: float | None


def gradient(parameters):
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return torch.cat([grad.flatten().double().cpu() for grad in grads])


def compare(title, methods, parameters, *, baseline, reference=None, rounds=7):
    """Print a table for `methods`, which add to the gradients of `parameters`.

    Times are relative to the method named `baseline`, gradient errors to `reference`.
    """
    parameters = list(parameters)

    def fresh(method):
        def run():
            for parameter in parameters:
                parameter.grad = None
            method()

        return run

    runs = {name: fresh(method) for name, method in methods.items()}
    times = interleaved(runs, rounds, DEVICE)
    peaks, grads = {}, {}
    for name, method in methods.items():
        fresh(lambda: None)()
        peaks[name], grads[name] = peak_bytes(method, DEVICE), gradient(parameters)

    rows = []
    for name, samples in times.items():
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        ratio = statistics.median(a / b for a, b in zip(samples, times[baseline], strict=True))
        error = None
        if reference is not None:
            error = float((grads[name] - grads[reference]).norm() / grads[reference].norm())
        rows.append(Row(name, median, (high - low) / 2 / median, ratio, peaks[name], error))
    print(table(title, rows), flush=True)
    return rows


def table(title, rows):
    lines = [
        f"\n### {title}\n",
        "| Method | Time (ms) | Ratio | Peak (MiB) | Gradient error |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in rows:
        time = f"{1e3 * row.seconds:.{0 if row.seconds > 0.1 else 2}f} ± {row.spread:.0%}"
        error = "" if row.error is None else f"{row.error:.0e}" if row.error else "0"
        lines.append(f"| {row.name} | {time} | {row.ratio:.2f} | {row.peak / MIB:.1f} | {error} |")
    return "\n".join(lines)
