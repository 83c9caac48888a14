"""The unpadded gather_in0 matmul.

The activation is sharded by width and the weights by output column. Each weight shard gathers the whole activation and
makes its own columns, so the result is sharded as the weights are. Padding never reaches a result.
"""

from typing import NamedTuple

from ..device import RingmillError, Tensor
from ..device.arrays import FLOATS, INT32
from ..device.features import Feature
from ..device.kinds.matmul import ACTIVATIONS, MATMUL
from .launch import expect, launch


class Norm(NamedTuple):
    """An RMSNorm that a matmul applies to x as it gathers it."""

    gain: Tensor
    eps: float


class Gating(NamedTuple):
    """How a gate scales its value: by silu, gelu (the tanh form) or gelu_erf (the exact one) of itself.

    Or as gpt-oss's clamped_silu does: (clip(value, -limit, limit) + 1) * g * sigmoid(sharpness * g), where g is
    min(gate, limit).
    """

    activation: str = "silu"
    sharpness: float = 1.0
    limit: float = 0.0


SWIGLU = Gating()
_CODES = {
    None: "Matmul",
    "silu": "MatmulSiLU",
    "relu": "MatmulReLU",
    "squared_relu": "MatmulSquaredReLU",
    "gelu": "MatmulGELU",
    "gelu_tanh": "MatmulGELUTanh",
}
_FEATURES = {"squared_relu": Feature.SQUARED_RELU, "gelu": Feature.GELU, "gelu_tanh": Feature.GELU}
GATE_FEATURES = {"gelu": Feature.GELU, "gelu_erf": Feature.GELU, "clamped_silu": Feature.CLAMPED_GATE}


def matmul(
    x: Tensor,
    w: Tensor,
    *,
    norm: Norm | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    activation: str | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """`residual + scale * activation(x @ w + bias)`, for float32 x [..., K] and w [K, N], or [1, ..., K, N].

    `activation` is silu, relu, squared_relu, gelu (the exact one), gelu_tanh or None. `bias` is [N], or [rows, N].
    With an `order`, row k of w meets x[..., order[k]].
    """
    if activation not in _CODES:
        raise RingmillError(f"matmul: activation is {activation!r}; choose one of {', '.join(map(str, _CODES))}")
    return project(x, w, norm, bias, residual=residual, scale=scale, activation=activation, order=order)


def swiglu(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    *,
    norm: Norm | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    gating: Gating = SWIGLU,
    order: Tensor | None = None,
) -> Tensor:
    """`silu(x @ gate + gate_bias) * (x @ up + up_bias)`, as one kernel."""
    return project(x, up, norm, up_bias, gate, gate_bias, gating, order=order)


def head_matmul(x: Tensor, w: Tensor) -> Tensor:
    """Each head of x [rows, heads * K] times its own matrix of w [heads, K, N], which gives [rows, heads * N]."""
    expect("head_matmul: w", w, [None] * 3, FLOATS, packed=True)
    heads, depth, width = w.shape
    expect("head_matmul: x", x, [None, heads * depth])
    if 0 in w.shape:
        raise RingmillError(f"head_matmul: w has shape {w.shape}; no axis may be empty")
    x.device.require(Feature.LATENT_ATTENTION)
    out = x.device.empty((x.shape[0], heads * width)).with_live(x.live)
    launch(MATMUL, "HeadMatmul", x, x=x, w=w, input_scales=w.input_scales, out=out, scale=1.0, eps=0.0, activation=0)
    return out


def project(
    x: Tensor,
    w: Tensor,
    norm: Norm | None,
    bias: Tensor | None,
    gate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    gating: Gating = SWIGLU,
    *,
    residual: Tensor | None = None,
    scale: float = 1.0,
    activation: str | None = None,
    gather: Tensor | None = None,
    offsets: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """The general matmul. Rows `offsets[e]` to `offsets[e + 1]` of `x[gather]` are multiplied by expert e."""
    code = "MatmulSwiGLU" if gate is not None else _CODES[activation]
    expect(f"{code}: x", x)
    expect(f"{code}: gather", gather, [None], [INT32], optional=True)
    expect(f"{code}: offsets", offsets, [None], [INT32], optional=True)
    if gather and gather.shape[0] and 0 in x.shape:
        raise RingmillError(f"{code}: x has shape {x.shape}, so there is no row to gather")
    stacked = _stacked(code, w, experts=offsets.shape[0] - 1 if offsets else 1)
    _, depth, width = stacked.shape
    _check_depth(code, x, depth)
    # A file may have quantised the two differently.
    mixed = any(each and each.format and each.format.record for each in (w, gate) if isinstance(each, Tensor))
    expect(f"{code}: gate", gate, w.shape, FLOATS if mixed else [w.dtype], packed=True, optional=True)
    if gate and gate.format is not w.format and not (mixed and gate.packed and w.packed):
        raise RingmillError(f"{code}: gate and up must both be packed, in the same bits, or neither")
    gain, eps = norm or (None, 0.0)
    expect(f"{code}: gain", gain, x.shape[-1:], optional=True)
    expect(f"{code}: order", order, x.shape[-1:], [INT32], optional=True)
    rows = gather or x
    shape = (*(gather.shape if gather else x.shape[:-1]), width)
    for name, each in ("bias", bias), ("gate_bias", gate_bias):
        if isinstance(each, Tensor) and each.ndim == len(shape) == 2:
            expect(f"{code}: {name}", each, [stacked.shape[0] if offsets else shape[0], width])
            x.device.require(Feature.ROW_BIAS)
        else:
            expect(f"{code}: {name}", each, [width], optional=True)
    if activation in _FEATURES:
        x.device.require(_FEATURES[activation])
    if order:
        x.device.require(Feature.INPUT_ORDER)
    expect(f"{code}: residual", residual, shape, optional=True)

    spec = w.shard_spec or x.shard_spec
    out = x.device.empty(shape, shards=spec.shards if spec else None).with_live(rows.live)
    flat = out.rows()
    flat.shard_spec = out.shard_spec
    tensors = {"x": x.rows(), "w": stacked, "out": flat, "gain": gain, "bias": bias}
    tensors |= {"gate": gate and _stacked(code, gate, stacked.shape[0]), "gate_bias": gate_bias}
    tensors |= {"residual": residual and residual.rows(), "gather": gather, "offsets": offsets, "order": order}
    tensors["input_scales"] = w.input_scales
    pagings = {name: each.storage.paging for name, each in (("w", w), ("gate", gate)) if each}
    tensors |= {f"{name}_shifts": paging.shifts for name, paging in pagings.items() if paging}
    numbers = {"scale": scale, "eps": eps}
    numbers |= _gate_numbers(code, x, gating) if gate else {"activation": _number(activation, gelu="gelu_erf")}
    launch(MATMUL, f"RMSNorm{code}" if norm else code, rows, **tensors, **numbers)
    return out


def _gate_numbers(code: str, x: Tensor, gating: Gating) -> dict[str, float]:
    if gating.activation not in ("silu", *GATE_FEATURES):
        raise RingmillError(
            f"{code}: the gate's activation is {gating.activation!r}; choose silu, gelu, gelu_erf or clamped_silu"
        )
    if gating.activation in GATE_FEATURES:
        x.device.require(GATE_FEATURES[gating.activation])
    clamp = {"sharpness": gating.sharpness, "limit": gating.limit} if gating.activation == "clamped_silu" else {}
    return {"activation": _number(gating.activation, gelu="gelu_tanh"), **clamp}


def _number(activation: str | None, gelu: str) -> int:
    """What the kernels call an activation, given which form plain "gelu" stands for."""
    return ACTIVATIONS.index(gelu if activation == "gelu" else activation)


def _stacked(code: str, w: Tensor, experts: int) -> Tensor:
    """The weights as [experts, K, N]."""
    expect(f"{code}: w", w, dtypes=FLOATS, packed=True)
    if w.ndim < 2 or 0 in w.shape:
        raise RingmillError(f"{code}: w has shape {w.shape}; it must be (K, N), neither of them 0")
    stacked = w if w.ndim == 3 else w.flatten(0, w.ndim - 2)
    if stacked.shape[0] != experts:
        raise RingmillError(f"{code}: w has shape {w.shape}; the axes before (K, N) must hold {experts} matrices")
    return stacked


def _check_depth(code: str, x: Tensor, depth: int) -> None:
    """Weights may come padded to the activation's padded width. Their extra rows are never read."""
    padded = x.shard_spec.padded_width if x.shard_spec else x.shape[-1]
    if depth not in (x.shape[-1], padded):
        allowed = f"{x.shape[-1]}" if padded == x.shape[-1] else f"{x.shape[-1]}, or {padded} if padded like x"
        raise RingmillError(f"{code}: w has {depth} rows; x {x.shape} needs {allowed}")
