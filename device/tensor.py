"""Tensors: typed, strided views of a device's memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from .arrays import TILE, Array, Shape, ceil_div, round_up
from .errors import RingmillError
from .features import Feature
from .formats import Format


class Owner(Protocol):
    """The part of a Device that tensors and ops use."""

    name: str

    def empty(self, shape: Shape, dtype: DTypeLike = ..., shards: int | None = ...) -> Tensor: ...
    def read(self, tensor: Tensor) -> Array: ...
    def write(self, tensor: Tensor, array: Array) -> None: ...
    def submit(self, op: Any) -> None: ...
    def require(self, feature: Feature) -> None: ...


@dataclass(frozen=True)
class ShardSpec:
    """The last axis, cut into `shards` equal runs of whole tiles. The last ones may be partly or wholly padding."""

    shards: int
    shard_shape: tuple[int, int]

    @classmethod
    def of(cls, shape: Shape, shards: int) -> ShardSpec:
        if not isinstance(shards, int | np.integer) or shards < 1:
            raise RingmillError(f"shards is {shards!r}; it must be a whole number, at least 1")
        return cls(int(shards), (math.prod(shape[:-1]), round_up(ceil_div(shape[-1], int(shards)), TILE)))

    @property
    def padded_width(self) -> int:
        return self.shards * self.shard_shape[1]


@dataclass(frozen=True)
class Paging:
    """What the kernels need to use experts that are read from disk as they are wanted."""

    shifts: Tensor  # an int64 for each expert: how far it now lies from its place in the whole matrix
    arguments: dict[str, Tensor | float]  # for the kernel that waits for them


@dataclass(eq=False)
class Storage:
    """A block of device memory. One made during a capture has no `memory` until the capture ends."""

    nbytes: int
    memory: Any = None
    mesh_heads: int = 0  # of a mesh's cache, [pages, heads, ...]. Each member holds only its own
    scratch: bool = False  # a capture's temporary whose memory is reused within a run
    paging: Paging | None = None  # if it is there, `memory` holds none of the weights
    codebook: Array | None = None  # the cpu device's copy of what the codes in `memory` index


@dataclass(eq=False, repr=False, slots=True)
class Tensor:
    device: Owner
    storage: Storage
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape  # in bytes
    offset: int = 0
    shard_spec: ShardSpec | None = None
    live: Tensor | None = None  # int32 [1]: how many rows mean anything in this step; the rest only fill the bucket
    label: tuple[str, int | None] | None = None  # a weight's role and layer, for profiles
    format: Format | None = None  # of packed weights, whose layout the strides do not describe
    input_scales: Tensor | None = None  # of calibrated weights, [1 or experts, K]: what their inputs are multiplied by

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def packed(self) -> bool:
        return self.format is not None

    @property
    def is_broadcast(self) -> bool:
        if 0 not in self.strides:
            return False
        repeats = any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return repeats and self.storage.nbytes > 0

    def numpy(self) -> Array:
        """Copy to the host, without padding."""
        return self.device.read(self)

    def check_bounds(self) -> None:
        """Kernels get bare addresses, so every element of a view must lie inside its storage."""
        if self.packed or 0 in self.shape:
            return
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if (
            min(self.offset, *self.shape, *self.strides) < 0
            or self.offset + reach + self.dtype.itemsize > self.storage.nbytes
        ):
            raise RingmillError(f"{self} reaches outside its {self.storage.nbytes} bytes of memory")

    def with_live(self, live: Tensor | None) -> Tensor:
        return self if live is self.live else replace(self, live=live)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Tensor:
        cuts = key if isinstance(key, tuple) else (key,)
        if len(cuts) > self.ndim or not all(isinstance(cut, slice) and cut.step in (None, 1) for cut in cuts):
            raise RingmillError(f"a tensor takes one plain slice per axis, not {key!r}; index its .numpy() instead")
        shape, offset = list(self.shape), self.offset
        for axis, cut in enumerate(cuts):
            start, stop, _ = cut.indices(shape[axis])
            shape[axis] = max(stop - start, 0)
            offset += start * self.strides[axis] if shape[axis] else 0
        return self._view(tuple(shape), self.strides, offset)

    def every(self, step: int) -> Tensor:
        """Rows 0, step, 2 * step and so on."""
        shape, strides = (ceil_div(self.shape[0], step), *self.shape[1:]), (self.strides[0] * step, *self.strides[1:])
        return self._view(shape, strides, self.offset)

    def permute(self, *axes: int) -> Tensor:
        if sorted(axes) != list(range(self.ndim)):
            raise RingmillError(f"{axes} is not an order of the axes of {self}")
        return self._view(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def unsqueeze(self, axis: int) -> Tensor:
        shape, strides = self.shape, self.strides
        return self._view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]), self.offset)

    def expand(self, shape: Shape) -> Tensor:
        """Repeat the axes of size 1, and add axes in front, with stride 0."""
        added = len(shape) - self.ndim
        if added < 0 or any(have not in (1, want) for have, want in zip(self.shape, shape[added:], strict=True)):
            raise RingmillError(f"{self} cannot be broadcast to {shape}; only axes of size 1 can grow")
        kept = (
            stride * (have == want) for stride, have, want in zip(self.strides, self.shape, shape[added:], strict=True)
        )
        view = self._view(shape, (*(0,) * added, *kept), self.offset)
        return view.with_live(None) if added else view

    def flatten(self, start: int, stop: int) -> Tensor:
        """Merge the axes from `start` up to `stop` into one. Merging none inserts an axis of size 1."""
        stride, size = self.dtype.itemsize, 1
        for axis in reversed(range(start, stop)):
            if size == 1:
                stride = self.strides[axis]
            elif self.shape[axis] > 1 and size and self.strides[axis] != stride * size:
                raise RingmillError(
                    f"{self} is a view whose axes {start} to {stop - 1} cannot be merged without a copy"
                )
            size *= self.shape[axis]
        shape = (*self.shape[:start], size, *self.shape[stop:])
        return self._view(shape, (*self.strides[:start], stride, *self.strides[stop:]), self.offset)

    def unflatten(self, axis: int, *sizes: int) -> Tensor:
        """Cut an axis into several."""
        if math.prod(sizes) != self.shape[axis]:
            raise RingmillError(f"axis {axis} of {self} cannot be cut into {sizes}")
        strides = (self.strides[axis] * math.prod(sizes[index + 1 :]) for index in range(len(sizes)))
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])
        return self._view(shape, (*self.strides[:axis], *strides, *self.strides[axis + 1 :]), self.offset)

    def rows(self) -> Tensor:
        """[..., width] as [rows, width]."""
        return self if self.ndim == 2 else self.flatten(0, self.ndim - 1)

    def _view(self, shape: Shape, strides: Shape, offset: int) -> Tensor:
        if self.packed:
            raise RingmillError(f"{self} is packed for matmul, and has no views")
        live = self.live if shape[0] == self.shape[0] else None
        return Tensor(self.device, self.storage, shape, self.dtype, strides, offset, None, live)
