"""Ops that choose experts and tokens. They are small, so every member of a mesh chooses for itself."""

from ..op import Kind, row_by_row, whole

ROUTE = Kind(
    "route",
    cost=row_by_row,
    split=whole,
    reads=("logits", "choice_bias", "expert_scales"),
    writes=("tokens", "shares", "offsets"),
    sizes=("offsets",),
    items=lambda op, rows, values, workers: rows * op.tensors["logits"].shape[1] // 2048,
    shown=("", "shares"),
)
SAMPLE = Kind(
    "sample",
    cost=row_by_row,
    split=whole,
    reads=("logits", "rules", "history", "biases", "masks"),
    writes=("tokens", "logprobs"),
    items=lambda op, rows, values, workers: rows,
    shown=("", "tokens"),
)
CONTINUE_DRAFT = Kind(
    "continue_draft",
    cost=row_by_row,
    split=whole,
    reads=("tokens", "logprobs", "rates", "floor", "ends"),
    writes=("chances", "drafted", "counts", "history"),
)
