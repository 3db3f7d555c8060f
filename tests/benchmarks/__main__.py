"""Runs the benchmarks and prints Markdown tables: `python -m tests.benchmarks [job ...]`."""

import argparse
import sys
import time
import traceback

import torch

from tests.benchmarks import audit, batchnorm, decoder, engine, losses, sentence_trainer, text
from tests.benchmarks.harness import DEVICE, hardware

JOBS = {  # Each with its rounds on a CPU. An accelerator is quick enough for more.
    "large-samples": (engine.large_samples, 11),
    "resnet": (engine.resnet, 7),
    "resnets": (batchnorm.resnets, 3),
    "awkward-models": (batchnorm.awkward_models, 3),
    "densenet": (batchnorm.densenet, 1),
    "minilm": (text.minilm, 2),
    "trainer": (sentence_trainer.update, 2),
    "left-padding": (decoder.left_padding, 7),
    "memory": (text.memory, 3),
    "scaling": (engine.scaling, 5),
    "few-rows": (engine.few_rows, 5),
    "overhead": (engine.overhead, 21),
    "audit": (audit.cost, 1000),
    "losses": (losses.large, 3),
    "small-losses": (losses.small, 301),
    "maxsim": (losses.maxsim, 5),
    "margins": (losses.margins, 3),
}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="job", help=f"any of {', '.join(JOBS)}; default: all")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, help="timed runs of each method; default: set by the job")
    add("--write", action="store_true", help="update docs/benchmarks.md and its plot")
    args = parser.parse_args(argv)
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {', '.join(JOBS)}")
    if args.threads < 1 or (args.rounds is not None and args.rounds < 1):
        parser.error("--threads and --rounds must be at least 1")
    return args


def run(name, args):
    job, rounds = JOBS[name]
    rounds = args.rounds or (rounds if DEVICE.type == "cpu" else max(rounds, 9))
    torch.manual_seed(0)
    start, version = time.perf_counter(), torch.__version__.partition("+")[0]
    credit = f"`{name}`: {hardware()}, torch {version}, {rounds} round{'s' * (rounds > 1)}."
    result = f"{job(rounds)}\n\n<sub>{credit}</sub>"
    print(f"\n## {name} ({time.perf_counter() - start:.0f} s)\n\n{result}", flush=True)
    if args.write:
        from tests.benchmarks import page  # It needs matplotlib.

        page.write(name, result)


def main(argv=None):
    args, failed = parse(argv), []
    torch.set_num_threads(args.threads)
    for name in args.jobs or JOBS:
        try:
            run(name, args)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"These jobs failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
