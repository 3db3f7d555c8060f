import pytest

from tests.distributed import world

MODULE = "tests.distributed.checks_losses"


@pytest.mark.parametrize("name", world.checks(MODULE))
@pytest.mark.parametrize("ranks", [2, 3])
def test_losses_span_ranks(ranks, name):
    failure = world.results(MODULE, ranks)[name]
    assert failure is None, failure
