import functools
from contextlib import ExitStack

import numpy as np
import pytest

from support.devices import EMULATED, NATIVE, open_named


@pytest.fixture(scope="session")
def opened():
    """opened(name, threads) is a device that stays open, so that tests meet the scratch memory that others left."""
    with ExitStack() as stack:
        yield functools.cache(lambda name, threads: stack.enter_context(open_named(name, threads)))


@pytest.fixture(params=["numpy", *NATIVE, *EMULATED])
def device(request, opened):
    return opened(request.param, 3)


@pytest.fixture(params=[*NATIVE, *EMULATED])
def one_and_three_threads(request, opened):
    """Each kernel set twice over. They promise the same bits however the work is split, which numpy does not."""
    return opened(request.param, 1), opened(request.param, 3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape, np.float32).astype(dtype)
