"""Every random program is exact, or is refused with nothing changed. `fuzz` runs many more."""

from collections import Counter

import pytest

from tests.audit import fuzz

PROGRAMS = 100  # In each part.


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 4 * PROGRAMS, PROGRAMS))
def test_a_program_is_exact_or_rightly_refused(first):
    results = list(fuzz.run(range(first, first + PROGRAMS)))
    assert [report for outcome, report in results if outcome in fuzz.FAILURES] == []
    counts = Counter(outcome for outcome, _ in results)
    assert counts[fuzz.EXACT] > PROGRAMS / 2 and counts[fuzz.REFUSED] > PROGRAMS / 10
