"""Every part passes on the CPU, as on a bare machine: without the peers and without a network."""

import os
import subprocess
import sys

import pytest

from tests.gpu_check import report
from tests.gpu_check.parts import PARTS
from tests.gpu_check.runner import LIMIT, ROOT

pytestmark = pytest.mark.slow

# Python runs this at the start of each process.
BARE_MACHINE = """
import sys

sys.modules.update(dict.fromkeys(["open_clip", "lightly", "opacus", "deepspeed"]))


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError(f"The GPU check must not use the network: {event}{arguments}")


sys.addaudithook(refuse_the_network)
"""
REMARKS = {"losses": ["open_clip is not installed", "lightly is not installed"]}


@pytest.mark.parametrize("part", PARTS)
def test_the_part_passes(part, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    path = tmp_path / "report.md"
    variables = {"PYTHON": sys.executable, "DEVICE": "cpu", "PARTS": part, "REPORT": path}
    done = subprocess.run(
        ["make", "gpu-check", *(f"{name}={value}" for name, value in variables.items())],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=LIMIT + 30,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    section = report.read(path)[part]
    for words in ["Result: **passed", "without a GPU", *REMARKS.get(part, [])]:
        assert words in section
