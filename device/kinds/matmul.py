"""The matmul, and the product of an adapter that becomes its bias."""

import numpy as np

from ..arrays import TILE, Array, ceil_div
from ..formats import EXACT, Format
from ..op import Cost, Kind, Op, Split, Values, row_by_row, whole
from ..tensor import Tensor

ACTIVATIONS = (None, "silu", "relu", "gelu_tanh", "clamped_silu", "squared_relu", "gelu_erf")


def format_of(weights: Tensor) -> Format:
    return weights.format or EXACT[weights.dtype]


def _expert_rows(op: Op, rows: int, values: Values) -> Array:
    """Without offsets, each of the matrices meets every row."""
    t = op.tensors
    return np.diff(values(t["offsets"])) if "offsets" in t else np.full(t["w"].shape[0], rows)


def _cost(op: Op, rows: int, values: Values) -> Cost:
    matrices, counts = op.named(op.kind.weights), _expert_rows(op, rows, values)
    (experts, depth, width), products = matrices[0].shape, int(counts.sum())
    rows = products if "offsets" in op.tensors else rows  # a mesh's member has only its experts' rows
    read = sum(matrix.storage.nbytes for matrix in matrices) * int(np.count_nonzero(counts)) // experts
    flops = 2 * products * depth * width * len(matrices)
    return Cost(rows, row_by_row(op, rows, values).nbytes + read, flops, format_of(matrices[0]).multiply)


def _items(op: Op, rows: int, values: Values, workers: int) -> int:
    (_, depth, width), counts = op.tensors["w"].shape, _expert_rows(op, rows, values)
    panels = ceil_div(width, TILE)
    tiles = panels * int(np.ceil(counts / np.clip(rows * panels // (4 * workers), 8, 128)).sum())
    return tiles * ceil_div(depth, 1024) if counts.max() <= 4 and tiles < 4 * workers else tiles


def _split(op: Op) -> Split | None:
    """An expert's or a head's matrix goes whole to one member. Any other is cut by column, unless it is one tile."""
    experts, _, width = op.tensors["w"].shape
    if experts > 1 and "offsets" not in op.tensors:
        return Split(experts, {"x": 1, "w": 0, "input_scales": 0, "out": 1})
    if experts > 1:
        own = ("w", "gate", "offsets", *(name for name, t in op.tensors.items() if "bias" in name and t.ndim == 2))
        own += () if "gather" in op.tensors else ("input_scales",)
        own_rows = "" if "gather" in op.tensors else "x"
        return Split(experts, dict.fromkeys(own, 0), rows_by="offsets", own_rows=own_rows)
    columns = ("w", "gate", "bias", "gate_bias", "residual", "out")
    return Split(width, dict.fromkeys(columns, -1), TILE) if width > TILE else None


def _title(op: Op) -> str:
    role, _ = op.tensors["w"].label or ("", None)
    return f"{op.code} {'gate+' * ('gate' in op.tensors)}{role.replace('embedding', 'head')}" if role else op.code


MATMUL = Kind(
    "matmul",
    cost=_cost,
    split=_split,
    reads=("x", "gain", "bias", "gate_bias", "residual", "gather", "order", "input_scales", "w_shifts", "gate_shifts"),
    weights=("w", "gate"),
    sizes=("offsets",),
    items=_items,
    shown=("w", "out"),
    title=_title,
)


def _low_rank_cost(op: Op, rows: int, values: Values) -> Cost:
    t = op.tensors
    factors = values(t["ranks"]).astype(np.int64) @ (t["down"].shape[1] + np.diff(values(t["bounds"])))  # per adapter
    adapters = values(t["adapters"])[:rows]
    adapters = adapters[adapters >= 0]
    read = int(factors[np.unique(adapters)].sum()) * t["up"].dtype.itemsize
    return Cost(rows, row_by_row(op, rows, values).nbytes + read, 2 * int(factors[adapters].sum()))


LOW_RANK = Kind(
    "low_rank",
    cost=_low_rank_cost,
    split=whole,
    reads=("x", "down", "up", "gain", "bias"),
    sizes=("adapters",),
    fixed_sizes=("ranks", "bounds"),
    prepares=True,
)
