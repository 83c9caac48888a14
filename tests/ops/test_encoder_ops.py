"""LayerNorm and GELU, against NumPy in float64."""

import math

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from support.devices import assert_same_bits, assert_within

pytestmark = pytest.mark.usefixtures("not_on_cuda")

GELU = {
    "erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("width", [1, 37, 384])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("mean", "bound"), [(0, 1e-5), (1000, 2e-3)])  # the squares of the second are ± 0.06 each
def test_layer_norm(device, normal, width, biased, mean, bound):
    x, gain, bias = normal(2, 5, width) + mean, normal(width), normal(width) * biased
    y = ops.layer_norm(device.tensor(x), device.tensor(gain), device.tensor(bias) if biased else None, 0.01)
    centred = x - np.float64(x).mean(axis=-1, keepdims=True)
    assert_within(y.numpy(), centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 0.01) * gain + bias, bound)


def test_layer_norm_skips_dead_rows_and_gives_a_row_the_same_bits_anywhere(one_and_three_threads, normal):
    (one, three), x, gain = one_and_three_threads, normal(30, 70), normal(70)
    among = ops.layer_norm(three.tensor(x).with_live(three.tensor([21])), three.tensor(gain), None, 1e-12).numpy()
    assert_same_bits(among[18:21], ops.layer_norm(one.tensor(x[18:21]), one.tensor(gain), None, 1e-12).numpy())
    assert not among[21:].any()


@pytest.mark.parametrize(("activation", "gate", "form"), [("gelu", "gelu_erf", "erf"), ("gelu_tanh", "gelu", "tanh")])
def test_gelu_alone_and_as_a_gate(device, activation, gate, form):
    """The two forms differ by up to 5e-4. There are 40 columns, so that one panel is whole and one is not."""
    x = np.float32([*np.linspace(-9, 9, 1997), 0, -1e4, 1e4]).reshape(-1, 40)
    rows, identity, expected = device.tensor(x), device.tensor(np.eye(40)), GELU[form](np.float64(x))
    bound = 3e-7 * (1 + abs(x))
    assert_within(ops.matmul(rows, identity, activation=activation).numpy(), expected, bound)
    assert_within(ops.swiglu(rows, identity, identity, gating=ops.Gating(gate)).numpy(), expected * x, bound * abs(x))


def test_gelu_comes_after_the_bias_and_keeps_a_nan(device, normal):
    x, w, bias, residual = normal(9, 20), normal(20, 40), normal(40), normal(9, 40)
    x[8, 0] = np.nan
    ends = {"bias": device.tensor(bias), "residual": device.tensor(residual), "scale": 0.5}
    y = ops.matmul(device.tensor(x), device.tensor(w), activation="gelu", **ends).numpy()
    assert_within(y[:8], residual[:8] + GELU["erf"](np.float64(x[:8]) @ w + bias) / 2, 1e-5)
    assert np.isnan(y[8]).all()


CALLS = [
    ("LayerNorm", lambda x, gain, rows: ops.layer_norm(x, gain, None, 1e-5)),
    ("GELU", lambda x, gain, rows: ops.matmul(x, x, activation="gelu")),
    ("GELU", lambda x, gain, rows: ops.matmul(x, x, activation="gelu_tanh")),
    ("GELU", lambda x, gain, rows: ops.swiglu(x, x, x, gating=ops.Gating("gelu_erf"))),
    ("attention in both directions", lambda x, gain, rows: ops.packed_attention(x, x, x, rows, rows, 8, 1.0)),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_a_device_without_them_refuses_by_name(name, call):
    with open_device("numpy") as device, pytest.raises(RingmillError, match=name):
        device.features = frozenset()
        call(device.empty((8, 8)), device.empty((8,)), device.tensor([0] * 8))
