"""Runs checks in helper processes, and reports each check by itself.

A check is a function `check_*` in a module `checks_*`. It is named "module.function". A worker is
a module whose main program calls `serve`, as `world` does.
"""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.paths import ROOT


def find_checks(module, only=""):
    """The module's checks whose function names match `only`.

    The module is not imported, since that may load a large library.
    """
    source = Path(importlib.util.find_spec(module).origin).read_text()
    functions = [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    names = [name for name in functions if name.startswith("check_") and re.search(only, name)]
    assert names, f"{module} has no check that matches {only!r}."
    return [f"{module}.{name}" for name in names]


def launch(arguments, environments, directory, timeout):
    """Runs `python *arguments` once in each environment, and returns the exit codes and outputs.

    The processes run at the same time. Those that outlast the timeout are killed.
    """
    command, deadline = [sys.executable, *map(str, arguments)], time.monotonic() + timeout
    logs = [Path(directory, f"log{index}") for index in range(len(environments))]
    processes = []
    try:
        for path, settings in zip(logs, environments, strict=True):
            environment = os.environ | {"OMP_NUM_THREADS": "1"} | settings
            with path.open("w") as log:
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
                )
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes], [path.read_text() for path in logs]


class Checks:
    """Checks that share one set of processes, with one process for each of the `environments`.

    The processes start when the first result is asked for, and run that check and all later ones.
    If a failure ends them, they start again for the next check that is asked for.
    """

    def __init__(self, worker, names, environments, timeout=550):
        self.worker, self.names, self.environments = worker, names, environments
        self.timeout = timeout
        self.launches = 0
        self._failures = {}

    def failure(self, name):
        """What went wrong in this check, or an empty string if it passed in every process."""
        if name not in self._failures:
            later = self.names[self.names.index(name) :]
            self._run([each for each in later if each not in self._failures])
        return self._failures[name]

    def assert_passes(self, name):
        if failure := self.failure(name):
            pytest.fail(failure, pytrace=False)

    def _run(self, names):
        self.launches += 1
        with tempfile.TemporaryDirectory() as directory:
            arguments = ["-m", self.worker, directory, *names]
            codes, logs = launch(arguments, self.environments, directory, self.timeout)
            files = [Path(directory, f"results{rank}") for rank in range(len(codes))]
            results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
        for name in names:
            outcomes = [
                done.get(name, f"It ended with code {code} before finishing.\n{log[-2000:]}")
                for done, code, log in zip(results, codes, logs, strict=True)
            ]
            self._failures[name] = "\n".join(
                f"Process {rank}: {outcome}" for rank, outcome in enumerate(outcomes) if outcome
            )
            if self._failures[name]:
                break


def serve(directory, names, run, rank=0, between=lambda: None):
    """A worker's loop. For each check it calls `run(name)` and `between()`, until one fails."""
    done = {}
    for name in names:
        try:
            run(name)
            done[name] = ""
        except BaseException:  # A failed `pytest.raises` is no Exception.
            done[name] = traceback.format_exc()
        partial = Path(directory, f"partial{rank}")
        partial.write_text(json.dumps(done))
        partial.replace(Path(directory, f"results{rank}"))
        if done[name]:
            os._exit(1)  # Other ranks may be waiting in a collective. This ends their wait.
        between()
