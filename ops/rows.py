"""Ops that make each output row from one input row."""

from ..device import RingmillError, Tensor
from ..device.arrays import FLOATS, INT32
from ..device.features import Feature
from ..device.kinds.rows import EMBEDDING, LAYER_NORM, RMS_NORM, ROPE, ROPE_ANGLES
from .formula import multiply
from .launch import expect, launch, like


def embedding(ids: Tensor, table: Tensor, scale: float = 1.0) -> Tensor:
    """Columns of `table` [1, width, vocab], the shape of the output head, so that a tied table is stored once."""
    expect("embedding: ids", ids, [None], [INT32])
    expect("embedding: table", table, [1, None, None], FLOATS, packed=True)
    _, width, vocab = table.shape
    out = ids.device.empty((*ids.shape, width)).with_live(ids.live)
    launch(EMBEDDING, "Embedding", ids, ids=ids, w=table, out=out, first=0, vocab=vocab, scale=scale)
    return multiply(out, table.input_scales) if table.input_scales else out


def rms_norm(
    x: Tensor, gain: Tensor, eps: float, *, heads: int = 1, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """`scale * (residual + x normalised)`. Each of a row's `heads` is normalised on its own, with the same gain."""
    expect("rms_norm: x", x)
    if heads < 1 or x.shape[-1] % heads:
        raise RingmillError(f"rms_norm: x {x.shape} is not made of {heads} heads")
    expect("rms_norm: gain", gain, [x.shape[-1] // heads])
    expect("rms_norm: residual", residual, x.shape, optional=True)
    scaled = {} if scale == 1 else {"scale": scale}
    if heads > 1 or residual or scaled:
        x.device.require(Feature.POST_NORM if residual or scaled else Feature.HEAD_NORM)
    out = like(x)
    residual = residual and residual.rows()
    launch(RMS_NORM, "RMSNorm", x, x=x.rows(), gain=gain, residual=residual, out=out.rows(), eps=eps, **scaled)
    return out


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, over the last axis."""
    expect("layer_norm: x", x)
    expect("layer_norm: gain", gain, x.shape[-1:])
    expect("layer_norm: bias", bias, x.shape[-1:], optional=True)
    x.device.require(Feature.LAYER_NORM)
    out = like(x)
    launch(LAYER_NORM, "LayerNorm", x, x=x.rows(), gain=gain, bias=bias, out=out.rows(), eps=eps)
    return out


def rope_angles(positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
    """[tokens, head_dim]: the cosines and then the sines, made once per step for all layers."""
    expect("rope_angles: positions", positions, [None], [INT32])
    expect("rope_angles: frequencies", frequencies, [None])
    out = positions.device.empty((*positions.shape, 2 * frequencies.shape[0])).with_live(positions.live)
    launch(ROPE_ANGLES, "RopeAngles", out, positions=positions, frequencies=frequencies, out=out, scale=scale)
    return out


def rope(x: Tensor, angles: Tensor, head_dim: int | None = None) -> Tensor:
    """Rotate every head of x [tokens, heads * head_dim], or as much of its start as there are angles for.

    Element i of what is rotated pairs with the element half of that further on.
    """
    expect("rope: x", x, [None, None])
    expect("rope: angles", angles, [x.shape[0], None])
    rotated = angles.shape[1]
    dim = head_dim or rotated
    if rotated == 0 or rotated % 2 or rotated > dim or x.shape[1] % dim:
        raise RingmillError(f"rope: x {x.shape} is not made of heads of the even width {max(dim, rotated)}")
    if rotated < dim:
        x.device.require(Feature.PARTIAL_ROPE)
    out = like(x)
    launch(ROPE, "Rope", x, x=x, angles=angles, out=out, head_dim=dim)
    return out
