"""Paged attention in which a row also sees positions after its own."""

from itertools import pairwise

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.formats import KV_F16, KV_Q8
from ringmill.device.host.device import view
from ringmill.ops import PAGE
from support.devices import assert_same_bits, assert_within

pytestmark = pytest.mark.usefixtures("not_on_cuda")
formats = pytest.mark.parametrize("format", [KV_F16, KV_Q8], ids=lambda each: each.name)
HEADS, GROUP, DIM, LENGTH = 2, 3, 16, 300
Q = np.random.default_rng(0).standard_normal((LENGTH, HEADS * GROUP * DIM), np.float32)
K, V = np.random.default_rng(1).standard_normal((2, LENGTH, HEADS * DIM)).astype(np.float16).astype(np.float32)
ENDS = np.full(LENGTH, -1)
ENDS[3:9], ENDS[9:70], ENDS[215:290] = 8, 69, 289  # within a page, over pages and tiles, and over two spans


def filled(device, format=KV_F16, v=V):
    cache = ops.Pages.allocate(device, LENGTH // PAGE + 1, HEADS, DIM, format)
    ops.update_cache(cache, *map(device.tensor, (K, v, np.arange(LENGTH))))
    return cache


def arguments(device, rows):
    return [*map(device.tensor, (Q[rows], rows, 0 * rows, np.arange(LENGTH // PAGE + 1)[None]))]


def attend(device, cache, rows, window=None, ends=ENDS):
    q, *where = arguments(device, rows := np.array(rows))
    return ops.attention(q, cache, *where, 0.25, window, ends=device.tensor(ends[rows])).numpy()


def expected(window, ends):
    q, k, v = (np.float64(each).reshape(LENGTH, -1, DIM).swapaxes(0, 1) for each in (Q, K, V))
    at = np.arange(LENGTH)
    seen = (at > at[:, None] - (window or LENGTH)) & (at <= np.maximum(at, ends)[:, None])
    weights = np.exp(0.25 * q @ k.repeat(GROUP, 0).mT) * seen
    return (weights / weights.sum(axis=2, keepdims=True) @ v.repeat(GROUP, 0)).swapaxes(0, 1).reshape(LENGTH, -1)


@formats
@pytest.mark.parametrize(("window", "ragged"), [(None, False), (20, False), (None, True)])
def test_a_row_sees_up_to_its_end_and_its_window_counts_from_itself(device, rng, format, window, ragged):
    ends = rng.integers(-5, LENGTH, LENGTH) if ragged else ENDS
    result = attend(device, filled(device, format), range(LENGTH), window, ends)
    assert_within(result, expected(window, ends), 0.05 if format.scaled else 1e-5)


@formats
@pytest.mark.parametrize("window", [None, 20])
def test_bits_do_not_depend_on_chunks_or_threads(one_and_three_threads, format, window):
    one, three = one_and_three_threads
    whole, cache = attend(one, filled(one, format), range(LENGTH), window), filled(three, format)
    cuts = [0, 5, 6, 40, 214, 216, 217, 250, 260, 289, 291, LENGTH]
    assert_same_bits(np.vstack([attend(three, cache, range(*cut), window) for cut in pairwise(cuts)]), whole)
    q, *where = arguments(three, text := np.flatnonzero(ENDS < 0))
    assert_same_bits(ops.attention(q, cache, *where, 0.25, window).numpy(), whole[text])


@formats
def test_a_nan_reaches_only_the_rows_that_see_it(device, format):
    v, ends = V.copy(), np.array([12, 0, 5, 9, 10, 0])
    v[10] = np.nan
    clean, mixed = (attend(device, filled(device, format, each), range(6), ends=ends) for each in (V, v))
    assert_same_bits(mixed[ends < 10], clean[ends < 10])
    assert np.isnan(mixed[ends >= 10]).all()


def test_the_cost_counts_the_later_positions():
    with open_device("numpy") as device:
        cache, (q, *where), ends = filled(device), arguments(device, np.arange(4)), device.tensor([0, 3, 3, 3])
        (op,) = device.capture(lambda: ops.attention(q, cache, *where, 1.0, ends=ends)).ops
        assert op.cost(view).flops == 4 * (1 + 4 + 4 + 4) * Q.shape[1]


def test_a_device_without_it_refuses_by_name():
    with open_device("numpy") as device:
        device.features = frozenset()
        with pytest.raises(RingmillError, match="both directions within a picture"):
            attend(device, filled(device), [0])
