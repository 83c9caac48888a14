"""The cpu device: picks a kernel set, owns the worker pool, and binds ops to native kernels."""

import math
from collections.abc import Sequence

import numpy as np

from ..arrays import BFLOAT16, TILE, Array, ceil_div
from ..errors import RingmillError
from ..formats import EXACT, Format
from ..host import numa
from ..host.cores import physical_cores
from ..host.device import HostDevice
from ..matrix import Matrix, read_slices
from ..tensor import Storage, Tensor
from ..workload import Bound, Op, Timeline
from . import _kernels, memory
from .joining import join
from .lower import Call, lower, plain_view
from .packing import NATIVE_TYPES, Layout, compressed_bytes_per_weight


class CpuDevice(HostDevice):
    has_probe = True
    codes_bf16 = True  # in 12 bits, where a panel and the kernel set gain by it

    def __init__(self, kernel_set: str | None, threads: int | None) -> None:
        super().__init__()
        self._kernel_set = _choose(kernel_set)
        self.name = f"cpu:{self._kernel_set}"
        self.threads = threads or physical_cores()
        self._heap = memory.WeightHeap()
        try:
            self.pool = _kernels.Pool(self.threads)
        except RuntimeError as error:
            raise RingmillError(f"could not start {self.threads} threads: {error} (--threads)") from None
        self._places = numa.worker_places(self.threads, numa.nodes())
        for worker, place in enumerate(self._places[1:], 1):  # worker 0 is the caller, which is pinned while it runs
            self.pool.pin(worker, sorted(place.cpus or ()))

    def _pack(self, matrix: Matrix, format: Format) -> Tensor:
        shape = (max(matrix.experts, 1), matrix.inputs, matrix.outputs)
        layout = Layout.of(shape, format)
        block = self._allocate_weights(layout.most_bytes)
        if self._places:  # any worker may read any expert
            nbytes = shape[0] * format.expected_bytes(matrix.inputs, matrix.outputs)
            numa.place_memory(block[:nbytes], self._places, interleave=shape[0] > 1)
        offsets = block[: layout.table_bytes].view(np.int64)
        offsets[:1] = layout.table_bytes
        unused = Timeline.starting(1)
        for expert, start, rows in read_slices(matrix, self.threads):
            first = expert * layout.shape[1] + start // TILE
            address = block.ctypes.data + (0 if len(offsets) else first * layout.strides[1])
            dense = (rows.shape[1] * rows.itemsize, rows.itemsize)  # NumPy's stride for an axis of size 1 is arbitrary
            views = {
                "source": plain_view(
                    self._address(rows), NATIVE_TYPES.get(matrix.dtype, layout.kind), rows.shape, dense
                ),
                "out": plain_view(
                    address, layout.kind, (ceil_div(len(rows), TILE), layout.shape[2]), layout.strides[1:]
                ),
            }
            numbers: dict[str, float] = {"first_panel": first, "coded": self.codes_bf16}
            self._program([("pack", views, numbers)])(unused.spans, unused.workers)
        if len(offsets):
            block = self._heap.trim(block, int(offsets[shape[0] * layout.shape[1]]))
        # One tile to a shard, whatever the thread count: small work items balance best.
        return self._packed(matrix, format, Storage(len(block), block))

    def packed_bytes(self, matrix: Matrix, format: Format) -> int:
        """How far bf16 weights compress depends on their values, so this looks at one panel from the middle."""
        if not (format is EXACT[BFLOAT16] and self.codes_bf16 and self._kernel_set != "portable"):
            return super().packed_bytes(matrix, format)
        first = matrix.outputs // 2 // TILE * TILE
        panel = np.ascontiguousarray(matrix.read(matrix.experts // 2, first, min(first + TILE, matrix.outputs)))
        return math.ceil(compressed_bytes_per_weight(panel) * matrix.inputs * matrix.outputs)

    def program(self, ops: Sequence[Op], link: _kernels.Link | None = None) -> _kernels.Program:
        """The ops' kernels, for a mesh to run on its member's `pool`, or for a rehearsal."""
        return self._kernels_for(join([lower(op) for op in ops]), link)

    def close(self) -> None:
        if not self._closed:
            super().close()
            del self.pool, self._heap

    def _allocate(self, nbytes: int) -> Array:
        return memory.allocate(nbytes)

    def _address(self, array: Array) -> int:
        """Where kernels can read a host array."""
        return int(array.ctypes.data)

    def _allocate_weights(self, nbytes: int) -> Array:
        return self._heap.take(nbytes)

    def _bind(self, ops: Sequence[Op]) -> Bound:
        return self._program(join([lower(op) for op in ops]))

    def _program(self, calls: Sequence[Call]) -> Bound:
        program = self._kernels_for(calls, None)

        def run_pinned(spans: Array, workers: Array) -> None:
            with self._places[0].pinned():
                self.pool.run(program, spans, workers)

        return run_pinned if self._places else lambda spans, workers: self.pool.run(program, spans, workers)

    def _kernels_for(self, calls: Sequence[Call], link: _kernels.Link | None) -> _kernels.Program:
        try:
            return _kernels.Program(self._kernel_set, calls, link)
        except ValueError as error:
            raise RingmillError(str(error)) from None


def _choose(wanted: str | None) -> str:
    runnable, available = _kernels.runnable_sets(), _kernels.kernel_sets()
    if wanted is None:
        wanted = (available or runnable)[0]
    elif wanted == "avx512" and runnable[0].startswith(wanted):  # the most of AVX-512 that there is
        wanted = runnable[0]
    if wanted not in runnable:
        raise RingmillError(f"this processor cannot run cpu:{wanted}; it runs {_listed(runnable)} (--device)")
    if wanted not in available:
        raise RingmillError(
            f"cpu:{wanted} was left out of this build, which has {_listed(_kernels.built_sets())}; "
            "run `make kernels` or `pip install .` in the checkout to build every kernel set (--device)"
        )
    return wanted


def _listed(kernel_sets: list[str]) -> str:
    return ", ".join(f"cpu:{name}" for name in kernel_sets)
