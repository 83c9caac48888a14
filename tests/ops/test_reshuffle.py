import numpy as np
import pytest
import torch

from ringmill import ops
from ringmill.device.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INT32
from support.devices import assert_same_bits

COMBINE = {"sum": np.add, "max": np.maximum, "prod": np.multiply, "replace": lambda old, new: new}
INDEX = [3, 0, 3, -1, 6, 7, 3, 2**31 - 1, 0, -(2**31), 5]  # into 7 rows: duplicates, masks, and rows that stay


def expected(source, index, into, reduce, scale=None):
    """One float64 operation, rounded to float32, is that float32 operation. So there is no tolerance."""
    into = into.copy()
    for i, row in enumerate(index):
        if 0 <= row < len(into):
            new = np.float32(source[i].astype(float) * (1 if scale is None else float(scale[i])))
            into[row] = np.float32(COMBINE[reduce](into[row].astype(float), new.astype(float)))
    return into


def convert(device, values, dtype):
    into = device.empty((1, len(values)), dtype)
    return ops.reshuffle(device.tensor(values[None]), device.tensor([0]), into, "replace").numpy()[0]


def assert_same_numbers(actual, wanted):
    """The same bits, except that one NaN is as good as another."""
    is_nan = np.isnan(wanted.astype(FLOAT32))
    np.testing.assert_array_equal(np.isnan(actual.astype(FLOAT32)), is_nan)
    assert_same_bits(actual[~is_nan], wanted[~is_nan])


@pytest.mark.parametrize("reduce", COMBINE)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("scaled", [False, True])
def test_reductions(device, normal, reduce, axis, scaled):
    for width in (1, 15, 16, 128, 129, 300):  # the last is wide enough to be shared between workers
        source, into, scale = normal(len(INDEX), width), normal(7, width), normal(len(INDEX)) if scaled else None
        rows, target = (device.tensor(a.T if axis else a, shards=2, pad=np.nan) for a in (source, into))
        factors = device.tensor(scale) if scaled else None
        assert ops.reshuffle(rows, device.tensor(INDEX), target, reduce, axis, factors) is target
        assert_same_bits(target.numpy().T if axis else target.numpy(), expected(source, INDEX, into, reduce, scale))


@pytest.mark.parametrize("source_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("into_dtype", FLOATS, ids=str)
def test_dtypes(device, normal, source_dtype, into_dtype):
    source, into = normal(len(INDEX), 37, dtype=source_dtype), normal(7, 37, dtype=into_dtype)
    for reduce in COMBINE:
        result = ops.reshuffle(device.tensor(source), device.tensor(INDEX), device.tensor(into), reduce)
        assert_same_bits(result.numpy(), expected(source, INDEX, into, reduce))


@pytest.mark.parametrize("row_shape", [(), (2, 3, 5), (0,)], ids=str)
def test_rows_of_any_shape(device, normal, row_shape):
    source, into = normal(len(INDEX), *row_shape), normal(7, *row_shape)
    result = ops.reshuffle(*map(device.tensor, (source, INDEX, into)))
    assert_same_bits(result.numpy(), expected(source, INDEX, into, "sum"))


def test_no_rows_change_nothing(device, normal):
    into = normal(7, 5)
    assert_same_bits(ops.reshuffle(*map(device.tensor, (normal(0, 5), np.zeros(0, INT32), into))).numpy(), into)


def test_many_duplicates_meet_in_order(device, rng, normal):
    source, index, into = normal(400, 520), rng.integers(0, 3, 400), normal(3, 520)
    result = ops.reshuffle(*map(device.tensor, (source, index, into)))
    assert_same_bits(result.numpy(), expected(source, index, into, "sum"))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nothing_around_a_view_is_written(device, normal, dtype):
    source, whole = normal(len(INDEX), 21), normal(9, 40, dtype=dtype)
    target = device.tensor(whole)
    ops.reshuffle(device.tensor(source), device.tensor(INDEX), target[1:8, 3:24])
    whole[1:8, 3:24] = expected(source, INDEX, whole[1:8, 3:24], "sum")
    assert_same_bits(target.numpy(), whole)


@pytest.mark.parametrize("reduce", COMBINE)
def test_nan_spreads_unless_it_is_masked_or_replaced(device, reduce):
    source, index, into = np.float32([np.nan, 1, 2, np.nan]), [0, 0, 1, -1], np.float32([3, np.nan, 4])
    result = ops.reshuffle(*map(device.tensor, (source, index, into)), reduce)
    np.testing.assert_array_equal(result.numpy(), [1, 2, 4] if reduce == "replace" else [np.nan, np.nan, 4])


def test_float16_saturates(device):
    values = np.float32([65504, 65520, 1e30, np.inf, -65520, -np.inf, np.nan])
    np.testing.assert_array_equal(convert(device, values, FLOAT16), [*[65504] * 4, -65504, -65504, np.nan])
    total = ops.reshuffle(device.tensor([6e4]), device.tensor([0]), device.tensor(np.float16([6e4])))
    assert total.numpy() == 65504


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_16_bit_number_widens_exactly(device, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_same_numbers(convert(device, values, FLOAT32), values.astype(FLOAT32))


@pytest.mark.parametrize(("dtype", "finite"), [(FLOAT16, 0x7C00), (BFLOAT16, 0x7F80)], ids=["float16", "bfloat16"])
def test_rounding_to_16_bits_at_and_around_every_tie(device, dtype, finite):
    exact = np.arange(finite, dtype=np.uint16).view(dtype).astype(float)
    ties = np.float32((exact[:-1] + exact[1:]) / 2)
    nans = np.uint32([0x7F800001, 0x7FFFFFFF]).view(FLOAT32)  # careless rounding makes these infinity and zero
    values = np.concatenate([np.float32(exact), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), nans])
    values = np.concatenate([values, -values])
    with np.errstate(invalid="ignore"):
        assert_same_numbers(convert(device, values, dtype), values.astype(dtype))


def test_pick_rows(device, normal):
    x, live = normal(5, 20), device.tensor([2])
    picked = ops.pick_rows(device.tensor(x), device.tensor([-1, 1, -1, -1, 0]), 3, live)
    assert (picked.shape, picked.live) == ((3, 20), live)
    assert_same_bits(picked.numpy()[:2], x[[4, 1]])


@pytest.mark.parametrize("reduce", COMBINE)
@pytest.mark.parametrize(("width", "rows"), [(1, 2), (37, 50), (200, 7), (1013, 1), (1013, 50)])
def test_enough_rows_to_go_whole(device, rng, normal, reduce, width, rows):
    """The widest are enough work to be shared out by target."""
    source, index, into = 1 + normal(520, width) / 9, rng.integers(-2, rows + 2, 520), normal(rows, width)
    result = ops.reshuffle(*map(device.tensor, (source, index, into)), reduce)
    assert_same_bits(result.numpy(), expected(source, index, into, reduce))


@pytest.mark.parametrize("shape", [(1,), (40,), (2, 3, 9)], ids=str)
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_embedding_backward_matches_autograd(device, rng, normal, shape, dtype):
    ids, grad, table = rng.integers(0, 11, shape), normal(*shape, 70, dtype=dtype), torch.zeros(13, 70).requires_grad_()
    torch.nn.functional.embedding(torch.from_numpy(ids), table).backward(torch.from_numpy(grad.astype(FLOAT32)))
    result = ops.embedding_backward(device.tensor(grad, shards=2, pad=np.nan), device.tensor(ids), 13)
    assert_same_bits(result.numpy(), table.grad.numpy())


def test_embedding_backward_starts_from_zero_in_each_replay_and_masks_padding(device):
    grad, ids = device.tensor([[1.0], [2.0], [np.nan]]), device.empty((3,), INT32)
    workload = device.capture(lambda ids: [ops.embedding_backward(grad, ids, 2)], ids)
    trace = device.compile(workload)
    for given, wanted in [([0, 0, -100], [[3], [0]]), ([1, 0, 2], [[2], [1]])]:
        trace.replay(np.int32(given))
        assert workload.outputs[0].numpy().tolist() == wanted


def test_the_kv_cache_stores_nan_for_what_float16_cannot_hold(device):
    row, cache = np.float32([[65504, -65504, 65505, -1e30, np.inf, 1]]), ops.Pages.allocate(device, 1, 1, 6)
    ops.update_cache(cache, device.tensor(row), device.tensor(-row), device.tensor([0]))
    expected = np.float16([65504, -65504, np.nan, np.nan, np.nan, 1])
    np.testing.assert_array_equal(cache.keys.numpy()[0, 0, :, 0], expected)
    np.testing.assert_array_equal(cache.values.numpy()[0, 0, 0], -expected)
