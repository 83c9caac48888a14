"""What devices that keep their tensors in this process's memory have in common."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import product

import numpy as np

from . import machine
from .base import Device, Matrix
from .errors import RingmillError
from .tensor import TILE, Array, Tensor

SLICE_BYTES = 8 << 20  # or a tile of rows for each thread, if that is more
_MOST_READERS = 4


def view(tensor: Tensor) -> Array:
    """The tensor's own memory as an array."""
    if 0 in tensor.shape:
        return np.empty(tensor.shape, tensor.dtype)
    return np.ndarray(tensor.shape, tensor.dtype, tensor.storage.memory, tensor.offset, tensor.strides)


def read_slices(matrix: Matrix, threads: int) -> Iterator[tuple[int, int, Array]]:
    """(expert, first output, rows) for runs of whole tiles that cover the matrix. Threads read a little ahead."""
    step = max(SLICE_BYTES // (matrix.inputs * matrix.dtype.itemsize * TILE * threads), 1) * TILE * threads

    def read(expert: int, start: int) -> tuple[int, int, Array]:
        stop = min(start + step, matrix.outputs)
        rows = np.ascontiguousarray(matrix.read(expert, start, stop), matrix.dtype)
        if rows.shape != (stop - start, matrix.inputs):
            raise RingmillError(f"rows {start} to {stop} of {matrix.inputs} inputs came with shape {rows.shape}")
        return expert, start, rows

    readers = min(threads, _MOST_READERS)
    with ThreadPoolExecutor(readers) as pool:
        pending: deque[Future[tuple[int, int, Array]]] = deque()
        for where in product(range(max(matrix.experts, 1)), range(0, matrix.outputs, step)):
            pending.append(pool.submit(read, *where))
            if len(pending) > readers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class HostDevice(Device):
    def free_memory(self) -> int:
        return machine.free_memory()

    def _write(self, tensor: Tensor, array: Array) -> None:
        view(tensor)[...] = array

    def _read(self, tensor: Tensor) -> Array:
        return view(tensor).copy()
