"""What devices that keep their tensors in this process's memory have in common."""

from collections.abc import Iterator

import numpy as np

from . import machine
from .base import SLICE_BYTES, Device, Matrix
from .tensor import TILE, Array, Tensor


def view(tensor: Tensor) -> Array:
    """The tensor's own memory as an array."""
    if 0 in tensor.shape:
        return np.empty(tensor.shape, tensor.dtype)
    return np.ndarray(tensor.shape, tensor.dtype, tensor.storage.memory, tensor.offset, tensor.strides)


def slices(matrix: Matrix) -> Iterator[tuple[int, int, int]]:
    """(expert, start, stop) for runs of whole tiles of outputs that cover the matrix."""
    step = max(SLICE_BYTES // (matrix.inputs * matrix.dtype.itemsize * TILE), 1) * TILE
    for expert in range(max(matrix.experts, 1)):
        for start in range(0, matrix.outputs, step):
            yield expert, start, min(start + step, matrix.outputs)


class HostDevice(Device):
    def free_memory(self) -> int:
        return machine.free_memory()

    def _write(self, tensor: Tensor, array: Array) -> None:
        view(tensor)[...] = array

    def _read(self, tensor: Tensor) -> Array:
        return view(tensor).copy()
