"""Runs checks on real gloo processes over loopback.

A check is a function `check_*(rank, world)` in a module. One set of processes runs a module's
checks, and each becomes a pytest result. By hand: `python -m tests.support.world MODULE WORLD`.
"""

import datetime
import functools
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from torch import distributed as dist

ROOT = Path(__file__).parents[2]
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=60)


def checks(module):
    return [name for name in vars(importlib.import_module(module)) if name.startswith("check_")]


def launch(arguments, world, directory, timeout=400):
    """Start `python *arguments` for each rank, wait, and return their exit codes and output."""
    processes = []
    for rank in range(world):
        settings = {
            "RANK": rank,
            "WORLD_SIZE": world,
            "GLOO_SOCKET_IFNAME": _loopback(),
            "OMP_NUM_THREADS": 1,
        }
        environment = os.environ | {key: str(value) for key, value in settings.items()}
        with open(Path(directory, f"log{rank}"), "w") as log:
            command = [sys.executable, *map(str, arguments)]
            processes.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            )
    try:
        codes = [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return codes, [Path(directory, f"log{rank}").read_text() for rank in range(world)]


def join(directory, timeout=COLLECTIVE_TIMEOUT):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = Path(directory, "store").as_uri()
    dist.init_process_group("gloo", store, timeout, world, rank)
    return rank, world


@functools.cache
def results(module, world, only=""):
    """For each check, None if it passed on all ranks, or else what went wrong."""
    with tempfile.TemporaryDirectory() as directory:
        _, logs = launch(["-m", __spec__.name, "--rank", module, directory, only], world, directory)
        files = (Path(directory, f"result{rank}") for rank in range(world))
        ranks = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    return {
        name: "\n".join(
            f"rank {rank}: {outcome}"
            for rank, (done, log) in enumerate(zip(ranks, logs, strict=True))
            if (outcome := done.get(name, f"did not finish\n{log[-2000:]}"))
        )
        or None
        for name in checks(module)
        if re.search(only, name)
    }


def _loopback():
    return "lo0" if sys.platform == "darwin" else "lo"


def _run_rank(module, directory, only):
    rank, world = join(directory)
    done = {}
    for name in (name for name in checks(module) if re.search(only, name)):
        torch.manual_seed(0)
        try:
            getattr(sys.modules[module], name)(rank, world)
            done[name] = None
        except BaseException:
            done[name] = traceback.format_exc()
        Path(directory, f"result{rank}").write_text(json.dumps(done))
        if done[name]:
            os._exit(1)  # The others may be waiting in a collective. This ends their wait.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        _run_rank(*sys.argv[2:])
    else:
        for name, failure in results(sys.argv[1], int(sys.argv[2]), *sys.argv[3:]).items():
            print(name, failure or "passed")
            if failure:
                break
