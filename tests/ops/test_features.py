"""The arithmetic that only some families need, against NumPy in float64."""

import numpy as np
import pytest

from ringmill import ops
from ringmill.device.arrays import BFLOAT16, FLOAT32

pytestmark = pytest.mark.usefixtures("not_on_cuda")


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-4, atol=1e-4)


def normalised(x):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_each_row_gets_its_own_adapter(device, normal, dtype):
    x, gain, bias, down, up = (
        normal(11, 37),
        normal(37),
        normal(50),
        normal(2, 18, 37, dtype=dtype),
        normal(2, 9, 50, dtype=dtype),
    )
    ranks, bounds, adapters = [[9, 0], [1, 5]], [0, 13, 50], [0, 1, -1, 1, 2, 0, 0, 0, 1, 1, 0]
    expected = np.tile(np.float64(bias), (11, 1))
    for row, part in ((row, part) for row in range(11) for part in (0, 1) if adapters[row] in (0, 1)):
        own, rank, columns = adapters[row], ranks[adapters[row]][part], slice(*bounds[part : part + 2])
        expected[row, columns] += (
            np.float64(down[own, 9 * part :][:rank]) @ (normalised(x[row]) * gain) @ np.float64(up[own, :rank, columns])
        )
    factors, norm = (
        ops.Factors(*map(device.tensor, (down.swapaxes(1, 2), up, ranks, bounds))),
        ops.Norm(device.tensor(gain), 1e-5),
    )
    added = ops.low_rank(device.tensor(x), factors, device.tensor(adapters), norm, device.tensor(bias))
    assert_close(ops.matmul(device.tensor(x), device.tensor(w := normal(37, 50)), bias=added), x @ w + expected)


@pytest.mark.parametrize(
    "gating", [ops.Gating("gelu"), ops.Gating("clamped_silu", 1.7, 3.0)], ids=lambda each: each.activation
)
def test_experts_with_biases_and_other_gates(device, normal, gating):
    x, logits, gate, up, biases = normal(5, 20), normal(5, 4), normal(4, 20, 40), normal(4, 20, 40), normal(2, 4, 40)
    routes = ops.route(device.tensor(logits), 2, over_all=True)
    keywords = {"gate_bias": device.tensor(biases[0]), "up_bias": device.tensor(biases[1]), "gating": gating}
    rows = ops.expert_swiglu(*map(device.tensor, (x, gate, up)), routes, **keywords)
    g, u = (np.float64(x) @ w + bias[:, None] for w, bias in zip((gate, up), biases, strict=True))  # [experts, 5, 40]
    if gating.activation == "gelu":
        each = u * g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)))
    else:
        each = (u.clip(-3, 3) + 1) * np.minimum(g, 3) / (1 + np.exp(-1.7 * np.minimum(g, 3)))
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) * (logits >= np.sort(logits)[:, -2:-1])
    assert_close(ops.moe_combine(rows, routes, device.empty((5, 40))), np.einsum("te,etn->tn", shares, each))


def test_squared_relu_alone_and_in_experts(device, normal):
    x, logits, up, biases = normal(5, 20), normal(5, 4), normal(4, 20, 40), normal(4, 40)
    each = (np.float64(x) @ up + biases[:, None]).clip(0) ** 2  # [experts, 5, 40]
    plain = ops.matmul(device.tensor(x), device.tensor(up[0]), bias=device.tensor(biases[0]), activation="squared_relu")
    assert_close(plain, each[0])
    routes = ops.route(device.tensor(logits), 1)
    rows = ops.expert_squared_relu(device.tensor(x), device.tensor(up), routes, bias=device.tensor(biases))
    assert_close(ops.moe_combine(rows, routes, device.empty((5, 40))), each[logits.argmax(axis=1), range(5)])


def test_each_experts_scale_multiplies_its_shares(device, normal):
    logits, scales = device.tensor(normal(9, 5)), normal(5)
    plain, scaled = ops.route(logits, 2), ops.route(logits, 2, expert_scales=device.tensor(scales))
    assert np.array_equal(scaled.tokens.numpy(), plain.tokens.numpy())
    assert_close(scaled.shares, plain.shares.numpy() * scales.repeat(np.diff(plain.offsets.numpy())))


def test_head_norms_clipping_and_partial_rope(device, normal):
    x, gain, residual, angles = normal(6, 3, 10), normal(10), normal(6, 30), normal(6, 6)
    y = ops.rms_norm(
        device.tensor(x.reshape(6, 30)), device.tensor(gain), 1e-5, heads=3, residual=device.tensor(residual), scale=0.7
    )
    a, b, rest = np.split((0.7 * (normalised(x) * gain + residual.reshape(x.shape))).clip(-1, 1), [3, 6], axis=2)
    cos, sin = angles[:, None, :3], angles[:, None, 3:]
    expected = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(6, 30)
    assert_close(ops.rope(ops.clip(y, 1), device.tensor(angles), 10), expected)


@pytest.mark.parametrize(("low", "high"), [(-0.5, 1.5), (-np.inf, -0.25), (0.0, np.inf)])
def test_clamp_takes_unequal_bounds_and_keeps_a_nan(device, normal, low, high):
    x = normal(3, 37)
    x[1, :3] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(ops.clamp(device.tensor(x), low, high).numpy(), x.clip(low, high))
