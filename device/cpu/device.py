"""The cpu device: picks a kernel set, owns the worker pool, and binds ops to native kernels."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import machine
from ..base import Matrix
from ..errors import RingmillError
from ..host import HostDevice, slices
from ..tensor import TILE, Array, ShardSpec, Storage, Tensor, ceil_div
from ..workload import Op
from . import _kernels, memory
from .lower import NATIVE_TYPES, Call, lower, packed_layout, plain_view


class CpuDevice(HostDevice):
    def __init__(self, kernel_set: str | None, threads: int | None) -> None:
        super().__init__()
        self._kernel_set = _choose(kernel_set)
        self.name = f"cpu:{self._kernel_set}"
        self.threads = threads or machine.physical_cores()
        self._heap = memory.WeightHeap()
        try:
            self._pool = _kernels.Pool(self.threads)
        except RuntimeError as error:
            raise RingmillError(f"could not start {self.threads} threads: {error} (--threads)") from None

    def weights(self, matrix: Matrix) -> Tensor:
        self._check_host_access("write")
        shape = (max(matrix.experts, 1), matrix.inputs, matrix.outputs)
        kind, packed_shape, strides = packed_layout(shape, matrix.dtype)
        block = self._allocate_weights(shape[0] * strides[0])
        for expert, start, stop in slices(matrix):
            rows = np.ascontiguousarray(matrix.read(expert, start, stop), matrix.dtype)
            if rows.shape != (stop - start, matrix.inputs):
                raise RingmillError(f"rows {start} to {stop} of {shape} weights came with shape {rows.shape}")
            address = block.ctypes.data + expert * strides[0] + start // TILE * strides[1]
            dense = (matrix.inputs * rows.itemsize, rows.itemsize)  # NumPy's stride for an axis of size 1 is arbitrary
            views = {
                "source": plain_view(rows.ctypes.data, NATIVE_TYPES[matrix.dtype], rows.shape, dense),
                "out": plain_view(address, kind, (ceil_div(len(rows), TILE), *packed_shape[2:]), strides[1:]),
            }
            self._program([("pack", views, {})])(np.empty((1, 2), np.int64))
        # One tile to a shard, whatever the thread count: small items balance best.
        spec = ShardSpec.of(shape, packed_shape[1])
        return Tensor(self, Storage(len(block), block), shape, matrix.dtype, (0, 0, 0), shard_spec=spec, packed=True)

    def close(self) -> None:
        if not self._closed:
            super().close()
            del self._pool, self._heap

    def _allocate(self, nbytes: int, sparse: bool) -> Array:
        return memory.allocate(nbytes, huge=not sparse)

    def _allocate_weights(self, nbytes: int) -> Array:
        return self._heap.take(nbytes)

    def _bind(self, ops: Sequence[Op]) -> Callable[[Array], None]:
        return self._program([lower(op) for op in ops])

    def _program(self, calls: Sequence[Call]) -> Callable[[Array], None]:
        try:
            program = _kernels.Program(self._kernel_set, calls)
        except ValueError as error:
            raise RingmillError(str(error)) from None
        return lambda spans: self._pool.run(program, spans)


def _choose(wanted: str | None) -> str:
    available = _kernels.kernel_sets()
    if wanted is None:
        return available[0]
    if wanted in available:
        return wanted
    if wanted == "avx512" and "avx512f" in available:  # AVX-512 without the BF16 extension
        return "avx512f"
    choices = ", ".join(f"cpu:{name}" for name in available)
    raise RingmillError(f"this processor cannot run cpu:{wanted}; it runs {choices} (--device)")
