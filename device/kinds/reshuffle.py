"""The scatter of rows. On a mesh, each member writes its own heads of a KV cache, and all of anything else."""

from ..op import Cost, Kind, Op, Split, Values

REDUCTIONS = ("sum", "max", "prod", "replace")


def _cost(op: Op, rows: int, values: Values) -> Cost:
    source, into = op.tensors["source"], op.tensors["into"]
    return Cost(rows, rows * source.shape[1] * (source.dtype.itemsize + into.dtype.itemsize))


def _split(op: Op) -> Split | None:
    into = op.tensors["into"]
    if not (heads := into.storage.mesh_heads):
        return None
    return Split(into.shape[2], {"source": 1, "into": 2, "into_scales": 2}, unit=max(into.shape[2] // heads, 1))


RESHUFFLE = Kind(
    "reshuffle",
    cost=_cost,
    split=_split,
    reads=("source", "index", "scale"),
    writes=("into", "into_scales"),
    items=lambda op, rows, values, workers: op.tensors["into"].shape[2],
    shown=("index", "into"),
)
