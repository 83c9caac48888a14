"""Rows past the live count only fill a bucket: they are not computed, and change nothing."""

import numpy as np
import pytest

from ringmill import ops
from support.devices import assert_within

ROWS, WIDTH = 11, 8


def attention(device, x, ids, w):
    cache = ops.Pages.allocate(device, 1, 1, WIDTH)
    ops.update_cache(cache, x, x, ids)
    return ops.attention(x, cache, ids, ids, device.tensor([[0]] * ROWS), 1.0)


def experts(device, x, ids, w):
    routes = ops.route(x[:, :2], 2)
    answers = ops.expert_matmul(ops.expert_swiglu(x, w, w, routes), w, routes)
    return ops.moe_combine(answers, routes, device.empty(x.shape))


def sample(device, x, ids, w):
    rules = ops.SamplingTensors.allocate(device, ROWS, WIDTH, 1, 1)  # zeros: force token 0 and report its logprob
    return ops.sample(x, rules)[1]


OPS = {
    "matmul": lambda device, x, ids, w: ops.matmul(x, w[:1], residual=x),
    "swiglu": lambda device, x, ids, w: ops.swiglu(x, w[:1], w[1:]),
    "reshuffle": lambda device, x, ids, w: ops.reshuffle(x, ids, device.empty(x.shape)),
    "embedding": lambda device, x, ids, w: ops.embedding(ids, device.tensor(np.ones((1, WIDTH, ROWS)))),
    "rms_norm": lambda device, x, ids, w: ops.rms_norm(x, device.tensor(np.ones(WIDTH)), 1e-5),
    "rope_angles": lambda device, x, ids, w: ops.rope_angles(ids, device.tensor([0.5])),
    "rope": lambda device, x, ids, w: ops.rope(x, x),
    "attention": attention,
    "experts": experts,
    "sample": sample,
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("live", [0, 1, 5, ROWS, ROWS + 1])
def test_only_live_rows_are_computed(device, normal, op, live):
    x, ids, w = normal(ROWS, WIDTH), np.arange(ROWS), device.tensor(normal(2, WIDTH, WIDTH))
    count = device.tensor([live])
    result = OPS[op](device, *(device.tensor(a).with_live(count) for a in (x, ids)), w).numpy()
    assert not result[live:].any()
    if live:
        assert_within(result[:live], OPS[op](device, device.tensor(x[:live]), device.tensor(ids[:live]), w).numpy(), 0)


@pytest.mark.parametrize("live", [0, 5, ROWS + 1])
def test_a_formula_skips_the_other_rows(one_and_three_threads, not_on_cuda, normal, live):
    device, values = one_and_three_threads[1], normal(ROWS, 3, WIDTH)
    x = device.tensor(values).with_live(device.tensor([live]))
    workload = device.capture(lambda: ops.add(ops.reduce(ops.multiply(x, 2), 1, "max"), 1))
    device.run(workload)
    result = workload.outputs[0].numpy()
    assert len(workload.ops) == 1 and not result[live:].any()
    assert_within(result[:live], 2 * values[:live].max(axis=1, keepdims=True) + 1, 0)


def test_rows_that_fill_the_bucket_never_reach_the_cache(device):
    cache, count = ops.Pages.allocate(device, 1, 1, WIDTH), device.tensor([2])
    rows, slots = (device.tensor(a).with_live(count) for a in (np.ones((4, WIDTH)), [3, 9, 4, 0]))
    ops.update_cache(cache, rows, rows, slots)
    assert np.flatnonzero(cache.keys.numpy().any(axis=(0, 1, 2))).tolist() == [3, 9]
    assert np.flatnonzero(cache.values.numpy().any(axis=(0, 1, 3))).tolist() == [3, 9]
