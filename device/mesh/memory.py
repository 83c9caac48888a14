"""What stands behind a mesh's tensor: a copy on every member, or a shard on each.

Lists have an entry for each member in this process, which under MPI is one.
"""

from dataclasses import dataclass, replace

from ..arrays import ceil_div
from ..base import Device
from ..errors import RingmillError
from ..tensor import Storage, Tensor

Bounds = tuple[int, ...]  # member m owns the indices from bounds[m] up to bounds[m + 1]


def cut(count: int, members: int, unit: int = 1) -> Bounds:
    """Divide `count` things among the members as evenly as possible, in multiples of `unit`.

    Nothing is padded, so the last share may end inside a unit. A share may be empty. Member 0's is the largest.
    """
    units = ceil_div(count, unit)
    return tuple(min(ceil_div(units * member, members) * unit, count) for member in range(members + 1))


@dataclass(eq=False)
class Copies:
    """Activations and inputs. Every member has room for all of it, so an all-gather fills the gaps in place."""

    storages: list[Storage]
    serial: int | None = None  # the same on every rank

    def __getitem__(self, part: slice) -> "Copies":
        return Copies([Storage(part.stop - part.start, storage.memory[part]) for storage in self.storages])

    def on(self, place: int, member: Device, tensor: Tensor) -> Tensor:
        return replace(tensor, device=member, storage=self.storages[place], live=None)


@dataclass(eq=False)
class Shards:
    """Packed weights, and the KV cache. A member has only its own part, which is None if that is empty."""

    tensors: list[Tensor | None]

    def on(self, place: int, tensor: Tensor, axis: int | None) -> Tensor:
        """A member's part of a view that is cut along `axis`."""
        shard, heads = self.tensors[place], tensor.storage.mesh_heads
        assert shard, "a member with no part is idle"
        if tensor.packed:
            return replace(shard, label=tensor.label)
        each, odd = divmod(tensor.shape[axis or 0], heads)  # a view may cut each head into narrower ones
        if axis is None or odd or (tensor.shape[axis] > 1 and tensor.strides[axis] * each != shard.strides[1]):
            raise RingmillError(f"{tensor} is a KV cache, which on a mesh only ops that take whole Pages can use")
        own, page_bytes = shard.shape[1], heads * shard.strides[1]
        page, within = divmod(tensor.offset, page_bytes)
        shape = (*tensor.shape[:axis], own * each, *tensor.shape[axis + 1 :])
        strides = tuple(stride // heads * own if stride >= page_bytes else stride for stride in tensor.strides)
        return replace(shard, shape=shape, strides=strides, offset=page * shard.strides[0] + within)
