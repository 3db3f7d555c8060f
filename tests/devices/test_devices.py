"""One result for each check on the toy device. To add some, write a `checks_*.py` file here.

Each of the scenarios that CUDA shares also runs there, with and without prefetching.
"""

from pathlib import Path

import pytest

from tests.devices import runner, scenarios
from tests.support.processes import Checks, find_checks

NAMES = [f"{way}.{f.__name__}" for way in ("plain", "prefetch") for f in scenarios.SCENARIOS]
for path in sorted(Path(__file__).parent.glob("checks_*.py")):
    NAMES += find_checks(f"{__package__}.{path.stem}")
CHECKS = Checks(runner.__name__, NAMES, [{"CUDA_VISIBLE_DEVICES": ""}], timeout=300)


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.removeprefix(f"{__package__}."))
def test_on_a_second_device(name):
    CHECKS.assert_passes(name)
