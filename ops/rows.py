"""Ops that make each output row from one input row."""

from ..device import RingmillError, Tensor
from ..device.arrays import FLOATS, INT32
from .launch import expect, launch, like


def embedding(ids: Tensor, table: Tensor, scale: float = 1.0) -> Tensor:
    """Columns of `table` [1, width, vocab], the shape of the output head, so that a tied table is stored once."""
    expect("embedding: ids", ids, [None], [INT32])
    expect("embedding: table", table, [1, None, None], FLOATS, packed=True)
    _, width, vocab = table.shape
    out = ids.device.empty((*ids.shape, width)).with_live(ids.live)
    launch("embedding", "Embedding", ids, {"ids": ids, "w": table, "out": out}, first=0, vocab=vocab, scale=scale)
    return out


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    expect("rms_norm: x", x)
    expect("rms_norm: gain", gain, x.shape[-1:])
    out = like(x)
    launch("rms_norm", "RMSNorm", x, {"x": x.rows(), "gain": gain, "out": out.rows()}, eps=eps)
    return out


def rope_angles(positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
    """[tokens, head_dim]: the cosines and then the sines, made once per step for all layers."""
    expect("rope_angles: positions", positions, [None], [INT32])
    expect("rope_angles: frequencies", frequencies, [None])
    out = positions.device.empty((*positions.shape, 2 * frequencies.shape[0])).with_live(positions.live)
    launch(
        "rope_angles", "RopeAngles", out, {"positions": positions, "frequencies": frequencies, "out": out}, scale=scale
    )
    return out


def rope(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate every head of x [tokens, heads * head_dim]. Element i pairs with element i + head_dim / 2."""
    expect("rope: x", x, [None, None])
    expect("rope: angles", angles, [x.shape[0], None])
    dim = angles.shape[1]
    if dim == 0 or dim % 2 or x.shape[1] % dim:
        raise RingmillError(f"rope: x {x.shape} is not made of heads of the even width {dim}")
    out = like(x)
    launch("rope", "Rope", x, {"x": x, "angles": angles, "out": out})
    return out
