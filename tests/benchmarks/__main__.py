"""Runs the benchmarks and prints Markdown tables: `python -m tests.benchmarks [job ...]`."""

import argparse
import platform
import re
import time
from pathlib import Path

import torch

from tests.benchmarks import engine, losses, page, text
from tests.benchmarks.harness import DEVICE

JOBS = {  # Each with its rounds on a CPU. An accelerator is quick enough for more.
    "large-samples": (engine.large_samples, 11),
    "resnet": (engine.resnet, 7),
    "minilm": (text.minilm, 2),
    "memory": (text.memory, 3),
    "scaling": (engine.scaling, 5),
    "overhead": (engine.overhead, 21),
    "losses": (losses.large, 3),
    "small-losses": (losses.small, 301),
}


def hardware():
    if DEVICE.type != "cpu":
        return torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else DEVICE.type
    info, threads = Path("/proc/cpuinfo"), torch.get_num_threads()
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{cpu}, {threads} thread{'s' * (threads > 1)}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "jobs", nargs="*", metavar="job", help=f"any of {', '.join(JOBS)}; default: all"
)
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
parser.add_argument("--rounds", type=int, help="timed runs of each method; default: set by the job")
parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md and its plot")
args = parser.parse_args()
if unknown := set(args.jobs) - set(JOBS):
    parser.error(f"unknown jobs {sorted(unknown)}; choose from {', '.join(JOBS)}")
if args.threads < 1 or (args.rounds is not None and args.rounds < 1):
    parser.error("--threads and --rounds must be at least 1")

torch.set_num_threads(args.threads)
for name in args.jobs or JOBS:
    job, rounds = JOBS[name]
    rounds = args.rounds or (rounds if DEVICE.type == "cpu" else max(rounds, 9))
    torch.manual_seed(0)
    start, version = time.perf_counter(), torch.__version__.partition("+")[0]
    credit = f"`{name}`: {hardware()}, torch {version}, {rounds} round{'s' * (rounds > 1)}."
    result = f"{job(rounds)}\n\n<sub>{credit}</sub>"
    print(f"\n## {name} ({time.perf_counter() - start:.0f} s)\n\n{result}", flush=True)
    if args.write:
        page.write(name, result)
