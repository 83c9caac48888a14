from dataclasses import replace

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError
from ringmill.device.arrays import BFLOAT16, FLOAT32, FLOATS
from support.devices import BY_BITS, ArrayMatrix, assert_same_bits, assert_within

every_width = pytest.mark.parametrize("bits", BY_BITS)
ROW_COUNTS = [*range(1, 18), 127, 128, 129, 201]
SYLVESTER = np.ones((1, 1))
for _ in range(6):
    SYLVESTER = np.kron([[1, 1], [1, -1]], SYLVESTER)


def stored(device, weights):
    """The values that the device holds, [K, N]."""
    return ops.embedding(device.tensor(np.arange(weights.shape[2])), weights).numpy().T.astype(float)


def rotated(array):
    """[rows, K] as [rows, blocks, 64]."""
    return np.pad(array, [(0, 0), (0, -array.shape[1] % 64)]).reshape(len(array), -1, 64) @ SYLVESTER


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def rounding_bound(x, w):
    """An activation moves by half a step at most, and no kernel set's step is above 1/31 of its block's peak."""
    return np.abs(rotated(x)).max(axis=2) / 62 @ np.abs(rotated(w.T) / 64).sum(axis=2).T


@pytest.mark.parametrize(("bits", "error"), [(3, 0.168), (4, 0.083), (5, 0.047), (6, 0.024), (8, 0.0062)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_error_on_gaussian_weights(device, normal, dtype, bits, error):
    """For scale: the best fixed 4-bit quantiser of a Gaussian is off by 0.0975, and each further bit halves that."""
    w = normal(576, 70, dtype=dtype)
    assert rms(stored(device, device.weights(ArrayMatrix(w), BY_BITS.get(bits))) - w.astype(float)) < error


@every_width
def test_values_follow_the_definition(device, normal, bits):
    w = normal(192, 70) * np.exp(normal(192, 1))
    actual = stored(device, device.weights(ArrayMatrix(w), BY_BITS.get(bits)))
    blocks = np.abs(actual.T - BY_BITS[bits].values(w.T)).reshape(-1, 64).max(axis=1)
    assert np.mean(blocks < 1e-4) > 0.97  # a block on a tie may go either way


def test_calibrated_weights_meet_scaled_inputs(device, normal, not_on_cuda):
    """Powers of two scale exactly, so the bits are those of inputs that were scaled beforehand."""
    x, ids, scales = normal(6, 128), np.arange(5), 2 ** normal(3, 128).round()
    routes = ops.route(device.tensor(normal(3, 3)), 2)
    by_expert = np.repeat(scales, np.diff(routes.offsets.numpy()), axis=0)
    one, three = (device.weights(ArrayMatrix(w), BY_BITS[4]) for w in (normal(128, 70), normal(3, 128, 70)))
    cases = [
        (one, scales[:1], lambda w, by: ops.matmul(device.tensor(x * by), w), scales[0]),
        (three, scales, lambda w, by: ops.expert_matmul(device.tensor(x * by), w, routes), by_expert),
        (three, scales[:1], lambda w, by: ops.expert_swiglu(device.tensor(x * by), w, w, routes), scales[0]),
        (three, scales, lambda w, by: ops.head_matmul(device.tensor(np.tile(x, 3) * by), w), scales.ravel()),
    ]
    for w, own, run, by in cases:
        assert_same_bits(run(replace(w, input_scales=device.tensor(own)), 1).numpy(), run(w, by).numpy())
    rows = ops.embedding(device.tensor(ids), replace(one, input_scales=device.tensor(scales[:1])))
    assert_same_bits(rows.numpy(), ops.embedding(device.tensor(ids), one).numpy() * scales[0])


@every_width
def test_size(one_and_three_threads, normal, bits):
    weights = one_and_three_threads[0].weights(ArrayMatrix(normal(960, 64)), BY_BITS.get(bits))
    assert 8 * weights.storage.nbytes / (960 * 64) == bits + 0.25


@every_width
@pytest.mark.parametrize(("k", "n"), [(64, 1), (576, 33), (960, 100), (1088, 31)])
def test_product_with_the_stored_weights(device, normal, bits, k, n):
    weights = device.weights(ArrayMatrix(normal(k, n, dtype=BFLOAT16)), BY_BITS.get(bits))
    w = stored(device, weights)
    for rows in (1, 7, 19):
        x = normal(rows, k)
        x[:, 3] *= 30
        y = ops.matmul(device.tensor(x, shards=5, pad=np.nan), weights).numpy()
        assert_within(y, x @ w, rounding_bound(x, w))
        assert rms(y - x @ w) < 0.02 * rms(x) * np.sqrt(k)


@every_width
@pytest.mark.parametrize("k", [1, 63, 65, 515])
def test_a_width_that_ends_inside_a_block(device, normal, bits, k):
    x, w = normal(9, k), normal(k, 40)
    ops.matmul(device.tensor(np.full((9, 576), np.nan)), device.weights(ArrayMatrix(normal(576, 8)), BY_BITS.get(bits)))
    y = ops.matmul(device.tensor(x, shards=3, pad=np.nan), device.weights(ArrayMatrix(w), BY_BITS.get(bits))).numpy()
    assert rms(y - x @ w) < (1.5 / 2**bits + 0.015) * rms(x @ w)


@every_width
def test_the_largest_sums_do_not_overflow(device, rng, bits):
    """Once rotated, every activation and every weight has its block's largest size, and their signs agree."""
    signs = np.vstack([np.ones(64), -np.ones(64), np.repeat([1, -1], 32), rng.choice([-1, 1], (13, 64))])
    x = (signs @ SYLVESTER / 64).astype(FLOAT32)
    weights = device.weights(ArrayMatrix(x.T.copy()), BY_BITS.get(bits))
    np.testing.assert_allclose(ops.matmul(device.tensor(x), weights).numpy(), x @ stored(device, weights), atol=0.02)


@every_width
def test_zeros_stay_zero_and_nan_stays_in_its_row_and_column(device, normal, bits):
    x, w = normal(4, 128), normal(128, 5)
    x[1], x[2, 70], w[:, 1], w[9, 3] = 0, np.nan, 0, np.nan
    y = ops.matmul(device.tensor(x), device.weights(ArrayMatrix(w), BY_BITS.get(bits))).numpy()
    np.testing.assert_array_equal(np.isnan(y), np.isnan(x @ w))
    np.testing.assert_array_equal(y == 0, x @ w == 0)


@every_width
def test_a_rows_bits_depend_on_no_other_row_and_no_thread(one_and_three_threads, normal, bits):
    x, gate, up, gain = normal(201, 600), normal(600, 70), normal(600, 70), normal(600)

    def runner(device):
        weights = [device.weights(ArrayMatrix(w), BY_BITS.get(bits)) for w in (gate, up)]
        return lambda rows: ops.swiglu(device.tensor(rows), *weights, norm=ops.Norm(device.tensor(gain), 1e-5)).numpy()

    one, three = map(runner, one_and_three_threads)
    whole = one(x)
    for count in ROW_COUNTS:
        assert_same_bits(three(x[-count:]), whole[-count:])


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_experts_give_the_bits_of_a_matmul_each(one_and_three_threads, normal, bits):
    _, device = one_and_three_threads
    x, gate, up = normal(150, 600), normal(3, 600, 40, dtype=BFLOAT16), normal(3, 600, 40, dtype=BFLOAT16)
    norm, routes = (
        ops.Norm(device.tensor(normal(600)), 1e-5),
        ops.route(device.tensor(normal(150, 3) + np.array([3, 0, 0])), 2),
    )
    grouped = ops.expert_swiglu(
        device.tensor(x), *(device.weights(ArrayMatrix(w), BY_BITS.get(bits)) for w in (gate, up)), routes, norm
    )
    tokens, offsets = routes.tokens.numpy(), routes.offsets.numpy()
    for expert in range(3):
        rows = slice(offsets[expert], offsets[expert + 1])
        weights = (device.weights(ArrayMatrix(w[expert]), BY_BITS.get(bits)) for w in (gate, up))
        assert_same_bits(grouped.numpy()[rows], ops.swiglu(device.tensor(x[tokens[rows]]), *weights, norm=norm).numpy())


def test_refusals(device, normal):
    matrix, x = ArrayMatrix(normal(64, 8)), device.tensor(normal(1, 64))
    with pytest.raises(RingmillError, match="cannot store float32 weights as 8"):
        device.weights(matrix, 8)
    with pytest.raises(RingmillError, match="same bits"):
        ops.swiglu(x, device.weights(matrix), device.weights(matrix, BY_BITS[8]))
