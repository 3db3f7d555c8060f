import pytest

from tests.support.routes import WAYS, taking


@pytest.fixture(params=WAYS)
def options(request):
    """Options for `step`, under which it takes each of its ways in turn."""
    with taking(request.param, stride=3) as options:
        yield options
