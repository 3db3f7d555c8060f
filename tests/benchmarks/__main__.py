"""Runs the benchmarks and prints Markdown tables: `python -m tests.benchmarks [job ...]`."""

import argparse

import torch

from tests.benchmarks import engine, losses
from tests.benchmarks.harness import DEVICE

JOBS = {
    "large-samples": engine.large_samples,
    "resnet": engine.resnet,
    "overhead": engine.overhead,
    "losses": losses.large,
    "small-losses": losses.small,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "jobs", nargs="*", metavar="job", help=f"any of {', '.join(JOBS)}; default: all"
)
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
args = parser.parse_args()
if unknown := set(args.jobs) - set(JOBS):
    parser.error(f"unknown jobs {sorted(unknown)}; choose from {', '.join(JOBS)}")

torch.set_num_threads(args.threads)
card = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else DEVICE.type
print(f"torch {torch.__version__} on {card}, {args.threads} thread(s)")
for name in args.jobs or JOBS:
    torch.manual_seed(0)
    JOBS[name]()
