"""Resident memory, which only a fresh process shows."""

import sys

import pytest

from tests.support.processes import launch


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_groups_of_large_samples_take_little_more_than_two_samples(tmp_path):
    def resident(case):
        arguments = ["-m", "tests.memory.resident", case, tmp_path / "offload"]
        (code,), (log,) = launch(arguments, [{"TMPDIR": str(tmp_path)}], tmp_path, timeout=200)
        assert code == 0, log
        return int(log.split()[-1])

    assert resident("group") <= 3 * resident("plain")
