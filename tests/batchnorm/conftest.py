import pytest

from tests.support.routes import WAYS, taking


@pytest.fixture(params=WAYS)
def options(request):
    """Options for `step`, under which it takes each of its ways in turn."""
    with taking(request.param) as options:
        yield options
