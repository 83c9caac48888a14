"""Attention for encoders: whole sequences, laid end to end, with no cache."""

from ..device import RingmillError, Tensor
from ..device.arrays import INT32
from ..device.features import Feature
from ..device.kinds.attention import PACKED_ATTENTION
from .launch import expect, launch, like


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    ends: Tensor,
    head_dim: int,
    scale: float,
    reach: int | None = None,
    rounded: bool = False,
) -> Tensor:
    """Grouped-query attention in both directions, for q [rows, heads * dim], and k and v [rows, kv_heads * dim].

    Row i sees the rows `starts[i] <= j < ends[i]`, which are its sequence. With a `reach`, it sees only those with
    `|i - j| <= reach`. A row that sees nothing gives zeros. A sequence's bits do not depend on where it lies.
    `rounded` lets a device that is faster for it round q, k, v and the softmax's weights to bf16. Sums stay fp32.
    """
    expect("packed_attention: q", q, [None, None])
    rows, width = q.shape
    expect("packed_attention: k", k, [rows, None])
    expect("packed_attention: v", v, k.shape)
    expect("packed_attention: starts", starts, [rows], [INT32])
    expect("packed_attention: ends", ends, [rows], [INT32])
    if head_dim < 1 or head_dim % 8:
        raise RingmillError(f"packed_attention: head_dim is {head_dim}; it must be a positive multiple of 8")
    if 0 in (width, k.shape[1]) or k.shape[1] % head_dim or width % k.shape[1]:
        raise RingmillError(
            f"packed_attention: q {q.shape} and k {k.shape} are not whole groups of {head_dim}-wide heads"
        )
    if reach is not None and reach < 0:
        raise RingmillError(f"packed_attention: reach is {reach}; it must be 0 or more, or None for no limit")
    q.device.require(Feature.PACKED_ATTENTION)
    out = like(q)
    reach = rows if reach is None else min(reach, rows)
    numbers = {"head_dim": head_dim, "scale": scale, "reach": reach, "rounded": rounded}
    launch(PACKED_ATTENTION, "PackedAttention", q, q=q, k=k, v=v, starts=starts, ends=ends, out=out, **numbers)
    return out
