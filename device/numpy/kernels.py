"""What each op means. Arguments are views of device memory, without padding, and results are written in place."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from ..arrays import FLOAT16, FLOAT32, Array
from ..workload import ACTIVATIONS, REDUCTIONS, Term
from .sample import sample


def matmul(
    x: Array,  # [rows, K]
    w: Array,  # [experts, K or more, N]
    out: Array,
    scale: float,
    activation: int,
    gain: Array | None = None,
    eps: float = 0.0,
    bias: Array | float = 0.0,
    gate: Array | None = None,
    gate_bias: Array | float = 0.0,
    residual: Array | float = 0.0,
    gather: Array | None = None,
    offsets: Array | None = None,
) -> None:
    if gather is not None:  # an index outside x stands for a row of zeros
        inside = (gather >= 0) & (gather < len(x))
        x = np.where(inside[:, None], x[gather * inside], np.float32(0))
    x = x if gain is None else _normalised(x, gain, eps)
    bounds = [0, len(x)] if offsets is None else np.maximum.accumulate(offsets.clip(0, len(x)))
    for expert, (start, stop) in enumerate(pairwise(bounds)):
        if start == stop:
            continue
        out[start:stop] = x[start:stop] @ w[expert, : x.shape[1]].astype(FLOAT32) + bias
        out[start:stop] = _ACTIVATIONS[ACTIVATIONS[activation]](out[start:stop])
        if gate is not None:
            out[start:stop] *= _silu(x[start:stop] @ gate[expert, : x.shape[1]].astype(FLOAT32) + gate_bias)
    out[:] = out * scale + residual


def reshuffle(source: Array, index: Array, into: Array, reduce: int, saturate: int, scale: Array | None = None) -> None:
    blocks, rows, groups, columns = into.shape
    combiners: dict[str, Callable[[Array, Array], Array]] = {"sum": np.add, "max": np.maximum, "prod": np.multiply}
    combine = combiners.get(REDUCTIONS[reduce], lambda _, new: new)
    for i, row in enumerate(index):
        if 0 <= row < blocks * rows:
            target = into[divmod(row, rows)]
            new = source[i].astype(FLOAT32).reshape(groups, columns) * (1 if scale is None else scale[i])
            value = combine(target.astype(FLOAT32), new)
            if into.dtype == FLOAT16:
                value = np.clip(value, -65504, 65504) if saturate else np.where(abs(value) > 65504, np.nan, value)
            target[:] = value


def formula(terms: Sequence[Term], **tensors: Array) -> None:
    results: list[Array] = []
    for index, (function, operands, shape, axis) in enumerate(terms):
        found = (tensors[a] if isinstance(a, str) else results[a] if isinstance(a, int) else a for a in operands)
        values = [np.broadcast_to(np.asarray(value, FLOAT32), shape) for value in found]
        if axis is None:
            results.append(getattr(np, function)(*values))
        else:
            results.append(getattr(np, function)(values[0].astype(np.float64), axis, keepdims=True).astype(FLOAT32))
        if f"{index}.out" in tensors:
            tensors[f"{index}.out"][...] = results[-1]


def route(logits: Array, tokens: Array, shares: Array, offsets: Array, top: int) -> None:
    experts = np.argsort(-logits, axis=1, kind="stable")[:, :top]
    order = np.argsort(experts, axis=None, kind="stable")
    tokens[: order.size] = order // top
    shares[: order.size] = _softmax(np.take_along_axis(logits, experts, axis=1)).ravel()[order]
    offsets[:] = np.searchsorted(experts.ravel()[order], np.arange(len(offsets)))


def attention(
    q: Array,  # [rows, heads * dim]
    keys: Array,  # [pages, kv_heads, dim, page]
    values: Array,  # [pages, kv_heads, page, dim]
    positions: Array,
    users: Array,
    page_table: Array,
    out: Array,
    scale: float,
    window: int,
) -> None:
    _, kv_heads, dim, page = keys.shape
    for row, (position, user) in enumerate(zip(positions, users, strict=True)):
        seen = np.arange(max(position - window + 1, 0) if window else 0, position + 1)
        pages, within = page_table[user, seen // page], seen % page
        k = keys[pages, :, :, within].astype(FLOAT32).transpose(1, 2, 0)  # [kv_heads, dim, seen]
        v = values[pages, :, within].astype(FLOAT32).transpose(1, 0, 2)  # [kv_heads, seen, dim]
        out[row] = (_softmax(q[row].reshape(kv_heads, -1, dim) @ k * scale) @ v).ravel()


def embedding(ids: Array, w: Array, out: Array, first: int, vocab: int, scale: float) -> None:
    ids = ids - first
    known = (ids >= 0) & (ids < vocab)
    out[:] = 0
    out[known] = w[0][:, ids[known]].T.astype(FLOAT32) * scale


def rms_norm(x: Array, gain: Array, out: Array, eps: float) -> None:
    out[:] = _normalised(x, gain, eps)


def rope_angles(positions: Array, frequencies: Array, out: Array, scale: float) -> None:
    angles = positions.astype(FLOAT32)[:, None] * frequencies
    out[:] = np.hstack([np.cos(angles), np.sin(angles)]) * scale


def rope(x: Array, angles: Array, out: Array) -> None:
    dim = angles.shape[1]
    cos, sin = np.split(angles[:, None], 2, axis=2)
    a, b = np.split(x.reshape(len(x), x.shape[1] // dim, dim), 2, axis=2)
    out[:] = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(x.shape)


def _normalised(x: Array, gain: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * gain)


def _silu(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-x)))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: np.asarray,
    "silu": _silu,
    "relu": lambda x: x.clip(0),
}
_ALL: list[Callable[..., None]] = [
    matmul,
    reshuffle,
    formula,
    route,
    attention,
    embedding,
    rms_norm,
    rope_angles,
    rope,
    sample,
]
KERNELS = {kernel.__name__: kernel for kernel in _ALL}
