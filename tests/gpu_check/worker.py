"""Runs one part in this process: `python -m tests.gpu_check.worker PART LOG`."""

import importlib
import os
import platform
import sys
from pathlib import Path

import torch

from tests.benchmarks.harness import DEVICE, hardware
from tests.gpu_check.findings import Findings


def machine():
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if DEVICE.type == "cpu":
        return f"Rehearsal at small sizes, without a GPU: {hardware()}; {', '.join(versions)}."
    versions += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    memory = torch.cuda.get_device_properties(DEVICE).total_memory / 2**30
    return f"{hardware()} with {memory:.0f} GiB; {', '.join(versions)}."


def main(name, log):
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler reports its every move.
    findings = Findings(Path(log))
    findings.machine(machine())
    torch.manual_seed(0)
    with findings.case("The part runs to its end"):
        importlib.import_module(f"tests.gpu_check.parts.{name.replace('-', '_')}").check(findings)


if __name__ == "__main__":
    main(*sys.argv[1:])
