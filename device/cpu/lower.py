"""Turns an op into the addresses, strides and numbers that its native kernel takes."""

from typing import Any

import numpy as np

from ..tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, TILE, Shape, Tensor, ceil_div
from ..workload import Op

View = tuple[int, int, Shape, Shape]  # address, type, shape, strides in bytes
Call = tuple[str, dict[str, View], dict[str, float]]

NATIVE_TYPES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2, INT32: 3}  # enum Type in native/call.h
_BF16_PAIR = 4
_WEIGHTS = ("w", "gate")


def lower(op: Op) -> Call:
    views = {name: _panels(t) if name in _WEIGHTS else _plain(t) for name, t in op.tensors.items()}
    numbers = op.numbers
    if op.kind == "matmul":
        spec = op.tensors["out"].shard_spec
        numbers = numbers | {"shard_width": spec.shard_shape[1] if spec else TILE}
    return op.kind, views, numbers


def packed_layout(shape: Shape, dtype: np.dtype[Any]) -> tuple[int, Shape, Shape]:
    """The native type, shape and strides of [experts, K, N] weights packed as [experts, panels, steps, TILE].

    A panel is contiguous, so a worker reads one stream. A step is one row of K, or two for bf16.
    """
    experts, inputs, outputs = shape
    kind, depth = (_BF16_PAIR, 2) if dtype == BFLOAT16 else (NATIVE_TYPES[dtype], 1)
    panels, steps, word = ceil_div(outputs, TILE), ceil_div(inputs, depth), depth * dtype.itemsize
    return kind, (experts, panels, steps, TILE), (panels * steps * TILE * word, steps * TILE * word, TILE * word, word)


def plain_view(address: int, kind: int, shape: Shape, strides: Shape) -> View:
    missing = 4 - len(shape)
    return address, kind, (*shape, *(1,) * missing), (*strides, *(0,) * missing)


def _address(tensor: Tensor) -> int:
    return int(tensor.storage.memory.ctypes.data) + tensor.offset


def _plain(tensor: Tensor) -> View:
    return plain_view(_address(tensor), NATIVE_TYPES[tensor.dtype], tensor.shape, tensor.strides)


def _panels(tensor: Tensor) -> View:
    if tensor.packed:
        return _address(tensor), *packed_layout(tensor.shape, tensor.dtype)
    # Row-major weights are panels too, whose steps lie a row apart.
    (experts, inputs, outputs), (expert, row, item) = tensor.shape, tensor.strides
    shape = (experts, ceil_div(outputs, TILE), inputs, TILE)
    return _address(tensor), NATIVE_TYPES[tensor.dtype], shape, (expert, TILE * item, row, item)
