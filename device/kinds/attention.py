"""Attention, over the paged KV cache or over packed sequences. A mesh splits it by KV head, with its query heads."""

import numpy as np

from ..formats import KV_F16, KV_Q8
from ..op import Cost, Kind, Op, Split, Values, row_by_row

_CACHE = ("keys", "values", "key_scales", "value_scales")
_BY_QUERY = ("q", "latent_q", "out")
_BY_HEAD = ("q", "k", "v", "out")


def _cost(op: Op, rows: int, values: Values) -> Cost:
    t, (_, kv_heads, dim, _) = op.tensors, op.tensors["keys"].shape
    seen, users = values(t["positions"])[:rows].astype(np.int64) + 1, values(t["users"])[:rows]
    seen = np.minimum(seen, int(op.numbers["window"])) if op.numbers["window"] else seen
    if "ends" in t:
        seen = seen + (values(t["ends"])[:rows] - values(t["positions"])[:rows]).clip(0)
    cached = int(seen[np.diff(users, append=-1) != 0].sum())  # a user's rows are together, and its last sees most
    format = KV_Q8 if "key_scales" in t else KV_F16
    read = cached * kv_heads * (format.head_bytes(dim) + format.head_bytes(t["values"].shape[3]))
    flops = 2 * int(seen.sum()) * sum(each.shape[1] for each in op.named(_BY_QUERY))
    return Cost(rows, row_by_row(op, rows, values).nbytes + read, flops)


def _items(op: Op, rows: int, values: Values, workers: int) -> int:
    heads, spans = rows * op.tensors["keys"].shape[1], int(values(op.tensors["positions"]).max()) // 256 + 1
    return heads * spans if heads < 8 * workers else heads


def _split(op: Op) -> Split:
    keys = op.tensors["keys"]
    axes = dict.fromkeys((*_BY_QUERY, *_CACHE), 1) | {"sinks": 0}
    return Split(keys.shape[1], axes, unit=keys.shape[1] // (keys.storage.mesh_heads or keys.shape[1]))


ATTENTION = Kind(
    "attention",
    cost=_cost,
    split=_split,
    reads=("q", "latent_q", *_CACHE, "page_table", "sinks"),
    sizes=("positions", "users", "ends"),
    items=_items,
    shown=("keys", "out"),
)


def _packed_cost(op: Op, rows: int, values: Values) -> Cost:
    t, reach, own = op.tensors, int(op.numbers["reach"]), np.arange(rows)
    starts = np.maximum(values(t["starts"])[:rows], own - reach).clip(0)
    ends = np.minimum(values(t["ends"])[:rows], own + reach + 1).clip(0, rows)
    moved = rows * sum(each.shape[1] * each.dtype.itemsize for each in op.named(_BY_HEAD))
    return Cost(rows, moved, 4 * int((ends - starts).clip(0).sum()) * t["q"].shape[1])


def _kv_heads(op: Op) -> int:
    return op.tensors["k"].shape[1] // int(op.numbers["head_dim"])


PACKED_ATTENTION = Kind(
    "packed_attention",
    cost=_packed_cost,
    split=lambda op: Split(_kv_heads(op), dict.fromkeys(_BY_HEAD, 1)),
    reads=("q", "k", "v"),
    sizes=("starts", "ends"),
    items=lambda op, rows, values, workers: _kv_heads(op) * len(np.unique(values(op.tensors["starts"])[:rows])),
    shown=("k", "out"),
)
