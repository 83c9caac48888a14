"""Weights that a file has quantised, against the gguf package's dequantiser and NumPy in float64."""

from dataclasses import dataclass

import gguf
import numpy as np
import pytest
import torch

from ringmill import ops
from ringmill.device.formats import FP8, GROUPED, Indexed
from ringmill.models.sources.gguf.blocks import UNPACK
from support.devices import assert_same_bits, assert_within
from support.gguf_files import random_blocks

pytestmark = pytest.mark.usefixtures("not_on_cuda")


@dataclass
class Records:
    rows: np.ndarray
    inputs: int
    experts: int = 0

    def __post_init__(self):
        self.outputs, self.dtype = len(self.rows), self.rows.dtype

    def read(self, expert, start, stop):
        return self.rows[start:stop]


def made(rng, kind, outputs, inputs):
    """Records, and the values that they stand for, [inputs, outputs]."""
    format = GROUPED[kind]
    if kind in UNPACK:
        data = random_blocks(rng, kind, outputs, inputs)
        rows = format.records(**UNPACK[kind](data.reshape(outputs, inputs // format.block, -1)))
        return rows, gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).T.astype(np.float64)
    shape = outputs, inputs // format.block
    if format in FP8:  # every code but the two NaNs
        d, codes = np.float32(rng.random((*shape, 1))), rng.integers(0, 254, (*shape, format.block), np.uint8)
        codes += codes > 126
        levels = torch.tensor(codes).view(torch.float8_e4m3fn).double().numpy()
        return format.records(d=d, codes=codes), (d * levels).reshape(outputs, inputs).T
    count = 2 ** int(kind[3])
    d, zero, codes = (
        np.float32(rng.random((*shape, 1))),
        rng.integers(0, count, (*shape, 1)),
        rng.integers(0, count, (*shape, format.block)),
    )
    return format.records(d=d, zero=zero, codes=codes), (d * (codes - zero)).reshape(outputs, inputs).T


def loaded(device, kind, rows):
    return device.weights(Records(rows, rows.shape[1] * GROUPED[kind].block), format=GROUPED[kind])


def whole_numbers(rng, rows, inputs):
    """Activations that 8 bits hold exactly, so that nothing but float32's rounding is left. Neighbours cancel."""
    x = rng.integers(-63, 64, (rows, inputs)).astype(np.float32)
    x[:, ::8], x[:, 1::8] = 127, -127
    return x * 2.0 ** rng.integers(-3, 3, (rows, inputs // 32)).repeat(32, axis=1).astype(np.float32)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "int4_128", "IQ2_S", "NVFP4", "FP8_64"])
def test_a_k_of_several_sections(one_and_three_threads, rng, kind):
    (records, values), x = made(rng, kind, 40, 2304), whole_numbers(rng, 2, 2304)
    one, three = (ops.matmul(d.tensor(x), loaded(d, kind, records)).numpy() for d in one_and_three_threads)
    assert_within(one, x @ values, 1e-5 * abs(x) @ abs(values))
    assert_same_bits(three, one)


@pytest.mark.parametrize("kind", UNPACK)
def test_the_values_are_the_files_own_in_about_its_bytes(rng, kind):
    rows, expected = made(rng, kind, 5, 512)
    np.testing.assert_array_equal(GROUPED[kind].values(rows), expected.T)
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    most = 1.1 if isinstance(GROUPED[kind], Indexed) else 1.04
    assert GROUPED[kind].nbytes(512, 5) <= most * (5 * 512 // block * size)


@pytest.mark.parametrize("kind", GROUPED)
def test_matmul_and_embedding(device, rng, kind):
    inputs = 512 + GROUPED[kind].block  # a chunk and a bit
    rows, values = made(rng, kind, 70, inputs)
    w = loaded(device, kind, rows)
    largest = (
        np.abs(values).reshape(-1, 32, 70).max(axis=1).repeat(32, axis=0)
    )  # an offset is added apart from its codes
    for count in (1, 2, 3, 11):
        x = whole_numbers(rng, count, inputs)
        assert_within(ops.matmul(device.tensor(x), w).numpy(), x @ values, 2**-20 * np.abs(x) @ largest)
    assert_within(
        ops.embedding(device.tensor([69, 0, 33]), w).numpy(), values.T[[69, 0, 33]], 2**-21 * largest.T[[69, 0, 33]]
    )


def test_every_fp8_code_is_decoded_exactly(device):
    """Output n has code n at input n % 64, so subnormals are not hidden beside larger weights."""
    codes, at = np.zeros((256, 1, 64), np.uint8), np.arange(256)
    codes[at, 0, at % 64] = at
    w = loaded(device, "FP8_64", GROUPED["FP8_64"].records(d=np.float32(3), codes=codes))
    expected = 3 * torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    for rows in (1, 19):
        np.testing.assert_array_equal(
            ops.matmul(device.tensor(np.ones((rows, 64), np.float32)), w).numpy()[-1], expected
        )
    np.testing.assert_array_equal(ops.embedding(device.tensor(at), w).numpy()[at, at % 64], expected)


def test_nvfp4_has_a_second_scale_for_each_output(device, rng):
    (rows, values), x = made(rng, "NVFP4", 70, 1088), whole_numbers(rng, 3, 1088)
    rows["d"] = second = np.float32(rng.random((70, 1, 1)))
    w, values = loaded(device, "NVFP4", rows), values * second.ravel()
    assert_within(ops.matmul(device.tensor(x), w).numpy(), x @ values, 2**-20 * abs(x) @ abs(values))
    assert_within(ops.embedding(device.tensor([69, 0]), w).numpy(), values.T[[69, 0]], 2**-23 * abs(values.T[[69, 0]]))


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0", "Q6_K", "IQ4_NL", "MXFP4"])
def test_the_largest_sums_do_not_overflow(device, rng, kind):
    rows, _ = made(rng, kind, 2, 256)
    rows["codes"] = np.array([7 if kind == "MXFP4" else 0, rows["codes"].max()])[:, None, None]
    values, x = GROUPED[kind].values(rows).T.astype(np.float64), np.float32([[3], [-3]]) * np.ones(256, np.float32)
    assert_within(
        ops.matmul(device.tensor(x), loaded(device, kind, rows)).numpy(), x @ values, np.abs(x) @ np.abs(values) / 126
    )


@pytest.mark.parametrize("kind", [kind for kind, format in GROUPED.items() if isinstance(format, Indexed)])
def test_blocks_of_one_repeated_entry_do_not_overflow(device, rng, kind):
    rows, _ = made(rng, kind, 512, 256)
    rows["codes"] = rows["codes"][..., :1]
    if "signs" in rows.dtype.names:
        rows["signs"] = 0
    values, x = GROUPED[kind].values(rows).T.astype(np.float64), np.float32([[3], [-3]]) * np.ones(256, np.float32)
    y = ops.matmul(device.tensor(x), loaded(device, kind, rows)).numpy()
    assert_within(y, x @ values, np.abs(x) @ np.abs(values) / 126)


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "Q6_K"])
def test_rounding_the_activations_costs_no_more_than_in_blocks_of_32(device, rng, kind):
    """That is how llama.cpp rounds them at its finest."""
    rows, values = made(rng, kind, 64, 1024)
    x = np.float32(rng.standard_t(2, (16, 1024)))
    theirs = gguf.dequantize(gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0) @ values
    ours = ops.matmul(device.tensor(x), loaded(device, kind, rows)).numpy()
    assert np.linalg.norm(ours - x @ values) < 1.02 * np.linalg.norm(theirs - x @ values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_zeros_stay_zero_and_a_bad_activation_spoils_only_its_row(device, rng, bad):
    x = np.zeros((2, 256), np.float32)
    x[1, 77] = bad
    for kind in ("Q4_K", "Q8_0"):
        y = ops.matmul(device.tensor(x), loaded(device, kind, made(rng, kind, 8, 256)[0])).numpy()
        assert not y[0].any() and not np.isfinite(y[1]).any()


def test_gate_and_up_in_different_formats_with_reordered_inputs(device, rng):
    (gate, gates), (up, ups) = made(rng, "Q8_0", 40, 256), made(rng, "Q6_K", 40, 256)
    x, order = whole_numbers(rng, 5, 256) / 1024, rng.permutation(256)
    weights = loaded(device, "Q8_0", gate), loaded(device, "Q6_K", up)
    y = ops.swiglu(device.tensor(x[:, np.argsort(order)]), *weights, order=device.tensor(order)).numpy()
    np.testing.assert_allclose(y, x @ gates / (1 + np.exp(-x @ gates)) * (x @ ups), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "kind", ["Q4_K", "Q6_K", "IQ4_XS", "IQ1_M", "IQ2_XS", "IQ3_XXS", "IQ3_S", "NVFP4", "FP8_32", "FP8_128"]
)
def test_a_rows_bits_depend_on_no_other_row_and_no_thread(one_and_three_threads, rng, normal, kind):
    (rows, _), x, (one, three) = made(rng, kind, 100, 768), normal(21, 768), one_and_three_threads
    alone, together = loaded(one, kind, rows), ops.matmul(three.tensor(x), loaded(three, kind, rows)).numpy()
    for count in (1, 2, 4):
        assert_same_bits(ops.matmul(one.tensor(x[-count:]), alone).numpy(), together[-count:])


def test_an_order_that_moves_whole_runs_of_inputs(device, rng):
    """Among the runs are one with two inputs swapped in its middle, and one that is cut short by the row's end."""
    order = np.r_[np.arange(128).reshape(4, 32)[[2, 0, 3, 1]].ravel(), 136:144, 128:136]
    order[[40, 41]] = order[[41, 40]]
    x, w = np.float32(rng.integers(-99, 99, (3, 144))), np.float32(rng.integers(-9, 9, (144, 40)))  # sums are exact
    y = ops.matmul(device.tensor(x), device.tensor(w), order=device.tensor(order)).numpy()
    assert np.array_equal(y, x[:, order] @ w)
