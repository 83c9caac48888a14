"""Attention over packed sequences, against NumPy in float64."""

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.host.device import view
from support.devices import assert_same_bits, assert_within

pytestmark = pytest.mark.usefixtures("not_on_cuda")


def bounds(lengths):
    ends = np.cumsum(lengths)
    return np.repeat(ends - lengths, lengths), np.repeat(ends, lengths)


def attend(device, x, starts, ends, heads, dim, reach=None, live=None, rounded=False):
    """x holds q, k and v side by side, as one matmul gives them."""
    x, edge = device.tensor(x).with_live(None if live is None else device.tensor([live])), heads * dim
    middle, rows = (edge + x.shape[1]) // 2, (device.tensor(starts), device.tensor(ends))
    q, k, v = x[:, :edge], x[:, edge:middle], x[:, middle:]
    return ops.packed_attention(q, k, v, *rows, dim, dim**-0.5, reach, rounded).numpy()


def expected(x, starts, ends, heads, dim, reach=None):
    by_head, at = np.float64(x).reshape(len(x), -1, dim).swapaxes(0, 1), np.arange(len(x))
    k, v = (each.repeat(heads // len(each), axis=0) for each in np.split(by_head[heads:], 2))
    seen = (at >= starts[:, None]) & (at < ends[:, None]) & (reach is None or abs(at - at[:, None]) <= reach)
    scores = np.where(seen, by_head[:heads] @ k.swapaxes(1, 2) * dim**-0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return (weights / weights.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "reach"),
    [(3, 3, 32, None), (4, 2, 72, None), (3, 1, 8, None), (2, 2, 64, 0), (2, 2, 24, 5), (4, 2, 80, 70)],
)
def test_each_row_sees_its_own_sequence(device, normal, heads, kv_heads, dim, reach):
    rows = bounds([1, 17, 64, 7, 131, 33])
    x = normal(len(rows[0]), (heads + 2 * kv_heads) * dim)
    assert_within(attend(device, x, *rows, heads, dim, reach), expected(x, *rows, heads, dim, reach), 1e-5)
    # A score is off by about 2^-9, and a value or a weight by up to 2^-8 of itself.
    error = attend(device, x, *rows, heads, dim, reach, rounded=True) - expected(x, *rows, heads, dim, reach)
    assert abs(error).max() < 2**-7 * abs(x).max() and error.std() < 2**-9


def test_rounded_weights_still_add_up_to_one(device, normal):
    x = normal(301, 3 * 16)
    x[:, 32:] = 3
    assert_within(attend(device, x, *bounds([301]), 1, 16, rounded=True), np.full((301, 16), 3.0), 1e-5)


def test_scores_that_would_overflow_and_grow_from_block_to_block(device, normal):
    x, rows = normal(300, 3 * 16), bounds([300])
    x[:, :32] += 1
    x[:, 16:32] *= np.linspace(1, 40, 300)[:, None]
    assert_within(attend(device, x, *rows, 1, 16), expected(x, *rows, 1, 16), 3e-4)  # scores reach 300, ± 3e-5


@pytest.mark.parametrize(("reach", "rounded"), [(None, False), (20, False), (None, True), (21, True)])
@pytest.mark.parametrize(("before", "after"), [(0, 3), (5, 0), (43, 500)])
def test_same_bits_at_any_offset_among_nans_on_any_threads(
    one_and_three_threads, normal, before, after, reach, rounded
):
    one, three = one_and_three_threads
    x = normal(275, 6 * 24)
    packed = np.pad(x, [(before, after), (0, 0)], constant_values=np.nan)
    among = attend(three, packed, *bounds([before, len(x), after]), 2, 24, reach, rounded=rounded)
    assert_same_bits(among[before:][: len(x)], attend(one, x, *bounds([len(x)]), 2, 24, reach, rounded=rounded))
    assert np.isnan(among[:before]).all() and np.isnan(among[before + len(x) :]).all()


@pytest.mark.parametrize("live", [0, 9])
def test_dead_rows_are_neither_read_nor_written(device, normal, live):
    x = normal(20, 6 * 8)
    x[live:] = np.nan
    result = attend(device, x, *bounds([4, 16]), 2, 8, live=live)
    assert not result[live:].any()
    if live:
        assert_within(result[:live], expected(x[:live], *bounds([4, 5]), 2, 8), 1e-5)


def test_bounds_are_kept_inside_the_pack_and_a_row_that_sees_nothing_is_zero(device, normal):
    x, starts, ends = normal(5, 3 * 8), np.array([-(2**31), 1, 0, 4, 99]), np.array([2**31 - 1, 3, 0, 2, 100])
    result = attend(device, x, starts, ends, 1, 8)
    assert_within(result[:2], expected(x, np.array([0, 1, 0, 0, 0]), np.array([5, 3, 5, 5, 5]), 1, 8)[:2], 1e-5)
    assert not result[2:].any()


@pytest.mark.parametrize(("reach", "pairs"), [(None, 4 * 4 + 2 * 2), (1, 10 + 4)])
def test_the_cost_counts_the_pairs_that_meet(reach, pairs):
    with open_device("numpy") as device:
        x, rows = device.empty((6, 16)), [device.tensor(each) for each in bounds([4, 2])]
        (op,) = device.capture(lambda: ops.packed_attention(x, x, x, *rows, 8, 1.0, reach)).ops
        assert op.cost(view).flops == 4 * pairs * 16


@pytest.mark.parametrize(
    ("heads", "dim", "reach", "problem"),
    [(4, 12, None, "head_dim is 12"), (3, 8, None, "not whole groups"), (2, 16, -1, "reach is -1")],
)
def test_wrong_arguments_are_named(heads, dim, reach, problem):
    with open_device("numpy") as device, pytest.raises(RingmillError, match=problem):
        attend(device, np.zeros((2, (heads + 4) * dim)), *bounds([2]), heads, dim, reach)
