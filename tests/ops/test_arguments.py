"""Kernels trust their arguments, so each op has to refuse the ones that would send its kernel out of bounds."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.arrays import FLOAT16, INT32
from support.devices import ArrayMatrix


def attention(t, q=(2, 8), positions=2, users=2, table=(1, 1), **cache):
    pages = replace(ops.Pages.allocate(t.device, 1, 2, 4), **cache)
    return ops.attention(t.f(*q), pages, t.i(positions), t.i(users), t.i(*table), 1.0)


MISTAKES = {
    "x is a ndarray; put it on the device": lambda t: ops.matmul(np.ones((2, 4)), t.f(4, 3)),
    "x is float16; it must be float32": lambda t: ops.matmul(t.h(2, 4), t.f(4, 3)),
    "w is int32": lambda t: ops.matmul(t.f(2, 4), t.i(4, 3)),
    "w has 5 rows; x (2, 4) needs 4": lambda t: ops.matmul(t.f(2, 4), t.f(5, 3)),
    "needs 4, or 64 if padded": lambda t: ops.matmul(t.device.empty((2, 4), shards=2), t.f(32, 3)),
    "w has shape (4,)": lambda t: ops.matmul(t.f(2, 4), t.f(4)),
    "neither of them 0": lambda t: ops.matmul(t.f(2, 0), t.f(0, 3)),
    "must hold 1 matrices": lambda t: ops.matmul(t.f(2, 4), t.f(2, 4, 3)),
    "last axis is not contiguous": lambda t: ops.matmul(t.f(2, 4), t.f(3, 4).permute(1, 0)),
    "cannot be merged without a copy": lambda t: ops.matmul(t.f(2, 3, 4)[:, :2], t.f(4, 3)),
    "x is packed": lambda t: ops.matmul(t.packed(2, 4), t.f(4, 3)),
    "bias has shape (4,); it must be (3)": lambda t: ops.matmul(t.f(2, 4), t.f(4, 3), bias=t.f(4)),
    "residual has shape (1, 3)": lambda t: ops.matmul(t.f(2, 4), t.f(4, 3), residual=t.f(1, 3)),
    "w is on another device": lambda t: ops.matmul(t.f(2, 4), open_device("numpy").empty((4, 3))),
    "gate has shape (4, 2)": lambda t: ops.swiglu(t.f(2, 4), t.f(4, 2), t.f(4, 3)),
    "gate is float16": lambda t: ops.swiglu(t.f(2, 4), t.h(4, 3), t.f(4, 3)),
    "gate_bias has shape (2,)": lambda t: ops.swiglu(t.f(2, 4), t.f(4, 3), t.f(4, 3), gate_bias=t.f(2)),
    "both be packed": lambda t: ops.swiglu(t.f(2, 4), t.packed(4, 3), t.f(1, 4, 3)),
    "activation is 'mish'": lambda t: ops.matmul(t.f(2, 4), t.f(4, 3), activation="mish"),
    "kind is 'median'": lambda t: ops.reduce(t.f(2, 4), kind="median"),
    "has the axes -2 to 1": lambda t: ops.reduce(t.f(2, 4), axis=2),
    "nothing along axis 1": lambda t: ops.reduce(t.f(2, 0)),
    "cannot be reduced along axis 0": lambda t: ops.reduce(t.f(2, 4).with_live(t.i(1)), axis=0),
    "reduce: x is int32": lambda t: ops.reduce(t.i(2, 4)),
    "only axes of size 1 can grow": lambda t: ops.broadcast(t.f(2, 4), (2, 8)),
    "cannot be broadcast to (4,)": lambda t: ops.broadcast(t.f(1, 4), (4,)),
    "a list of sizes": lambda t: ops.broadcast(t.f(1), (-1, 2)),
    "(2, 4) and (3,) do not broadcast": lambda t: ops.add(t.f(2, 4), t.f(3)),
    "a is a NoneType": lambda t: ops.add(None, t.f(2)),
    "w is a NoneType": lambda t: ops.matmul(t.f(2, 4), None),
    "scale is None": lambda t: ops.matmul(t.f(2, 4), t.f(4, 3), scale=None),
    "cannot have shape 3": lambda t: t.device.empty(3),
    "not an array": lambda t: t.device.tensor([[1], [1, 2]]),
    "a tensor or a list of them, not None": lambda t: t.device.capture(lambda: None),
    "only numbers": lambda t: ops.add(1, 2),
    "b is a ndarray": lambda t: ops.divide(t.f(2), np.ones(2)),
    "four strides": lambda t: ops.exp(t.f(2, 2, 2, 2, 2).permute(4, 3, 2, 1, 0)),
    "into is a broadcast": lambda t: ops.reshuffle(t.f(2, 4), t.i(2), ops.broadcast(t.f(1, 4), (3, 4))),
    "write to what it repeats": lambda t: t.device.write(ops.broadcast(t.f(1, 4), (3, 4)), np.ones((3, 4))),
    "grad has shape (3, 4)": lambda t: ops.embedding_backward(t.f(3, 4), t.i(2), 5),
    "vocab is 0": lambda t: ops.embedding_backward(t.f(2, 4), t.i(2), 0),
    "reduce is 'mean'": lambda t: ops.reshuffle(t.f(2, 4), t.i(2), t.f(3, 4), "mean"),
    "axis is 2": lambda t: ops.reshuffle(t.f(2, 4), t.i(2), t.f(3, 4), axis=2),
    "axis is 1": lambda t: ops.reshuffle(t.f(2), t.i(2), t.f(3), axis=1),
    "source has shape (2, 5)": lambda t: ops.reshuffle(t.f(2, 5), t.i(2), t.f(3, 4)),
    "into is int32": lambda t: ops.reshuffle(t.f(2, 4), t.i(2), t.i(3, 4)),
    "index is float32": lambda t: ops.reshuffle(t.f(2, 4), t.f(2), t.f(3, 4)),
    "index has shape (1,)": lambda t: ops.reshuffle(t.f(2, 4), t.i(1), t.f(3, 4)),
    "scale has shape (1,)": lambda t: ops.reshuffle(t.f(2, 4), t.i(2), t.f(3, 4), scale=t.f(1)),
    "shares its memory": lambda t: ops.reshuffle((both := t.f(3, 4))[:2], t.i(2), both),
    "UpdateCache: source": lambda t: ops.update_cache(ops.Pages.allocate(t.device, 1, 2, 4), *[t.f(1, 4)] * 2, t.i(1)),
    "not whole groups of heads": lambda t: attention(t, q=(2, 12)),
    "q (2, 0)": lambda t: attention(t, q=(2, 0)),
    "positions has shape (1,)": lambda t: attention(t, positions=1),
    "users has shape (3,)": lambda t: attention(t, users=3),
    "page_table has shape (1,)": lambda t: attention(t, table=(1,)),
    "keys has shape (1, 2, 4, 16)": lambda t: attention(t, keys=t.h(1, 2, 4, 16)),
    "values is float32": lambda t: attention(t, values=t.f(1, 2, 32, 4)),
    "cannot choose 0 of 4": lambda t: ops.route(t.f(2, 4), 0),
    "cannot choose 5 of 4": lambda t: ops.route(t.f(2, 4), 5),
    "must hold 4 matrices": lambda t: ops.expert_matmul(t.f(4, 5), t.f(3, 5, 5), ops.route(t.f(2, 4), 2)),
    "x has shape (2, 5)": lambda t: ops.expert_matmul(t.f(2, 5), t.f(4, 5, 5), ops.route(t.f(2, 4), 2)),
    "MoeCombine: source": lambda t: ops.moe_combine(t.f(4, 5), ops.route(t.f(2, 4), 2), t.f(2, 6)),
    "ids is float32": lambda t: ops.embedding(t.f(2), t.f(1, 4, 9)),
    "table has shape (4, 9)": lambda t: ops.embedding(t.i(2), t.f(4, 9)),
    "gain has shape (3,)": lambda t: ops.rms_norm(t.f(2, 4), t.f(3), 1e-5),
    "positions is float32": lambda t: ops.rope_angles(t.f(2), t.f(4)),
    "angles has shape (1, 4)": lambda t: ops.rope(t.f(2, 8), t.f(1, 4)),
    "even width 3": lambda t: ops.rope(t.f(2, 6), t.f(2, 3)),
    "even width 4": lambda t: ops.rope(t.f(2, 6), t.f(2, 4)),
    "rules has shape (1, 18)": lambda t: ops.sample(t.f(2, 40), ops.SamplingTensors.allocate(t.device, 1, 40, 1, 1)),
    "masks has shape (2, 1)": lambda t: ops.sample(t.f(2, 40), ops.SamplingTensors.allocate(t.device, 2, 32, 1, 1)),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("name", ["numpy", "cpu"])  # the checks come before any kernel set is involved
def test_a_mistake_is_named(opened, name, message):
    device = opened(name, 1)
    tensors = SimpleNamespace(
        device=device,
        f=lambda *shape: device.empty(shape),
        h=lambda *shape: device.empty(shape, FLOAT16),
        i=lambda *shape: device.empty(shape, INT32),
        packed=lambda *shape: device.weights(ArrayMatrix(np.ones(shape, np.float32))),
    )
    with pytest.raises(RingmillError) as raised:
        MISTAKES[message](tensors)
    assert message in str(raised.value)


def test_forged_views_never_reach_a_kernel(device):
    x, gain = device.tensor(np.ones((4, 8))), device.tensor(np.ones(8))
    for forged in (replace(x, shape=(5, 8)), replace(x, offset=4), replace(x, offset=-4), replace(x, strides=(-32, 4))):
        with pytest.raises(RingmillError, match="reaches outside"):
            ops.rms_norm(forged, gain, 1e-5)
    with pytest.raises(RingmillError, match="not an order"):
        x.permute(0, 0)
    with pytest.raises(RingmillError, match="live"):
        ops.rms_norm(x.with_live(gain), gain, 1e-5)


def test_forged_routes_never_reach_a_kernel(device):
    x, w = device.tensor(np.ones((2, 8))), device.tensor(np.ones((2, 8, 8)))
    routes = ops.route(device.tensor(np.eye(2)), 1)
    for name in ("tokens", "offsets"):
        with pytest.raises(RingmillError, match="must be int32"):
            ops.expert_swiglu(x, w, w, replace(routes, **{name: device.tensor(np.ones(3))}))
    with pytest.raises(RingmillError, match="no row to gather"):
        ops.expert_swiglu(x[:0], w, w, routes)
