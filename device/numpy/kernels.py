"""What each op means, under its kind's name. Arguments are views without padding, and results are written in place."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from ..arrays import FLOAT16, FLOAT32, Array
from ..formats.kv import quantise_heads, restore_heads
from ..kinds.matmul import ACTIVATIONS
from ..kinds.reshuffle import REDUCTIONS
from ..op import Term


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
    order: Array | None = None,
    input_scales: Array | None = None,
    sharpness: float = 1.0,
    limit: float = np.inf,
) -> None:
    if input_scales is not None:
        w, gate = w * input_scales[..., None], None if gate is None else gate * input_scales[..., None]
    if offsets is None and len(w) > 1:  # a matrix for each head
        heads = x.reshape(len(x), *w.shape[:2]).swapaxes(0, 1) @ w.astype(FLOAT32)
        out[:] = heads.swapaxes(0, 1).reshape(out.shape)
        return
    inside = np.ones(len(x), bool) if gather is None else (gather >= 0) & (gather < len(x))
    x = x if gather is None else x[gather * inside]
    x = x if gain is None else _normalised(x, gain, eps)
    x = x if order is None else x[:, order.clip(0, x.shape[1] - 1)]
    name = ACTIVATIONS[activation]
    bounds = [0, len(x)] if offsets is None else np.maximum.accumulate(offsets.clip(0, len(x)))
    for expert, (start, stop) in enumerate(pairwise(bounds)):
        if start == stop:
            continue
        own = slice(start, stop) if offsets is None else expert  # which part of a bias with two axes
        value = x[start:stop] @ w[expert, : x.shape[1]].astype(FLOAT32) + _part(bias, own)
        if gate is None:
            out[start:stop] = _ACTIVATIONS[name](value)
            continue
        gated = x[start:stop] @ gate[expert, : x.shape[1]].astype(FLOAT32) + _part(gate_bias, own)
        if name == "clamped_silu":
            out[start:stop] = (value.clip(-limit, limit) + 1) * _silu(np.minimum(gated, limit), sharpness)
        else:
            out[start:stop] = value * _ACTIVATIONS[name](gated)
    out[:] = out * scale + residual
    out[~inside] = 0


def low_rank(
    x: Array,  # [rows, K]
    down: Array,  # [adapters, K, parts * most]
    up: Array,  # [adapters, most, N]
    ranks: Array,  # [adapters, parts]
    bounds: Array,  # [parts + 1]
    adapters: Array,  # [rows]
    out: Array,
    eps: float,
    gain: Array | None = None,
    bias: Array | float = 0.0,
) -> None:
    x, most = x if gain is None else _normalised(x, gain, eps), up.shape[1]
    out[:] = bias
    for row, adapter in enumerate(adapters[: len(x)]):
        for part, rank in enumerate(ranks[adapter].clip(0, most) if 0 <= adapter < len(ranks) else ()):
            columns = slice(bounds[part], bounds[part + 1])
            narrow = x[row] @ down[adapter, :, part * most : part * most + rank].astype(FLOAT32)
            out[row, columns] += narrow @ up[adapter, :rank, columns].astype(FLOAT32)


def reshuffle(
    source: Array,
    index: Array,
    into: Array,
    reduce: int,
    saturate: int,
    scale: Array | None = None,
    into_scales: Array | None = None,
) -> None:
    blocks, rows, groups, columns = into.shape
    combiners: dict[str, Callable[[Array, Array], Array]] = {"sum": np.add, "max": np.maximum, "prod": np.multiply}
    combine = combiners.get(REDUCTIONS[reduce], lambda _, new: new)
    for i, row in enumerate(index):
        if 0 <= row < blocks * rows:
            target = into[divmod(row, rows)]
            new = source[i].astype(FLOAT32).reshape(groups, columns) * (1 if scale is None else scale[i])
            value = combine(target.astype(FLOAT32), new)
            if into_scales is not None:
                value, into_scales[divmod(row, rows)] = quantise_heads(value)
            elif into.dtype == FLOAT16:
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


def route(
    logits: Array,
    tokens: Array,
    shares: Array,
    offsets: Array,
    top: int,
    over_all: int,
    choice_bias: Array | float = 0.0,
    groups: int = 0,  # this and the rest are given only for routing by sigmoids
    top_groups: int = 0,
    normalise: bool = False,
    epsilon: float = 0.0,
    scale: float = 1.0,
    expert_scales: Array | None = None,
) -> None:
    scores = 1 / (1 + np.exp(-logits)) if groups else _softmax(logits) if over_all else logits
    merits = scores + choice_bias if groups else logits
    if top_groups < groups:
        grouped = merits.reshape(len(merits), groups, merits.shape[1] // groups)
        worst = np.argsort(-np.sort(grouped)[..., -2:].sum(axis=2), axis=1, kind="stable")[:, top_groups:]
        np.put_along_axis(grouped, worst[..., None], -np.inf, axis=1)
        merits = grouped.reshape(merits.shape)
    experts = np.argsort(-merits, axis=1, kind="stable")[:, :top]
    order = np.argsort(experts, axis=None, kind="stable")
    tokens[: order.size] = order // top
    chosen = np.take_along_axis(scores, experts, axis=1)
    if normalise:
        chosen /= chosen.sum(axis=1, keepdims=True) + epsilon
    shares[: order.size] = (chosen * scale if groups or over_all else _softmax(chosen)).ravel()[order]
    if expert_scales is not None:
        shares[: order.size] *= expert_scales[experts.ravel()[order]]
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
    sinks: Array | None = None,  # [heads]
    key_scales: Array | None = None,  # [pages, kv_heads, page], of a q8 cache
    value_scales: Array | None = None,
    latent_q: Array | None = None,  # [rows, heads * the values' dim]
    ends: Array | None = None,
) -> None:
    _, kv_heads, dim, page = keys.shape
    lasts = positions if ends is None else np.maximum(positions, ends)
    for row, (position, user) in enumerate(zip(positions, users, strict=True)):
        seen = np.arange(max(position - window + 1, 0) if window else 0, lasts[row] + 1)
        pages, within = page_table[user, seen // page], seen % page
        k, v = keys[pages, :, :, within].astype(FLOAT32), values[pages, :, within].astype(FLOAT32)  # [seen, heads, dim]
        if key_scales is not None and value_scales is not None:
            k, v = restore_heads(k, key_scales[pages, :, within]), restore_heads(v, value_scales[pages, :, within])
        scores = q[row].reshape(kv_heads, -1, dim) @ k.transpose(1, 2, 0) * scale
        if latent_q is not None:
            scores += latent_q[row].reshape(kv_heads, -1, v.shape[2]) @ v.transpose(1, 2, 0) * scale
        if sinks is not None:
            scores = np.concatenate([scores, sinks.reshape(kv_heads, -1, 1)], axis=2)
        out[row] = (_softmax(scores)[..., : len(seen)] @ v.transpose(1, 0, 2)).ravel()


def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    starts: Array,
    ends: Array,
    out: Array,
    head_dim: int,
    scale: float,
    reach: int,
    rounded: bool,  # allows rounding, and does not ask for it
) -> None:
    kv_heads = k.shape[1] // head_dim
    k, v = (each[: len(q)].reshape(len(q), kv_heads, head_dim) for each in (k, v))
    for row in range(len(q)):
        seen = np.arange(max(int(starts[row]), row - reach, 0), min(int(ends[row]), row + reach + 1, len(q)))
        scores = q[row].reshape(kv_heads, -1, head_dim) @ k[seen].transpose(1, 2, 0) * scale
        out[row] = (_softmax(scores) @ v[seen].transpose(1, 0, 2)).ravel() if len(seen) else 0


def embedding(ids: Array, w: Array, out: Array, first: int, vocab: int, scale: float) -> None:
    ids = ids - first
    known = (ids >= 0) & (ids < vocab)
    out[:] = 0
    out[known] = w[0][:, ids[known]].T.astype(FLOAT32) * scale


def rms_norm(x: Array, gain: Array, out: Array, eps: float, residual: Array | float = 0.0, scale: float = 1.0) -> None:
    out[:] = _normalised(x.reshape(x.size // max(len(gain), 1), len(gain)), gain, eps).reshape(x.shape) + residual
    out *= scale


def layer_norm(x: Array, gain: Array, out: Array, eps: float, bias: Array | float = 0.0) -> None:
    out[:] = _normalised(x - x.mean(axis=1, keepdims=True), gain, eps) + bias


def rope_angles(positions: Array, frequencies: Array, out: Array, scale: float) -> None:
    angles = positions.astype(FLOAT32)[:, None] * frequencies
    out[:] = np.hstack([np.cos(angles), np.sin(angles)]) * scale


def rope(x: Array, angles: Array, out: Array, head_dim: int) -> None:
    cos, sin = np.split(angles[:, None], 2, axis=2)
    half = cos.shape[2]
    a, b, rest = np.split(x.reshape(len(x), x.shape[1] // head_dim, head_dim), [half, 2 * half], axis=2)
    out[:] = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)


def _part(bias: Array | float, own: slice | int) -> Array | float:
    return bias[own] if isinstance(bias, np.ndarray) and bias.ndim == 2 else bias


def _normalised(x: Array, gain: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * gain)


def _silu(x: Array, sharpness: float = 1.0) -> Array:
    return np.asarray(x / (1 + np.exp(-sharpness * x)))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: np.asarray,
    "silu": _silu,
    "relu": lambda x: x.clip(0),
    "squared_relu": lambda x: x.clip(0) ** 2,
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf, [FLOAT32])(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
}
