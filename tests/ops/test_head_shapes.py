"""Latent attention and caches of several shapes in one pool, against attention over whole heads in float64."""

from itertools import pairwise

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError
from ringmill.device.arrays import FLOAT16
from ringmill.device.formats import KV_F16, KV_Q8, Q8
from ringmill.ops import PAGE
from support.devices import ArrayMatrix, assert_same_bits, assert_within
from support.oracle import product

pytestmark = pytest.mark.usefixtures("not_on_cuda")
TOKENS, SCALE = 300, 0.1
TABLE = np.arange(TOKENS // PAGE + 2)[::-1]
SLOTS = TABLE[np.arange(TOKENS) // PAGE] * PAGE + np.arange(TOKENS) % PAGE


def write(device, cache, k, v):
    ops.update_cache(cache, *map(device.tensor, (k.reshape(TOKENS, -1), v.reshape(TOKENS, -1), SLOTS)))
    return cache


def attend(device, cache, positions, q, latent_q=None):
    where = map(device.tensor, (positions, [0] * len(positions), TABLE[None]))
    q, latent_q = (a if a is None else device.tensor(a[positions].reshape(len(positions), -1)) for a in (q, latent_q))
    return ops.attention(q, cache, *where, SCALE, latent_q=latent_q).numpy()


def latent_cache(device, k, v, format):
    cache = ops.Pages.allocate(device, len(TABLE), 1, k.shape[1], format, v.shape[1])
    for stale in (cache.key_scales, cache.value_scales) if format.scaled else (cache.keys, cache.values):
        device.write(stale, np.full(stale.shape, np.nan, stale.dtype))
    return write(device, cache, k, v)


# With q8, each of a key's and a value's numbers is off by about 0.6% of their RMS.
@pytest.mark.parametrize(
    ("heads", "dim", "rank", "format", "error"),
    [(3, 6, 20, KV_F16, 1e-5), (20, 64, 160, KV_F16, 1e-5), (5, 16, 64, KV_Q8, 0.03)],
    ids=["odd", "wide", "q8"],
)
def test_a_latent_query_meets_the_values(device, normal, heads, dim, rank, format, error):
    k, v = normal(TOKENS, dim, dtype=FLOAT16), normal(TOKENS, rank, dtype=FLOAT16)
    q, latent_q, positions = normal(TOKENS, heads, dim), normal(TOKENS, heads, rank), [*range(25, 36), 255, 256, 299]
    scores = np.dstack([q, latent_q])[positions].astype(float) @ np.hstack([k, v]).T.astype(float) * SCALE
    weights = np.exp(scores) * (np.arange(TOKENS) <= np.reshape(positions, (-1, 1, 1)))
    expected = (weights / weights.sum(axis=2, keepdims=True) @ v.astype(float)).reshape(len(positions), -1)
    assert_within(attend(device, latent_cache(device, k, v, format), positions, q, latent_q), expected, error)


@pytest.mark.parametrize("format", [KV_F16, KV_Q8], ids=["f16", "q8"])
def test_latent_bits_do_not_depend_on_chunks_or_threads(one_and_three_threads, normal, format):
    k, v, q, latent_q = normal(TOKENS, 16), normal(TOKENS, 48), normal(TOKENS, 5, 16), normal(TOKENS, 5, 48)

    def run(device, cuts):
        cache = latent_cache(device, k, v, format)
        return np.vstack([attend(device, cache, [*range(*cut)], q, latent_q) for cut in pairwise(cuts)])

    one, three = one_and_three_threads
    assert_same_bits(run(three, [230, 231, 255, 256, 257, 260, 300]), run(one, [230, 300]))


def test_keys_and_values_of_different_widths_need_a_latent_query(device, normal):
    with pytest.raises(RingmillError, match="latent_q"):
        attend(device, latent_cache(device, normal(TOKENS, 8), normal(TOKENS, 16), KV_F16), [0], normal(1, 2, 8))


@pytest.mark.parametrize("format", [KV_F16, KV_Q8], ids=["f16", "q8"])
@pytest.mark.parametrize(("count", "dim", "layers"), [(8, 16, 1), (2, 32, 2), (4, 16, 2), (2, 48, 1)])
def test_parts_of_a_cache_act_as_caches_of_their_own(device, normal, format, count, dim, layers):
    shared, positions = ops.Pages.allocate(device, len(TABLE), 2, 64, format, parts=4), [0, 31, 32, 299]
    given, q = normal(layers, 2, TOKENS, count, dim), normal(TOKENS, 2 * count, dim)
    parts = [write(device, shared.part(ops.Heads(count, dim, dim), n), *given[n]) for n in range(layers)]
    for part, (k, v) in zip(parts, given, strict=True):
        alone = write(device, ops.Pages.allocate(device, len(TABLE), count, dim, format), k, v)
        assert_same_bits(attend(device, part, positions, q), attend(device, alone, positions, q))


@pytest.mark.parametrize(("rows", "heads", "depth", "width"), [(1, 5, 24, 40), (3, 1, 16, 70), (37, 4, 1100, 33)])
def test_each_head_meets_its_own_matrix(device, normal, rows, heads, depth, width):
    x, w = normal(rows, heads, depth), normal(heads, depth, width)
    values, bounds = zip(*(product(device, x[:, head], w[head]) for head in range(heads)), strict=True)
    actual = ops.head_matmul(device.tensor(x.reshape(rows, -1)), device.weights(ArrayMatrix(w))).numpy()
    assert_within(actual, np.hstack(values), np.hstack(bounds))


@pytest.mark.parametrize("live", [1, 4, 9])
def test_a_head_has_the_bits_of_a_plain_matmul_whatever_rows_are_live(one_and_three_threads, normal, live):
    (one, three), x, w = one_and_three_threads, normal(16, 3, 64), normal(3, 64, 40)
    alone = [ops.matmul(one.tensor(x[:, h]), one.weights(ArrayMatrix(w[h]), Q8)).numpy() for h in range(3)]
    rows = three.tensor(x.reshape(16, -1)).with_live(three.tensor([live]))
    assert_same_bits(ops.head_matmul(rows, three.weights(ArrayMatrix(w), Q8)).numpy()[:live], np.hstack(alone)[:live])
