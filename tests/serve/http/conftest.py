import pytest

from support.scripted import write_chatty
from support.server import serving
from support.templates import THINKER, THINKER_MARKS


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny()) as client:
        yield client


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A model to script, whose template has tools and reasoning."""
    with serving(write_chatty(tmp_path_factory.mktemp("thinker"), THINKER, THINKER_MARKS), speculate=0) as client:
        yield client
