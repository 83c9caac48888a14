"""The ops that models are wired from. Each checks its arguments, allocates its result and submits one kernel."""

from .attention import PAGE, Heads, Pages, attention, update_cache
from .formula import add, broadcast, clamp, clip, divide, exp, multiply, reduce, sqrt, subtract
from .low_rank import Factors, low_rank
from .matmul import Gating, Norm, head_matmul, matmul, swiglu
from .moe import Routes, SigmoidRouting, expert_matmul, expert_squared_relu, expert_swiglu, moe_combine, route
from .packed_attention import packed_attention
from .recurrent import (
    CONTINUE,
    EMPTY,
    State,
    StateRows,
    causal_conv,
    delta_rule,
    gated_norm,
    selective_scan,
    state_pages,
)
from .reshuffle import embedding_backward, pick_rows, reshuffle
from .rows import embedding, layer_norm, rms_norm, rope, rope_angles
from .sample import MAX_LOGPROBS, SamplingTensors, sample

__all__ = [
    "CONTINUE",
    "EMPTY",
    "MAX_LOGPROBS",
    "PAGE",
    "Factors",
    "Gating",
    "Heads",
    "Norm",
    "Pages",
    "Routes",
    "SamplingTensors",
    "SigmoidRouting",
    "State",
    "StateRows",
    "add",
    "attention",
    "broadcast",
    "causal_conv",
    "clamp",
    "clip",
    "delta_rule",
    "divide",
    "embedding",
    "embedding_backward",
    "exp",
    "expert_matmul",
    "expert_squared_relu",
    "expert_swiglu",
    "gated_norm",
    "head_matmul",
    "layer_norm",
    "low_rank",
    "matmul",
    "moe_combine",
    "multiply",
    "packed_attention",
    "pick_rows",
    "reduce",
    "reshuffle",
    "rms_norm",
    "rope",
    "rope_angles",
    "route",
    "sample",
    "selective_scan",
    "sqrt",
    "state_pages",
    "subtract",
    "swiglu",
    "update_cache",
]
