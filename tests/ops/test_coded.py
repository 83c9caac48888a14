"""bf16 weights in 12 bits."""

import numpy as np
import pytest

from ringmill import ops
from ringmill.device.arrays import BFLOAT16, FLOAT32
from support.devices import ArrayMatrix, assert_same_bits

K, N = 1001, 96


@pytest.fixture
def coding(one_and_three_threads):
    if one_and_three_threads[0].name.startswith("cuda"):
        pytest.skip("cuda keeps bf16 as it is")
    return one_and_three_threads


def has_shuffle(device):
    return not device.name.endswith(("portable", "nehalem"))


def with_escapes(normal, rng, share):
    """Some weights get a rare exponent. The first and last of a panel do, and so does a run of neighbours."""
    w = normal(K, N)
    rare = rng.random(w.shape) < share
    rare[0, 0] = rare[-1, 31] = rare[500:503, 40:44] = True
    return np.where(rare, w * 2.0 ** rng.integers(-60, -25, w.shape), w).astype(BFLOAT16)


@pytest.mark.parametrize("share", [0, 0.002, 0.5])
def test_every_weight_comes_back(device, normal, rng, share):
    w = with_escapes(normal, rng, share)
    columns = ops.embedding(device.tensor(np.arange(N)), device.weights(ArrayMatrix(w)))
    assert_same_bits(columns.numpy(), w.T.astype(FLOAT32))


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 9, 130])
def test_coded_and_plain_weights_give_the_same_bits(coding, normal, rng, monkeypatch, rows):
    plain, coded = coding
    monkeypatch.setattr(plain, "codes_bf16", False)
    w, x = with_escapes(normal, rng, 0.002), normal(rows, K)
    w[:, 64:] = with_escapes(normal, rng, 0.5)[:, 64:]  # this panel stays plain
    w[::97, 5] *= 2.0**40  # these escapes decide their column
    loaded = [device.weights(ArrayMatrix(w)) for device in (plain, coded)]
    assert (loaded[1].storage.nbytes < loaded[0].storage.nbytes) == has_shuffle(coded)  # or both would be plain
    expected, actual = (ops.matmul(weights.device.tensor(x), weights).numpy() for weights in loaded)
    assert_same_bits(actual, expected)


def test_a_panel_is_coded_only_where_that_pays(coding, normal, rng):
    device, _ = coding
    few, many = (device.weights(ArrayMatrix(with_escapes(normal, rng, share))) for share in (0, 0.5))
    assert 8 * few.storage.nbytes / (K * N) == pytest.approx(12 if has_shuffle(device) else 16, rel=0.02)
    assert 8 * many.storage.nbytes / (K * N) == pytest.approx(16, rel=0.02)
