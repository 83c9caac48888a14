import numpy as np
import pytest

from ringmill import ops
from ringmill.device.arrays import FLOAT32, FLOATS
from support.devices import ArrayMatrix, assert_same_bits, assert_within
from support.oracle import ROUNDING


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize(("width", "scale"), [(1, 1), (37, 1), (130, 12)])
def test_embedding(device, normal, dtype, packed, width, scale):
    table, ids = normal(1, width, 70, dtype=dtype), [0, 69, 31, 32, 33, 31, 64]
    loaded = device.weights(ArrayMatrix(table[0])) if packed else device.tensor(table, shards=2, pad=np.nan)
    rows = ops.embedding(device.tensor([*ids, -1, 70, 2**31 - 1]), loaded, scale).numpy()
    assert_same_bits(rows[:-3], np.float32(table[0].T[ids].astype(float) * scale))
    assert not rows[-3:].any()


@pytest.mark.parametrize("shape", [(1,), (5, 15), (4, 16), (2, 3, 72), (9, 4099)], ids=str)
@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e4])  # at 1e-3, eps matters
def test_rms_norm(device, normal, shape, size):
    x, gain = normal(*shape) * size, normal(shape[-1])
    y = ops.rms_norm(device.tensor(x, shards=3, pad=np.nan), device.tensor(gain, shards=1, pad=np.nan), 1e-5)
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, axis=-1, keepdims=True) + 1e-5) * gain
    # The root halves the error of the sum, the mean and eps. It and three more operations then add their own.
    assert_within(y.numpy(), expected, ((shape[-1] + 3) / 2 + 4) * ROUNDING * np.abs(expected))


@pytest.mark.parametrize(("dim", "scale"), [(2, 1), (12, 1), (128, 1.25)])
def test_rope_angles(device, dim, scale):
    positions, frequencies = np.array([0, 1, 2, 31, 4095, 131071]), np.float32(5e5 ** (-np.arange(0, dim, 2) / dim))
    angles = np.outer(positions, frequencies).astype(FLOAT32).astype(float)  # rounded, as models are trained with
    table = ops.rope_angles(device.tensor(positions), device.tensor(frequencies), scale).numpy()
    assert_within(table, np.hstack([np.cos(angles), np.sin(angles)]) * scale, 4 * ROUNDING * scale)


@pytest.mark.parametrize(("heads", "dim"), [(1, 2), (3, 12), (2, 64), (5, 80), (2, 128)])
def test_rope_is_a_complex_product(device, normal, heads, dim):
    fused, angles = normal(9, (heads + 1) * dim), normal(9, dim)
    y = ops.rope(device.tensor(fused)[:, : heads * dim], device.tensor(angles)).numpy().reshape(9, heads, dim)
    x, rotation = (
        a[..., : dim // 2] + 1j * a[..., dim // 2 :].astype(float) for a in (fused.reshape(9, -1, dim), angles)
    )
    expected = x[:, :heads] * rotation[:, None]
    assert_within(y, np.dstack([expected.real, expected.imag]), 2 * ROUNDING * np.tile(np.abs(expected), 2))


def test_a_rows_bits_depend_on_no_other_row_and_no_thread(one_and_three_threads, normal):
    x, gain, frequencies, positions = normal(21, 60), normal(60), normal(6), np.arange(21) * 100

    def run(device, rows):
        normed = ops.rms_norm(device.tensor(x[rows]), device.tensor(gain), 1e-5)
        return ops.rope(normed, ops.rope_angles(device.tensor(positions[rows]), device.tensor(frequencies))).numpy()

    one, three = one_and_three_threads
    assert_same_bits(run(three, slice(None)), np.vstack([run(one, [row]) for row in range(21)]))
