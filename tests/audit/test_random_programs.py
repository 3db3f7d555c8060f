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


@pytest.mark.parametrize(
    ("seed", "outcome"),
    [
        (412862, fuzz.EXACT),  # State in order, in a model that reads trimmed padding.
        (304767, fuzz.EXACT),  # A running maximum that later samples leave as it is.
        (305801, fuzz.EXACT),  # A sum that is zero for the first samples.
        (311846, fuzz.REFUSED),  # A random mixup, on rows that repeat.
        (317825, fuzz.REFUSED),  # A maximum that passes for a sum.
        (311689, fuzz.REFUSED),  # Single rows that are centred to zero.
    ],
)
def test_a_program_that_few_samples_misrepresent(seed, outcome):
    assert [found for found, _ in fuzz.run([seed])] == [outcome]
