"""Reductions, broadcasts and elementwise functions. In a trace, neighbours among them fuse into one kernel.

An operand is a floating-point tensor or a number. Shapes broadcast as in NumPy, and results are float32.
"""

from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from ..device import RingmillError, Tensor
from ..device.arrays import FLOATS
from ..device.features import Feature
from ..device.kinds.formula import REDUCERS, single
from .launch import expect

Operand = Tensor | float


def reduce(x: Tensor, axis: int = -1, kind: str = "sum") -> Tensor:
    """The sum, mean, max or min along an axis, which stays in the result with size 1."""
    expect("reduce: x", x, dtypes=FLOATS, strided=True)
    if kind not in REDUCERS:
        raise RingmillError(f"reduce: kind is {kind!r}; choose one of {', '.join(REDUCERS)}")
    if not (isinstance(axis, Integral) and -x.ndim <= axis < x.ndim):
        raise RingmillError(f"reduce: axis is {axis!r}; x {x.shape} has the axes {-x.ndim} to {x.ndim - 1}")
    axis = int(axis) % x.ndim
    if x.shape[axis] == 0:
        raise RingmillError(f"reduce: x has shape {x.shape}, so there is nothing along axis {axis} to reduce")
    if axis == 0 and x.live:
        raise RingmillError("reduce: x has rows that only fill a trace, so it cannot be reduced along axis 0")
    out = x.device.empty((*x.shape[:axis], 1, *x.shape[axis + 1 :])).with_live(x.live)
    return _launch(kind, [x], out, axis)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view that repeats x along its axes of size 1, and along new ones in front. It runs no kernel."""
    expect("broadcast: x", x, dtypes=None, strided=True)
    if not (isinstance(shape, Sequence) and all(isinstance(size, Integral) and size >= 0 for size in shape)):
        raise RingmillError(f"broadcast: shape is {shape!r}; it must be a list of sizes")
    return x.expand(tuple(map(int, shape)))


def add(a: Operand, b: Operand) -> Tensor:
    return _elementwise("add", a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    return _elementwise("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    return _elementwise("multiply", a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return _elementwise("divide", a, b)


def sqrt(x: Tensor) -> Tensor:
    return _elementwise("sqrt", x)


def exp(x: Tensor) -> Tensor:
    return _elementwise("exp", x)


def clip(x: Tensor, limit: float) -> Tensor:
    """To within ±limit."""
    return clamp(x, -limit, limit)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """To between `low` and `high`, which may be infinite. A NaN stays one."""
    x.device.require(Feature.CLIP)
    return _elementwise("minimum", _elementwise("maximum", x, low), high)


def clear(x: Tensor) -> Tensor:
    """Record an op that zeroes x. That is needed only during a capture, since other new tensors start as zeros."""
    return x if x.storage.memory is not None else _launch("add", [0.0, 0.0], x)


def _elementwise(function: str, *operands: Operand) -> Tensor:
    for name, operand in zip("ab" if len(operands) == 2 else "x", operands, strict=True):
        if not isinstance(operand, Real):
            expect(f"{function}: {name}", operand, dtypes=FLOATS, strided=True)  # type: ignore[arg-type]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        raise RingmillError(f"{function}: there are only numbers; put one on the device with device.tensor()")
    try:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        raise RingmillError(f"{function}: shapes {tensors[0].shape} and {tensors[1].shape} do not broadcast") from None
    spread = [operand.expand(shape) if isinstance(operand, Tensor) else operand for operand in operands]
    shards = next((t.shard_spec.shards for t in tensors if t.shard_spec and t.shape[-1] == shape[-1]), None)
    live = next((t.live for t in spread if isinstance(t, Tensor) and t.live), None)
    return _launch(function, spread, tensors[0].device.empty(shape, shards=shards).with_live(live))


def _launch(function: str, operands: Sequence[Operand], out: Tensor, axis: int | None = None) -> Tensor:
    if 0 not in out.shape:
        out.device.submit(single(function, operands, out, axis))
    return out
