"""What every mesh has in common, wherever its members are."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import numpy as np

from ..arrays import FLOAT16, TILE, Array, Shape, dense_strides
from ..base import Device
from ..errors import RingmillError
from ..formats import Format
from ..matrix import Matrix, SubMatrix
from ..op import Op
from ..store.weights import CachedMatrix
from ..tensor import Storage, Tensor
from ..workload import Bound
from .divide import divide
from .memory import Copies, Shards, cut

T = TypeVar("T")


@dataclass(frozen=True)
class MeshOp(Op):
    """One op as divided among the members. Its own fields are the first member's part, which a profile shows."""

    parts: Sequence[Op] = ()
    serial: int = 0  # the same on every rank


class Mesh(Device):
    """Between workloads every tensor but the weights and the KV cache is whole on every member."""

    def __init__(self, members: int, here: dict[int, Device]) -> None:
        super().__init__()
        self.members, self._here = members, here  # those in this process, by number
        self.threads = sum(member.threads for member in here.values())
        self._op_serials = count()

    @abstractmethod
    def _on_each(self, function: Callable[[int, Device], T]) -> list[T]:
        """The results of the members in this process."""

    @abstractmethod
    def _bind_steps(self, steps: Sequence[MeshOp]) -> Bound: ...

    def _from_all(self, doing: str, values: list[T]) -> list[T]:
        """All-gather one value per member. `values` holds those of the members in this process."""
        return values

    @property
    def reporter(self) -> Device:
        return next(iter(self._here.values()))

    def packed_bytes(self, matrix: Matrix, format: Format) -> int:
        return self.reporter.packed_bytes(matrix, format)

    def cache(self, shape: Shape, dtype: np.dtype[Any] = FLOAT16) -> Tensor:
        self._check_host_access("allocation")
        (pages, heads, *rest), bounds = shape, cut(shape[1], self.members)
        owns = [(device, bounds[member + 1] - bounds[member]) for member, device in self._here.items()]
        shards = Shards([device.cache((pages, own, *rest), dtype) if own else None for device, own in owns])
        storage = Storage(math.prod(shape) * dtype.itemsize, shards, mesh_heads=heads)
        return Tensor(self, storage, shape, dtype, dense_strides(shape, dtype))

    def forget_weights(self) -> None:
        for member in self._here.values():
            member.forget_weights()

    def close(self) -> None:
        super().close()
        for member in self._here.values():
            member.close()

    def _pack(self, matrix: Matrix, format: Format) -> Tensor:
        shape = experts, inputs, outputs = max(matrix.experts, 1), matrix.inputs, matrix.outputs

        def load(member: int, device: Device) -> Tensor | None:
            if experts > 1:
                first, end = cut(experts, self.members)[member : member + 2]
                part = SubMatrix(matrix, end - first, outputs, inputs, matrix.dtype, first, 0)
            else:
                first, end = cut(outputs, self.members, TILE)[member : member + 2] if outputs > TILE else (0, outputs)
                part = SubMatrix(matrix, 0, end - first, inputs, matrix.dtype, 0, first)
            own = matrix.shard(part, member) if isinstance(matrix, CachedMatrix) else part
            return device.weights(own, format=format) if first < end else None

        shards = self._on_each(load)
        doing = f"loading {shape} of {matrix.dtype} as {format if format.quantised else 'exact'}"
        nbytes = sum(self._from_all(doing, [shard.storage.nbytes if shard else 0 for shard in shards]))
        return self._packed(matrix, format, Storage(nbytes, Shards(shards)))

    def _allocate(self, nbytes: int) -> Copies:
        return Copies([Storage(nbytes, member._allocate(nbytes)) for member in self._here.values()])

    def _write(self, tensor: Tensor, array: Array) -> None:
        memory = tensor.storage.memory
        if isinstance(memory, Copies):
            for place, member in enumerate(self._here.values()):
                member._write(memory.on(place, member, tensor), array)
            return
        whole, view = self._assemble(tensor)
        view[...], bounds = array, cut(whole.shape[1], self.members)
        for (number, member), shard in zip(self._here.items(), memory.tensors, strict=True):
            if shard:
                member._write(shard, whole[:, bounds[number] : bounds[number + 1]])

    def _read(self, tensor: Tensor) -> Array:
        memory = tensor.storage.memory
        if isinstance(memory, Copies):
            return self.reporter._read(memory.on(0, self.reporter, tensor))
        return self._assemble(tensor)[1].copy()

    def _assemble(self, tensor: Tensor) -> tuple[Array, Array]:
        """A whole KV cache on the host, and a view's place in it. Serving never needs this."""
        parts = self._from_all("reading a cache", [shard and shard.numpy() for shard in tensor.storage.memory.tensors])
        whole = np.concatenate([part for part in parts if part is not None], axis=1)
        return whole, np.ndarray(tensor.shape, tensor.dtype, whole.data, tensor.offset, tensor.strides)

    def _arrange(self, ops: Sequence[Op], scratch: Collection[Storage]) -> Sequence[MeshOp]:
        steps = list(divide(ops, scratch, self.members, self._here))
        return [MeshOp(**vars(parts[0]), parts=parts, serial=next(self._op_serials)) for parts in steps]

    def _bind(self, ops: Sequence[Op]) -> Bound:
        steps = [op for op in ops if isinstance(op, MeshOp)]
        if len(steps) < len(ops):
            raise RingmillError(f"{self.name} runs only the workloads that it has captured")
        return self._bind_steps(steps)
