"""The runner of the distributed checks hides no failure, and no failure hides a later check."""

import pytest

from tests.support import world


@pytest.mark.slow
def test_each_check_has_its_own_result_and_only_a_failure_restarts_the_ranks():
    checks = world.checks(2, "tests.project.checks_faulty")
    before, raised, crashed, *after = map(checks.failure, checks.names)
    assert [before, *after] == ["", "", ""]
    assert raised.startswith("Process 1:") and "The second rank fails." in raised
    assert "Process 1: It ended with code 7" in crashed
    assert checks.launches == 3
