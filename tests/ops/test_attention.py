from itertools import pairwise

import numpy as np
import pytest

from ringmill import ops
from ringmill.device.arrays import FLOAT16
from ringmill.ops import PAGE
from support.devices import assert_same_bits, assert_within
from support.oracle import ROUNDING

EDGES = [0, 1, 30, 31, 32, 33, 63, 64, 254, 255, 256, 257, 511, 512, 513, 599]  # of pages, and of 256-token spans


def stale_cache(device, pages, kv_heads, dim):
    cache = ops.Pages.allocate(device, pages, kv_heads, dim)
    for tensor in (cache.keys, cache.values):
        device.write(tensor, np.full(tensor.shape, np.nan, FLOAT16))
    return cache


class Users:
    """Random conversations, in shuffled pages of a cache that holds NaN wherever they have not written."""

    def __init__(self, device, lengths, kv_heads=2, group=3, dim=12, window=None, scale=0.3):
        rng, most = np.random.default_rng(0), max(lengths) // PAGE + 2
        self.device, self.window, self.scale = device, window, scale
        self.q = rng.standard_normal((len(lengths), max(lengths), kv_heads, group, dim), np.float32)
        self.k, self.v = rng.standard_normal((2, len(lengths), max(lengths), kv_heads, dim)).astype(FLOAT16)
        self.table = rng.permutation(len(lengths) * most).reshape(len(lengths), most)
        self.cache = stale_cache(device, self.table.size, kv_heads, dim)

    def append(self, rows):
        users, positions = np.transpose(rows)
        slots = self.table[users, positions // PAGE] * PAGE + positions % PAGE
        k, v = (self.device.tensor(a[users, positions].reshape(len(rows), -1)) for a in (self.k, self.v))
        ops.update_cache(self.cache, k, v, self.device.tensor(slots))
        return self

    def attend(self, rows):
        users, positions = np.transpose(rows)
        q = self.device.tensor(self.q[users, positions].reshape(len(rows), -1), shards=2, pad=np.nan)
        where = map(self.device.tensor, (positions, users, self.table))
        return ops.attention(q, self.cache, *where, self.scale, self.window).numpy()

    def check(self, rows):
        values, bounds = zip(*(self.expected(*row) for row in rows), strict=True)
        assert_within(self.attend(rows), np.array(values), np.array(bounds))

    def expected(self, user, position):
        seen = slice(max(position + 1 - (self.window or position + 1), 0), position + 1)
        q = self.q[user, position].astype(float) * self.scale  # [kv_heads, group, dim]
        k, v = (a[user, seen].astype(float).transpose(1, 0, 2) for a in (self.k, self.v))  # [kv_heads, seen, dim]
        scores = q @ k.mT
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        # A score's absolute error is its weight's relative error. The exponentials and the sum over positions add
        # theirs, and all of it comes once above the division and once below.
        _, count, dim = k.shape
        roundings = 2 * ((dim + 4) * (np.abs(q) @ np.abs(k).mT).max(axis=2, keepdims=True) + count + 16)
        return (weights @ v).ravel(), (roundings * ROUNDING * (weights @ np.abs(v))).ravel()


def span(start, stop, user=0):
    return [(user, position) for position in range(start, stop)]


@pytest.mark.parametrize(("kv_heads", "dim"), [(1, 12), (3, 64), (2, 130)])
def test_update_cache_writes_its_slots_and_no_others(device, normal, kv_heads, dim):
    slots = [70, -1, 0, 31, 32, 95, 96, 33, -1, 5]
    k, v = normal(2, len(slots), kv_heads * dim)
    cache = stale_cache(device, 3, kv_heads, dim)
    ops.update_cache(cache, *map(device.tensor, (k, v, slots)))
    for rows, stored in [(k, cache.keys.numpy().transpose(0, 3, 1, 2)), (v, cache.values.numpy().swapaxes(1, 2))]:
        expected = np.full((3 * PAGE, kv_heads * dim), np.nan, FLOAT16)
        for slot, row in zip(slots, rows, strict=True):
            if 0 <= slot < 3 * PAGE:
                expected[slot] = row
        assert_same_bits(stored.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("kv_heads", "group", "dim"), [(1, 1, 2), (2, 3, 12), (3, 1, 64), (2, 4, 80), (1, 8, 128), (1, 71, 16)]
)
def test_head_shapes(device, kv_heads, group, dim):
    users = Users(device, [270], kv_heads, group, dim).append(span(0, 270))
    users.check(span(0, 50))
    users.check(span(269, 270))


@pytest.mark.parametrize("window", [None, 1, 31, 32, 33, 256, 300, 5000])
def test_decode_at_every_edge(device, window):
    users = Users(device, [600], window=window)
    for written, position in pairwise([-1, *EDGES]):
        users.append(span(written + 1, position + 1)).check([(0, position)])


@pytest.mark.parametrize("window", [None, 1, 7, 40, 260])
@pytest.mark.parametrize(("start", "stop"), [(0, 300), (250, 261), (500, 530)])
def test_prefill(device, window, start, stop):
    Users(device, [stop], window=window).append(span(0, stop)).check(span(start, stop))


@pytest.mark.parametrize("window", [None, 50])
def test_several_users_mix_prefill_and_decode(device, window):
    lengths = [300, 1, 41, 42, 530]
    users = Users(device, lengths, window=window)
    for user, length in enumerate(lengths):
        users.append(span(0, length, user))
    # User 3's position follows on from user 2's, and user 4's rows skip and go backwards.
    users.check([(0, 299), *span(20, 41, 2), (3, 41), (1, 0), (4, 529), (4, 100), (4, 102)])


def test_scores_far_beyond_the_exponentials_range(device):
    Users(device, [530], scale=40).append(span(0, 530)).check([*span(0, 4), *span(520, 530)])


@pytest.mark.parametrize(("group", "dim", "window"), [(3, 12, None), (1, 64, None), (2, 40, 100), (3, 12, 290)])
def test_bits_do_not_depend_on_chunks_or_threads(one_and_three_threads, group, dim, window):
    def run(device, cuts):
        users = Users(device, [530], 1, group, dim, window)
        return np.vstack([users.append(span(*cut)).attend(span(*cut)) for cut in pairwise(cuts)])

    one, three = one_and_three_threads
    whole = run(one, [0, 530])
    one_by_one = [*range(36), *range(250, 262), *range(508, 531)]
    for cuts in ([0, 530], [*range(0, 530, 37), 530], one_by_one):
        assert_same_bits(run(three, cuts), whole)


def test_bits_do_not_depend_on_other_users(one_and_three_threads):
    one, three = (Users(device, [300] * 14) for device in one_and_three_threads)
    for user in range(14):
        one.append(span(0, 300, user))
        three.append(span(0, 300, user))
    rows = [(user, 299 - 20 * user) for user in range(14)]
    alone = np.vstack([one.attend([row]) for row in rows])
    for count in (3, 14):  # few enough that their spans are shared out, and too many
        assert_same_bits(three.attend(rows[:count]), alone[:count])


@pytest.mark.parametrize("window", [None, 1100])
def test_a_context_of_more_spans_than_a_gpu_has_parts(one_and_three_threads, window):
    users = Users(one_and_three_threads[1], [1300], 1, window=window)
    pages = np.argsort(users.table[0])
    for cache, rows, axes in [(users.cache.keys, users.k, (0, 2, 3, 1)), (users.cache.values, users.v, (0, 2, 1, 3))]:
        whole = np.pad(rows[0], [(0, len(pages) * PAGE - 1300), (0, 0), (0, 0)], constant_values=np.nan)
        users.device.write(cache, whole.reshape(len(pages), PAGE, 1, -1).transpose(axes)[pages])
    users.check(span(1214, 1218))
    assert_same_bits(users.attend(span(1214, 1218))[2:3], users.attend(span(1216, 1217)))


@pytest.mark.parametrize("poisoned", [250, 255, 256, 259])
def test_a_nan_reaches_no_earlier_token_of_the_step(device, not_on_cuda, poisoned):
    users, rows = Users(device, [262]), [(0, position) for position in range(262)]
    clean = users.append(rows).attend(rows[248:])
    users.k[0, poisoned, 0, 3] = users.v[0, poisoned, :, 5] = np.nan
    mixed = users.append(rows).attend(rows[248:])
    assert_same_bits(mixed[: poisoned - 248], clean[: poisoned - 248])
    assert np.isnan(mixed[poisoned - 248 :]).any(axis=1).all()
