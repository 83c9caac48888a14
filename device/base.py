"""The interface that every device stands behind."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .arrays import FLOAT16, FLOAT32, FLOATS, INT8, INT32, TILE, Array, Shape, ceil_div, dense_strides
from .errors import RingmillError
from .features import Feature
from .formats import EXACT, GROUPED, KV_FORMATS, QUANTISED, ROUGH_Q3, ROUGH_Q4, Format, KvFormat
from .kinds.formula import fuse
from .matrix import Matrix
from .op import Op
from .store.weights import CachedMatrix
from .tensor import ShardSpec, Storage, Tensor
from .workload import Bound, ExpertCounts, Timeline, Trace, Workload

ALIGNMENT = 64
T = TypeVar("T")


class Device(ABC):
    """Holds tensors and runs workloads on them. One thread uses a device at a time."""

    name: str
    threads: int
    members = 1  # the devices in a mesh
    # What its matmul reads.
    formats: tuple[Format, ...] = (*EXACT.values(), *QUANTISED, ROUGH_Q3, ROUGH_Q4, *GROUPED.values())
    kv_formats: tuple[KvFormat, ...] = tuple(KV_FORMATS.values())
    features = frozenset(Feature)
    memory_name = "memory"
    row_bytes = 0  # working memory that the device reserves for each row and each output of a step
    computes = True  # false for the mock, which only counts costs
    has_probe = False  # whether perf/limits.py can measure it
    times_workers = False  # set it to fill Timeline.workers
    caches_weights = False  # whether it reads a CachedMatrix from disk, and can page experts
    in_host_memory = False  # whether it has `host_arrays`

    def __init__(self) -> None:
        self._recording: Workload | None = None
        self._watcher: Callable[[Op], None] | None = None
        self._closed = False
        self.resources = ExitStack()  # closed with the device

    def __str__(self) -> str:
        return f"{self.name}, {self._counted_threads()}"

    @property
    def build(self) -> tuple[object, ...]:
        """What decides its results' bits, apart from the Python code."""
        return (self.name,)

    def require(self, feature: Feature) -> None:
        if feature not in self.features:
            raise RingmillError(f"{self.name} has no kernel for this model's {feature}; use cpu (--device)")

    def require_kv(self, format: KvFormat, dim: int) -> None:
        if format not in self.kv_formats:
            raise RingmillError(f"{self.name} has no kernels for a {format.name} KV cache; use f16 (--kv-cache)")
        format.check(dim)

    def _kernel(self, op: Op, kernels: Mapping[str, T]) -> T:
        if op.kind.name not in kernels:
            raise RingmillError(f"{self.name} has no kernel for the op {op.kind.name}; use cpu (--device)")
        return kernels[op.kind.name]

    def _counted_threads(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)}"

    # What a back end supplies.

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that can still be allocated."""

    @abstractmethod
    def _pack(self, matrix: Matrix, format: Format) -> Tensor: ...

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any:
        """Zeroed memory that can be sliced by bytes. Where it can, it takes up room only once it is written."""

    @abstractmethod
    def _write(self, tensor: Tensor, array: Array) -> None: ...

    @abstractmethod
    def _read(self, tensor: Tensor) -> Array: ...

    @abstractmethod
    def _bind(self, ops: Sequence[Op]) -> Bound:
        """Resolve the ops' kernels and arguments."""

    def packed_bytes(self, matrix: Matrix, format: Format) -> int:
        """What each expert's matrix will take here, known before it is loaded."""
        return format.nbytes(matrix.inputs, matrix.outputs)

    def forget_weights(self) -> None:  # noqa: B027
        """Say that none of the weights so far will be used again, so that their memory can go with their tensors."""

    def share_workers(self, pools: dict[int, Any]) -> None:  # noqa: B027
        """From here on, run on the same threads as the other devices that were given `pools`. They must take turns."""

    # What uses the disk.

    def host_arrays(self, cache: Tensor) -> list[Array]:
        """The very memory of a KV cache, as arrays [pages, ...], for other threads to copy pages from and to."""
        raise NotImplementedError

    def page_experts(self, layers: int, experts: int, nbytes: int) -> None:
        """Set this much memory aside for the experts of `paged_weights`, which is then called once for each layer."""
        raise NotImplementedError

    def paged_weights(self, matrices: Sequence[tuple[CachedMatrix, Format]]) -> list[Tensor]:
        """As `weights`, for a layer's gate, up and down, whose experts stay on disk until a step needs them."""
        raise NotImplementedError

    def _map(self, matrix: CachedMatrix, format: Format) -> Tensor | None:
        """As `_pack`, but the tensor's memory is its file in the cache. None if the cache cannot take it."""
        raise NotImplementedError

    def take_expert_counts(self) -> ExpertCounts | None:
        """Since the last call, if experts are paged."""
        return None

    # What a mesh changes.

    @property
    def reporter(self) -> Device:
        """The member whose kernels a timeline describes."""
        return self

    def cache(self, shape: Shape, dtype: np.dtype[Any] = FLOAT16) -> Tensor:
        """Allocate [pages, heads, ...]. A mesh shards it by head."""
        return self.empty(shape, dtype)

    def largest_share(self, count: int) -> float:
        """When this many heads, experts or tiles are sharded, the fraction that must fit in `free_memory`."""
        return 1.0

    def lead(self) -> None:  # noqa: B027
        """Say that every workload is recorded. Under MPI only rank 0 returns: the others work for it, then exit."""

    def abandon(self) -> None:  # noqa: B027
        """Say that the caller has failed for good, so that no other process waits for it."""

    def _arrange(self, ops: Sequence[Op], scratch: Collection[Storage]) -> Sequence[Op]:
        """Rewrite the ops for this device, by fusing or sharding them. `scratch` is not read after the last one."""
        return ops

    # Memory.

    def weights(self, matrix: Matrix, format: Format | None = None, resident: bool = True) -> Tensor:
        """Load a matrix slice by slice, as [experts, inputs, outputs], in the layout that matmul reads fastest.

        It keeps its values, unless a `format` asks for it to be quantised. A table that only `ops.embedding` reads
        need not be `resident`: if it is in the cache, a device that `caches_weights` leaves it there.
        """
        self._check_host_access("write")
        if format and not (format in self.formats and (format.quantised or format is EXACT.get(matrix.dtype))):
            raise RingmillError(f"{self.name} cannot store {matrix.dtype} weights as {format}")
        takes = (format.record,) if format and format.record is not None else FLOATS
        if matrix.dtype not in takes or min(matrix.inputs, matrix.outputs) < 1:
            raise RingmillError(f"{matrix.outputs} x {matrix.inputs} of {matrix.dtype} cannot be a matmul's weights")
        format = format or EXACT[matrix.dtype]
        if not resident and self.caches_weights and isinstance(matrix, CachedMatrix):
            return self._map(matrix, format) or self._pack(matrix.whole, format)
        return self._pack(matrix, format)

    def empty(self, shape: Shape, dtype: DTypeLike = FLOAT32, shards: int | None = None) -> Tensor:
        """Allocate a tensor. It holds zeros, unless it is made during a capture.

        Shards lie side by side, so a sharded tensor is one whose rows are padded to all of its shards' width.
        """
        self._check_open()
        dtype = np.dtype(dtype)
        sizes = isinstance(shape, Sequence) and all(isinstance(size, int | np.integer) and size >= 0 for size in shape)
        if dtype not in (*FLOATS, INT32, INT8) or not (sizes and shape):
            raise RingmillError(f"a tensor cannot have shape {shape} and hold {dtype}")
        spec = None if shards is None else ShardSpec.of(shape, shards)
        stored = (*shape[:-1], spec.padded_width) if spec else shape
        storage = Storage(math.prod(stored) * dtype.itemsize)
        if self._recording is None:
            storage.memory = self._allocate(storage.nbytes)
        return Tensor(self, storage, tuple(shape), dtype, dense_strides(stored, dtype), shard_spec=spec)

    def tensor(self, values: ArrayLike, shards: int | None = None, pad: float = 0.0) -> Tensor:
        """Copy an array to the device, optionally sharded on its last axis, with `pad` in the padding."""
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise RingmillError(f"these values are not an array ({error})") from None
        array = _device_typed(array)
        self._check_host_access("write")
        tensor = self.empty(array.shape, array.dtype, shards)
        if tensor.shard_spec and pad != 0:
            if array.dtype == INT32 and not float(pad).is_integer():
                raise RingmillError(f"an int32 tensor cannot be padded with {pad}")
            shape = (*array.shape[:-1], tensor.shard_spec.padded_width)
            self.write(
                Tensor(self, tensor.storage, shape, array.dtype, tensor.strides), np.full(shape, pad, array.dtype)
            )
        self.write(tensor, array)
        return tensor

    def write(self, tensor: Tensor, array: Array) -> None:
        self._check_host_access("write")
        if tensor.packed or array.shape != tensor.shape:
            raise RingmillError(f"an array of shape {array.shape} cannot be written to {tensor}")
        if tensor.is_broadcast:
            raise RingmillError(f"{tensor} is a broadcast, whose elements share memory; write to what it repeats")
        _check_exists(tensor)
        self._write(tensor, array)

    def read(self, tensor: Tensor) -> Array:
        self._check_host_access("read")
        if tensor.packed:
            raise RingmillError(f"{tensor} is packed for matmul, and cannot be read back")
        _check_exists(tensor)
        return self._read(tensor)

    # Running.

    def submit(self, op: Op) -> None:
        """Record the op if a capture is open, and run it now otherwise."""
        self._check_open()
        for name, tensor in op.tensors.items():
            if tensor.device is not self:
                raise RingmillError(f"{op.code}: {name} is on another device; make all its tensors with the same one")
            tensor.check_bounds()
            if self._recording is None or tensor.storage.scratch:
                _check_exists(tensor)
        if self._recording is None:
            self.run(Workload([*self._arrange([op], ())]))
            if watcher := self._watcher:
                with self.watched(None):
                    watcher(op)
        else:
            self._recording.ops.append(op)

    @contextmanager
    def watched(self, watcher: Callable[[Op], None] | None) -> Iterator[None]:
        """Outside a capture, the watcher is given each op that has just run. It may read and write the op's tensors."""
        before, self._watcher = self._watcher, watcher
        try:
            yield
        finally:
            self._watcher = before

    def capture(self, function: Callable[..., Iterable[Tensor] | Tensor], *inputs: Tensor) -> Workload:
        """Record the ops of `function(*inputs)` without running them. Only the tensors it returns outlive a run."""
        self._check_open()
        if self._recording is not None:
            raise RingmillError("a capture is already open on this device")
        workload = self._recording = Workload(inputs=inputs)
        try:
            returned = function(*inputs)
            workload.outputs = tuple(returned) if isinstance(returned, Iterable) else (returned,)
        finally:
            self._recording = None
        if not all(isinstance(tensor, Tensor) for tensor in workload.outputs):
            raise RingmillError(f"a captured function must return a tensor or a list of them, not {returned!r:.60}")
        outputs = {tensor.storage for tensor in workload.outputs}
        workload.ops = fuse(workload.ops, outputs)
        offsets, size = workload.plan_memory(ALIGNMENT)
        arena = self._allocate(size)
        for storage, offset in offsets.items():
            storage.memory = arena[offset : offset + storage.nbytes]
        scratch = offsets.keys() - outputs - {tensor.storage for tensor in workload.sizes()}
        workload.ops = [*self._arrange(workload.ops, scratch)]
        for storage in scratch:
            storage.scratch = True
        return workload

    def run(self, workload: Workload, *arrays: Array) -> Timeline:
        """Launch the workload's kernels one by one."""
        self._check_host_access("run")
        workload.load(arrays)
        timeline = Timeline.starting(len(workload.ops), self.reporter.threads * self.times_workers)
        for index, op in enumerate(workload.ops):
            self._bind([op])(timeline.spans[index : index + 1], timeline.workers[index : index + 1])
        return timeline

    def compile(self, workload: Workload) -> Trace:
        """Bind the workload's kernels once, so that they replay in one call."""
        self._check_open()
        ops = tuple(workload.ops)  # `launch` holds them, and so the memory whose addresses the kernels have
        bound = self._bind(ops)

        def launch() -> Timeline:
            self._check_host_access("replay")
            timeline = Timeline.starting(len(ops), self.reporter.threads * self.times_workers)
            bound(timeline.spans, timeline.workers)
            return timeline

        return Trace(workload, launch)

    def close(self) -> None:
        self._closed = True
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _packed(self, matrix: Matrix, format: Format, storage: Storage, shard_width: int = TILE) -> Tensor:
        """The tensor for a matrix that `_pack` has laid out in `storage`."""
        shape = (max(matrix.experts, 1), matrix.inputs, matrix.outputs)
        spec = ShardSpec.of(shape, ceil_div(matrix.outputs, shard_width))
        dtype = FLOAT32 if matrix.dtype.names else matrix.dtype
        return Tensor(self, storage, shape, dtype, (0, 0, 0), shard_spec=spec, format=format)

    def _check_open(self) -> None:
        if self._closed:
            raise RingmillError(f"the {self.name} device is closed")

    def _check_host_access(self, verb: str) -> None:
        self._check_open()
        if self._recording is not None:
            raise RingmillError(f"a host {verb} during capture would be frozen into the trace; do it before or after")


def _check_exists(tensor: Tensor) -> None:
    if (tensor.storage.memory is None or tensor.storage.scratch) and 0 not in tensor.shape:
        raise RingmillError(f"{tensor} was a temporary of a capture; return it from the captured function to keep it")


def _device_typed(array: Array) -> Array:
    if array.ndim == 0:
        raise RingmillError("a tensor needs at least one axis")
    if array.dtype in FLOATS or array.dtype == INT32:
        return array
    if array.dtype.kind == "f":
        return array.astype(FLOAT32)
    if array.dtype.kind not in "iu":
        raise RingmillError(f"a tensor cannot hold {array.dtype}; use float32, float16, bfloat16 or int32")
    narrow = array.astype(INT32)
    if (narrow != array).any():
        raise RingmillError(f"{array[narrow != array][0]} does not fit in an int32 tensor")
    return narrow
