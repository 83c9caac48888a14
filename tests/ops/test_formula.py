"""Reductions, broadcasts and elementwise functions, alone and fused."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringmill import ops
from ringmill.device import RingmillError
from ringmill.device.arrays import FLOAT32, FLOATS
from support.devices import assert_same_bits, assert_within
from support.oracle import ROUNDING


def layer_norm(x, gain, bias, eps=1e-5):
    centred = ops.subtract(x, ops.broadcast(ops.reduce(x, -1, "mean"), x.shape))
    variance = ops.reduce(ops.multiply(centred, centred), -1, "mean")
    scaled = ops.divide(centred, ops.broadcast(ops.sqrt(ops.add(variance, eps)), x.shape))
    return ops.add(ops.multiply(scaled, gain), bias)


def replayed(device, function):
    """The kernels' codes and the results. It replays twice, so that a trace which spoils its own inputs shows."""
    workload = device.capture(function)
    trace = device.compile(workload)
    trace.replay()
    trace.replay()
    return [op.code for op in workload.ops], [tensor.numpy() for tensor in workload.outputs]


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("shape", [(1,), (2500,), (3, 17), (2, 1, 33), (2, 3, 2, 2, 5)], ids=str)
def test_reduce_along_every_axis(device, normal, kind, shape):
    x = normal(*shape) + {"max": -9, "min": 9}.get(kind, 0)  # so that a lane of zeros would win
    for axis in range(-1, len(shape)):
        reduced = ops.reduce(device.tensor(x, shards=3, pad=np.nan), axis, kind).numpy()
        expected, size = (getattr(np, kind)(a.astype(float), axis, keepdims=True) for a in (x, np.abs(x)))
        assert_within(reduced, expected, (shape[axis] + 1) * ROUNDING * size * (kind in ("sum", "mean")))


def test_a_long_sum_does_not_drift(device):
    total = ops.reduce(device.tensor(np.full(1 << 18, 0.1, FLOAT32))).numpy()
    assert total[0] == pytest.approx(0.1 * (1 << 18), rel=256 * ROUNDING)


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
def test_nan_spreads_through_its_own_row_only(device, kind):
    x = np.ones((3, 40))
    x[0, 0] = x[2, 39] = np.nan
    assert np.isnan(ops.reduce(device.tensor(x), kind=kind).numpy()).ravel().tolist() == [True, False, True]


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_is_rounded_once_and_broadcasts(device, normal, name, dtype):
    a = normal(2, 3, 37)
    for b in (normal(2, 3, 37, dtype=dtype), normal(37, dtype=dtype), normal(2, 1, 1, dtype=dtype), 0.3):
        other = b if isinstance(b, float) else device.tensor(b)
        for order in (slice(None), slice(None, None, -1)):
            result = getattr(ops, name)(*[device.tensor(a, shards=2, pad=np.nan), other][order])
            assert_same_bits(result.numpy(), getattr(np, name)(*[a, np.asarray(b, FLOAT32)][order]))


def test_sqrt_and_exp_over_their_whole_range(device):
    x = np.float32([*np.linspace(-87, 88.7, 501), 0])
    # The exponential has 4 roundings, and may be squared. Its argument may be rounded on the way to a power of two.
    assert_within(
        ops.exp(device.tensor(x)).numpy(), exact := np.exp(x.astype(float)), (9 + np.abs(x)) * ROUNDING * exact
    )
    assert_same_bits(ops.sqrt(device.tensor(np.abs(x))).numpy(), np.sqrt(np.abs(x)))
    edges = device.tensor([-np.inf, -200, 89, np.inf, np.nan])
    np.testing.assert_array_equal(ops.exp(edges).numpy(), [0, 0, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(ops.sqrt(edges[:2]).numpy(), [np.nan, np.nan])


def test_views_are_read_in_place(device, normal):
    x = normal(6, 5, 40)
    view, expected = device.tensor(x)[1:5, :, 3:22].permute(2, 0, 1), x[1:5, :, 3:22].transpose(2, 0, 1)
    assert_same_bits(ops.multiply(view, view).numpy(), np.ascontiguousarray(expected * expected))
    assert ops.add(view[:0], 1).numpy().shape == (0, 4, 5)


def test_a_broadcast_is_a_view(device, normal):
    x = device.tensor(values := normal(3, 1))
    wide = ops.broadcast(x, (2, 3, 50))
    assert wide.storage is x.storage
    np.testing.assert_array_equal(wide.numpy(), np.broadcast_to(values, (2, 3, 50)))
    np.testing.assert_allclose(ops.reduce(wide).numpy()[0], 50 * values, rtol=50 * ROUNDING)


def test_a_mean_divided_and_broadcast_back_is_one_kernel_that_writes_one_number_per_row(device, normal):
    x = device.tensor(values := normal(2, 64, 768), shards=24, pad=np.nan)
    workload = device.capture(lambda: [ops.broadcast(ops.divide(ops.reduce(x, -1, "mean"), 4), x.shape)])
    device.compile(workload).replay()
    [op], [result] = workload.ops, workload.outputs
    assert (op.code, [t.shape for t in op.tensors.values()]) == ("MeanDivide", [(2, 64, 768), (2, 64, 1)])
    assert result.storage.nbytes == 2 * 64 * 4
    expected = np.broadcast_to(values.astype(float).mean(-1, keepdims=True) / 4, x.shape)
    assert_within(result.numpy(), expected, 768 * ROUNDING)


def test_layer_norm_is_one_kernel_and_matches_torch(device, normal):
    arrays = normal(2, 64, 768) + 3, normal(768), normal(768)
    tensors = [device.tensor(a, shards=24, pad=np.nan) for a in arrays]
    workload = device.capture(lambda: [layer_norm(*tensors)])
    device.compile(workload).replay()
    [op], [result] = workload.ops, workload.outputs
    assert [name for name in op.tensors if name.endswith("out")] == [f"{len(op.terms) - 1}.out"]
    x, gain, bias = (torch.from_numpy(a).double() for a in arrays)
    np.testing.assert_allclose(result.numpy(), torch.nn.functional.layer_norm(x, [768], gain, bias), atol=2e-5)
    assert_same_bits(result.numpy(), layer_norm(*tensors).numpy())


def test_rms_norm_from_these_ops_is_one_kernel(device, normal):
    x, gain = device.tensor(normal(5, 300)), device.tensor(normal(300))

    def norm():
        root = ops.sqrt(ops.add(ops.reduce(ops.multiply(x, x), kind="mean"), 1e-5))
        return [ops.multiply(ops.divide(x, ops.broadcast(root, x.shape)), gain)]

    codes, [result] = replayed(device, norm)
    assert len(codes) == 1
    np.testing.assert_allclose(result, ops.rms_norm(x, gain, 1e-5).numpy(), rtol=300 * ROUNDING)


def test_a_reduced_value_with_a_second_user(device, normal):
    x, w = device.tensor(normal(7, 50)), device.tensor(normal(1, 9))

    def forward():
        mean, peak = ops.reduce(x, kind="mean"), ops.reduce(x, kind="max")
        centred = ops.subtract(x, ops.broadcast(ops.divide(mean, peak), x.shape))
        return centred, peak, ops.matmul(mean, w)

    codes, results = replayed(device, forward)
    assert codes == ["MeanMaxDivideSubtract", "Matmul"]
    for result, eager in zip(results, forward(), strict=True):
        assert_same_bits(result, eager.numpy())


STEPS = st.tuples(
    st.sampled_from(["add", "subtract", "mean", "max", "turn", "first", "spread"]), *[st.integers(0, 9)] * 2
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=st.lists(STEPS, min_size=2, max_size=8))
def test_fusing_never_changes_a_bit(device, steps):
    """All axes are as long, so a value that is turned, sliced or reduced across still fits where it must not fuse."""
    x = device.tensor(np.random.default_rng(0).standard_normal((3, 3, 3)))

    def forward():
        values = [x]
        for name, first, second in steps:
            a, b = values[-1 - first % min(len(values), 3)], values[second % len(values)]
            views = {"turn": a.permute(0, 2, 1), "first": a[:, :1], "spread": ops.broadcast(a, x.shape)}
            if name in ("mean", "max"):
                values.append(ops.reduce(a, second % 3, name))
            else:
                values.append(views.get(name) or getattr(ops, name)(a, b))
        return values[::-3]

    for result, eager in zip(replayed(device, forward)[1], forward(), strict=True):
        assert_same_bits(result, eager.numpy())


def test_a_value_that_was_fused_away_says_so(device):
    x, inner = device.tensor([1.0]), []
    device.capture(lambda: [ops.add(inner.append(ops.add(x, 1)) or inner[0], 1)])
    for use in (inner[0].numpy, lambda: ops.add(inner[0], 1)):
        with pytest.raises(RingmillError, match="return it from the captured function"):
            use()
