"""Ops that make each output row from one input row."""

from ..arrays import TILE
from ..op import Kind, Op, Split, row_by_row, whole


def _split_table(op: Op) -> Split | None:
    """The table is cut as the output head is, so each token's row is made by one member."""
    if (vocab := op.tensors["w"].shape[2]) <= TILE:
        return None
    return Split(vocab, {"w": 2}, TILE, "ids", numbers=lambda first, end: {"first": first, "vocab": end - first})


EMBEDDING = Kind("embedding", reads=("ids",), weights=("w",), cost=row_by_row, split=_split_table, shown=("w", "out"))
RMS_NORM = Kind("rms_norm", reads=("x", "gain", "residual"), cost=row_by_row, split=whole)
LAYER_NORM = Kind("layer_norm", reads=("x", "gain", "bias"), cost=row_by_row, split=whole)
ROPE_ANGLES = Kind("rope_angles", reads=("positions", "frequencies"), cost=row_by_row, split=whole)
ROPE = Kind("rope", reads=("x", "angles"), cost=row_by_row, split=whole)
