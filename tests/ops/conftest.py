import functools
from contextlib import ExitStack

import numpy as np
import pytest

from support.devices import EMULATED, MESHES, NATIVE, open_named

SAME_BITS = [*NATIVE, *MESHES, *EMULATED]
DEVICES = {"device": ["numpy", *SAME_BITS], "one_and_three_threads": SAME_BITS}


def pytest_generate_tests(metafunc):
    only = metafunc.config.getoption("--only-device")
    for fixture in DEVICES.keys() & set(metafunc.fixturenames):
        metafunc.parametrize(fixture, [only] if only else DEVICES[fixture], indirect=True)


@pytest.fixture(autouse=True)
def _keep_to_the_only_device(request):
    if request.config.getoption("--only-device") and not DEVICES.keys() & set(request.fixturenames):
        pytest.skip("it picks its own device")
    if request.config.getoption("--only-device") == "cuda" and request.node.callspec.params.get("bits") in (3, 4, 5, 6):
        pytest.skip("cuda quantises to 8 bits only")


@pytest.fixture(scope="session")
def opened():
    """opened(name, threads) is a device that stays open, so that tests meet the scratch memory that others left."""
    with ExitStack() as stack:
        yield functools.cache(lambda name, threads: stack.enter_context(open_named(name, threads)))


@pytest.fixture
def device(request, opened):
    return opened(request.param, 1 if request.param == "mpi" else 3)


@pytest.fixture
def one_and_three_threads(request, opened):
    """Each kernel set twice over, or cpu and a mesh. They promise the same bits however the work is split."""
    name = request.param
    return opened("cpu" if name.startswith(("mesh", "mpi")) else name, 1), opened(name, 1 if name == "mpi" else 3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape, np.float32).astype(dtype)


@pytest.fixture
def not_on_cuda(tested):
    if tested == "cuda":
        pytest.skip("cuda refuses this by name")
