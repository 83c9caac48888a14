import pytest

from support.server import serving


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny()) as client:
        yield client
