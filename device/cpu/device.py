"""The cpu device: picks a kernel set, owns the worker pool, and binds ops to native kernels."""

import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from ..arrays import BFLOAT16, TILE, Array, ceil_div
from ..errors import RingmillError
from ..formats import EXACT, Format, Indexed
from ..host import numa
from ..host.cores import physical_cores
from ..host.device import HostDevice
from ..matrix import Matrix, SubMatrix, read_slices
from ..op import Op
from ..store.entry import checksum
from ..store.weights import CachedMatrix
from ..tensor import Storage, Tensor
from ..workload import Bound, ExpertCounts, Timeline
from . import _kernels, cached, memory
from .joining import join
from .lower import Call, plain_view
from .packing import NATIVE_TYPES, Layout, compressed_bytes_per_weight
from .pager import PagedMatrix, Pager


class CpuDevice(HostDevice):
    has_probe = caches_weights = True
    codes_bf16 = True  # in 12 bits, where a panel and the kernel set gain by it

    def __init__(self, kernel_set: str | None, threads: int | None) -> None:
        super().__init__()
        self._kernel_set = _choose(kernel_set)
        self.name = f"cpu:{self._kernel_set}"
        self.threads = threads or physical_cores()
        self._heap = memory.WeightHeap()
        self._codebooks: dict[Format, Array] = {}
        self._pager: Pager | None = None
        try:
            self.pool = _kernels.Pool(self.threads)
        except RuntimeError as error:
            raise RingmillError(f"could not start {self.threads} threads: {error} (--threads)") from None
        self._places = numa.worker_places(self.threads, numa.nodes())
        for worker, place in enumerate(self._places[1:], 1):  # worker 0 is the caller, which is pinned while it runs
            self.pool.pin(worker, sorted(place.cpus or ()))

    @property
    def build(self) -> tuple[object, ...]:
        return self.name, self.codes_bf16, _library_checksum()

    def page_experts(self, layers: int, experts: int, nbytes: int) -> None:
        self._pager = Pager(self, layers, experts, nbytes)

    def paged_weights(self, matrices: Sequence[tuple[CachedMatrix, Format]]) -> list[Tensor]:
        assert self._pager
        paged, tables = zip(*(self._paged(*each) for each in matrices), strict=True)
        return [
            self._packed(matrix, format, Storage(own.bounds[-1], table, paging=paging, codebook=self._codebook(format)))
            for (matrix, format), own, table, paging in zip(
                matrices, paged, tables, self._pager.add_layer(paged), strict=True
            )
        ]

    def forget_weights(self) -> None:
        if self._pager:
            self._pager.close()
        self._pager, self._heap = None, memory.WeightHeap()

    def share_workers(self, pools: dict[int, _kernels.Pool]) -> None:
        self.pool = pools.setdefault(self.threads, self.pool)

    def take_expert_counts(self) -> ExpertCounts | None:
        return self._pager.take_counts() if self._pager else None

    def _pack(self, matrix: Matrix, format: Format) -> Tensor:
        layout = _layout(matrix, format)
        block, experts = self._allocate_weights(layout.most_bytes), layout.shape[0]
        if self._places:  # any worker may read any expert
            nbytes = experts * format.expected_bytes(matrix.inputs, matrix.outputs)
            numa.place_memory(block[:nbytes], self._places, interleave=experts > 1)
        if not isinstance(matrix, CachedMatrix):
            size = len(self._pack_into(block, matrix, layout))
        elif not (size := cached.read(matrix, layout, block, self.threads)):
            size = len(packed := self._pack_into(block, matrix, layout))
            cached.write(matrix, layout, packed)
        block = self._heap.trim(block, size) if layout.table_bytes else block
        # One tile to a shard, whatever the thread count: small work items balance best.
        return self._packed(matrix, format, Storage(len(block), block, codebook=self._codebook(format)))

    def _map(self, matrix: CachedMatrix, format: Format) -> Tensor | None:
        layout = _layout(matrix, format)
        if (block := cached.mapped(matrix, layout)) is None:
            pack = partial(self._pack_apart, format=format)
            cached.write_for_mapping(matrix, format, self.packed_bytes(matrix, format), pack)
            if (block := cached.mapped(matrix, layout)) is None:
                return None
        return self._packed(matrix, format, Storage(len(block), block, codebook=self._codebook(format)))

    def _codebook(self, format: Format) -> Array | None:
        """All the matrices of a format share one copy, which therefore stays in the processor's cache."""
        if isinstance(format, Indexed) and format not in self._codebooks:
            self._codebooks[format] = self._allocate(format.codebook.nbytes).view(np.int8)
            self._codebooks[format][:] = format.codebook
        return self._codebooks.get(format)

    def _paged(self, matrix: CachedMatrix, format: Format) -> tuple[PagedMatrix, Array]:
        """Make sure that the cache has the matrix. Only its table stays in memory."""
        layout = _layout(matrix, format)
        table = memory.allocate(layout.table_bytes)
        if not (reader := cached.open_experts(matrix, table, layout)):
            packed = self._pack_apart(matrix, format)
            table[:] = packed[: layout.table_bytes]
            cached.write(matrix, layout, packed)
            reader = cached.open_experts(matrix, table, layout)
        bounds, repack = cached.expert_bounds(layout, table), partial(self._repack, matrix, format)
        return PagedMatrix(table.ctypes.data, bounds, reader, matrix.model.store, repack), table

    def _repack(self, matrix: CachedMatrix, format: Format, expert: int) -> Array:
        """It is called in the middle of a replay, so it needs workers of its own."""
        one = SubMatrix(matrix, 0, matrix.outputs, matrix.inputs, matrix.dtype, expert, 0)
        with CpuDevice(self._kernel_set, 1) as helper:
            packed = helper._pack_apart(one, format)
        matrix.model.check()
        return packed[_layout(one, format).table_bytes :]

    def _pack_apart(self, matrix: Matrix, format: Format) -> Array:
        """Into memory of its own, which is free again once the array is dropped."""
        layout = _layout(matrix, format)
        return self._pack_into(memory.allocate(layout.most_bytes), matrix, layout)

    def _pack_into(self, block: Array, matrix: Matrix, layout: Layout) -> Array:
        """Returns the part of the block that it has filled."""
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
            numbers: dict[str, float] = {"first_panel": first, "coded": self.codes_bf16, "tries": layout.tries}
            self._program([("pack", views, numbers)])(unused.spans, unused.workers)
        return block[: int(offsets[layout.shape[0] * layout.shape[1]])] if len(offsets) else block

    def packed_bytes(self, matrix: Matrix, format: Format) -> int:
        """How far bf16 weights compress depends on their values, so this looks at one panel from the middle."""
        if not (format is EXACT[BFLOAT16] and self.codes_bf16 and self._kernel_set != "portable"):
            return super().packed_bytes(matrix, format)
        first = matrix.outputs // 2 // TILE * TILE
        panel = np.ascontiguousarray(matrix.read(matrix.experts // 2, first, min(first + TILE, matrix.outputs)))
        return math.ceil(compressed_bytes_per_weight(panel) * matrix.inputs * matrix.outputs)

    def program(self, ops: Sequence[Op], link: _kernels.Link | None = None) -> _kernels.Program:
        """The ops' kernels, for a mesh to run on its member's `pool`, or for a rehearsal."""
        return self._kernels_for(join(ops), link)

    def close(self) -> None:
        if not self._closed:
            self.forget_weights()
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
        run = self._program(join(ops))
        if not (pager := self._pager):
            return run

        def run_checked(spans: Array, workers: Array) -> None:
            run(spans, workers)
            pager.check()

        return run_checked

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


def _layout(matrix: Matrix, format: Format) -> Layout:
    return Layout.of((max(matrix.experts, 1), matrix.inputs, matrix.outputs), format)


@cache
def _library_checksum() -> int:
    return checksum(Path(_kernels.__file__).read_bytes())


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
