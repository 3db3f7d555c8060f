import pytest

from tests.support.routes import taking


@pytest.fixture(params=["wide", "checkpoints", "own traces", "recomputation"])
def options(request):
    """Options for `step`, under which it takes each of four ways in turn."""
    with taking(request.param) as options:
        yield options
