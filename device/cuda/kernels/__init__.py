"""A Triton kernel for each op, beside the function that plans its launch.

The same bits, always: a kernel's tiles, warps and cuts of a sum follow from the weights' shape or from absolute
positions. The number of rows changes only how many programs there are, and how many rows a matmul's tile holds. Nothing
is autotuned, and no floating-point sum is left to the order in which programs arrive.
"""

from ..launch import Plan
from . import attention, formula, matmul, prepare, reshuffle, rope, route, sample, weights

PLANS: dict[str, Plan] = {
    "attention": attention.plan,
    "embedding": weights.plan_embedding,
    "formula": formula.plan,
    "matmul": matmul.plan,
    "reshuffle": reshuffle.plan,
    "rms_norm": prepare.plan_rms_norm,
    "rope": rope.plan,
    "rope_angles": rope.plan_angles,
    "route": route.plan,
    "sample": sample.plan,
}
