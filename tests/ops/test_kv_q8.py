"""The q8 KV cache, against a Hadamard matrix built here and attention in float64."""

from dataclasses import replace

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.formats import KV_Q8
from ringmill.ops import PAGE
from support.devices import assert_same_bits, assert_within

pytestmark = pytest.mark.usefixtures("not_on_cuda")
BLOCKS = {16: 16, 64: 64, 80: 16, 96: 32, 256: 256}  # that a head of each width is rotated in
HEADS, GROUP = 3, 2


def rotation(dim):
    matrix = np.ones((1, 1))
    while len(matrix) < BLOCKS[dim]:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.kron(np.eye(dim // BLOCKS[dim]), matrix)


def filled(device, k, v):
    """Tokens [count, HEADS, dim] in pages that run backwards. The scale of whatever is not written is NaN."""
    count, _, dim = k.shape
    table = np.arange(count // PAGE + 2)[::-1]
    cache = ops.Pages.allocate(device, len(table), HEADS, dim, KV_Q8)
    for scales in (cache.key_scales, cache.value_scales):
        device.write(scales, np.full(scales.shape, np.nan, np.float32))
    slots = table[np.arange(count) // PAGE] * PAGE + np.arange(count) % PAGE
    rows = (np.vstack([each.reshape(count, -1), np.ones((1, HEADS * dim))]) for each in (k, v))
    ops.update_cache(cache, *map(device.tensor, (*rows, [*slots, -1])))
    return cache, table, slots


def stored(cache, slots):
    """The rotated keys and the rotated values, each with its scales."""
    halves = cache.keys.numpy().transpose(0, 3, 1, 2), cache.values.numpy().swapaxes(1, 2)
    for codes, scales in zip(halves, (cache.key_scales, cache.value_scales), strict=True):
        scales = scales.numpy().swapaxes(1, 2).reshape(-1, HEADS, 1).astype(float)
        assert np.isnan(np.delete(scales, slots, axis=0)).all()
        yield codes.reshape(len(scales), HEADS, -1)[slots] * scales[slots], scales[slots]


def attend(device, cache, table, q, positions, window=None):
    where = map(device.tensor, (positions, [0] * len(positions), table[None]))
    return ops.attention(device.tensor(q[positions].reshape(len(positions), -1)), cache, *where, 0.2, window).numpy()


def expected(q, k, v, rounded):
    """With a bound of five deviations, if the query is `rounded` to 13 bits, and the softmax weights to 7 or more."""
    weights, dim = np.exp(q @ k.mT), k.shape[2]
    weights /= weights.sum(axis=2, keepdims=True)
    answer, turn = weights @ v, rotation(dim) / BLOCKS[dim] ** 0.5
    step = abs(q @ turn).max(axis=2, keepdims=True) / 4095
    from_scores = np.square(
        (weights * step * np.linalg.norm(k, axis=2)[:, None])[..., None] * (v[:, None] - answer[:, :, None])
    )
    peaks = abs(v @ turn).max(axis=2)[:, None]
    from_weights = np.square((weights * peaks).max(axis=2, keepdims=True) / 127 / peaks) @ np.square(v)
    return answer.ravel(), 2e-5 + rounded * 5 * np.sqrt((from_scores.sum(axis=2) + from_weights) / 12).ravel()


@pytest.mark.parametrize("dim", BLOCKS)
def test_a_head_is_rotated_and_rounded_to_the_nearest_of_255_levels(device, normal, dim):
    k, v = normal(2, 40, HEADS, dim)
    k[:, :, 3] *= 1e6  # beyond float16
    v[7] = 0
    cache, _, slots = filled(device, k, v)
    for (values, scales), given in zip(stored(cache, slots), (k, v), strict=True):
        rotated = given @ rotation(dim)
        np.testing.assert_allclose(127 * scales, abs(rotated).max(axis=2, keepdims=True), rtol=1e-5, atol=1e-12)
        assert_within(values, rotated, 0.501 * scales)


@pytest.mark.parametrize(("dim", "window"), [(16, None), (64, 70), (80, None), (96, 260), (256, None)])
def test_attention_over_what_is_stored(device, normal, dim, window):
    (k, v), q, positions = normal(2, 290, HEADS, dim), normal(290, HEADS, GROUP, dim), [*range(20, 40), 255, 256, 289]
    cache, table, slots = filled(device, k, v)
    k, v = ((values @ rotation(dim) / BLOCKS[dim]).swapaxes(0, 1) for values, _ in stored(cache, slots))
    for row, position in zip(attend(device, cache, table, q, positions, window), positions, strict=True):
        seen = slice(max(position + 1 - (window or 290), 0), position + 1)
        assert_within(row, *expected(0.2 * q[position], k[:, seen], v[:, seen], device.name != "numpy"))


def test_bits_do_not_depend_on_chunks_or_threads(one_and_three_threads, normal):
    (one, three), (k, v), q = one_and_three_threads, normal(2, 530, HEADS, 64), normal(530, HEADS, GROUP, 64)
    whole = attend(one, *filled(one, k, v)[:2], q, [*range(500, 530)])
    cache, table, _ = filled(three, k, v)
    for rows in ([500], [511, 512, 513], [529]):
        assert_same_bits(attend(three, cache, table, q, rows), whole[np.subtract(rows, 500)])


@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_number_that_is_not_finite_spoils_its_head_from_there_on(device, normal, half, number):
    halves, q = normal(2, 9, HEADS, 80), normal(9, HEADS, GROUP, 80)
    halves[half, 5, 1, 70] = number
    cache, table, _ = filled(device, *halves)
    assert np.isfinite(attend(device, cache, table, q, [4])).all()
    spoilt = np.isnan(attend(device, cache, table, q, [8])).reshape(HEADS, -1)
    assert spoilt.all(axis=1).tolist() == spoilt.any(axis=1).tolist() == [False, True, False]


def test_mistakes():
    with open_device("cpu", 1) as device:
        with pytest.raises(RingmillError, match=r"multiple of 16, not 24; use f16 \(--kv-cache\)"):
            ops.Pages.allocate(device, 1, 1, 24, KV_Q8)
        cache, row = ops.Pages.allocate(device, 1, 1, 16, KV_Q8), device.empty((1, 16))
        for missing in (["key_scales"], ["key_scales", "value_scales"]):
            with pytest.raises(RingmillError, match="update_cache: key"):
                ops.update_cache(replace(cache, **dict.fromkeys(missing)), row, row, device.tensor([0]))
