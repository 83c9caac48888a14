"""What devices that keep their tensors in this process's memory have in common."""

import numpy as np

from ..arrays import Array
from ..base import Device
from ..tensor import Tensor
from . import memory


def view(tensor: Tensor) -> Array:
    """The tensor's own memory as an array."""
    if 0 in tensor.shape:
        return np.empty(tensor.shape, tensor.dtype)
    return np.ndarray(tensor.shape, tensor.dtype, tensor.storage.memory, tensor.offset, tensor.strides)


class HostDevice(Device):
    in_host_memory = True

    def host_arrays(self, cache: Tensor) -> list[Array]:
        return [view(cache)]

    def free_memory(self) -> int:
        return memory.free_memory()

    def _write(self, tensor: Tensor, array: Array) -> None:
        view(tensor)[...] = array

    def _read(self, tensor: Tensor) -> Array:
        return view(tensor).copy()
