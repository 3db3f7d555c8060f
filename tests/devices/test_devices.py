"""One result for each check on the toy device. To add some, write a `checks_*.py` file here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import runner


@pytest.fixture(scope="module")
def process():
    return subprocess.run(
        [sys.executable, "-m", "tests.devices.runner"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("name", runner.names())
def test_on_a_second_device(process, name):
    lines = [line for line in process.stdout.splitlines() if line.startswith(runner.MARK)]
    results = dict(json.loads(line.removeprefix(runner.MARK)) for line in lines)
    assert name in results, f"The process ended with {process.returncode}:\n{process.stderr}"
    if results[name] is not None:
        pytest.fail(results[name], pytrace=False)
