"""How each op is divided among a mesh's members, and the all-gathers that follow from that.

Each output element is computed by one member, and no sum is split, so a mesh gives the same bits as one device. An op
with no rule runs whole on every member. A result stays sharded until an op needs all of it, or the workload ends.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..arrays import TILE
from ..base import Device
from ..tensor import Storage, Tensor
from ..workload import ALL_GATHER, Op
from .memory import Bounds, Shards, cut

IDLE = Op("idle", "Idle", {}, {})


class Cut(NamedTuple):
    """A member's part of a tensor: `width` elements per column, head or expert that it owns, and `extra` more."""

    axis: int
    width: int = 1
    extra: int = 0


@dataclass(frozen=True)
class Division:
    bounds: Bounds
    cuts: dict[str, Cut]
    gather: Op | None = None  # makes the result whole
    numbers: Callable[[int, int], dict[str, float]] = field(default=lambda first, end: {})


def _matmul(op: Op, members: int) -> Division | None:
    """Experts go whole to one member. Any other matrix is cut by output column, unless it is a single tile."""
    experts, _, width = op.tensors["w"].shape
    biases = {name: op.tensors[name].ndim for name in ("bias", "gate_bias") if name in op.tensors}
    if experts > 1:
        bounds = cut(experts, members)
        cuts = {"w": Cut(0), "gate": Cut(0), "offsets": Cut(0, extra=1)}
        cuts |= {name: Cut(0) for name, axes in biases.items() if axes == 2}
        return Division(bounds, cuts, _gather(op, bounds, by="offsets"))
    if width <= TILE:
        return None
    bounds = cut(width, members, TILE)
    cuts = {"w": Cut(2), "gate": Cut(2), "out": Cut(1), "residual": Cut(1)}
    cuts |= {name: Cut(axes - 1) for name, axes in biases.items()}
    return Division(bounds, cuts, _gather(op, bounds))


def _embedding(op: Op, members: int) -> Division | None:
    """The table is cut as the output head is, so each token's row is made by one member."""
    if (vocab := op.tensors["w"].shape[2]) <= TILE:
        return None
    bounds = cut(vocab, members, TILE)
    gather = _gather(op, bounds, by="ids")
    return Division(bounds, {"w": Cut(2)}, gather, lambda first, end: {"first": first, "vocab": end - first})


def _attention(op: Op, members: int) -> Division:
    """By KV head, each with its group of query heads."""
    heads = op.tensors["keys"].shape[1]
    bounds, width = cut(heads, members), op.tensors["q"].shape[1] // heads
    cuts = dict.fromkeys(("keys", "values", "key_scales", "value_scales"), Cut(1))
    cuts["q"] = cuts["out"] = Cut(1, width)
    cuts["sinks"] = Cut(0, width // op.tensors["keys"].shape[2])
    return Division(bounds, cuts, _gather(op, tuple(bound * width for bound in bounds)))


def _reshuffle(op: Op, members: int) -> Division | None:
    """Each member writes its own heads of the KV cache."""
    into = op.tensors["into"]
    if not isinstance(into.storage.memory, Shards):
        return None
    cuts = {"into": Cut(2), "into_scales": Cut(2), "source": Cut(1, into.shape[3])}
    return Division(cut(into.shape[2], members), cuts)


_RULES: dict[str, Callable[[Op, int], Division | None]] = {
    "matmul": _matmul,
    "embedding": _embedding,
    "attention": _attention,
    "reshuffle": _reshuffle,
}


def _gather(op: Op, bounds: Bounds, by: str = "") -> Op:
    tensors = {"data": op.tensors["out"]} | {name: op.tensors[name] for name in ("live", by) if name in op.tensors}
    numbers: dict[str, float] = {f"bound{member}": bound for member, bound in enumerate(bounds)}
    return Op(ALL_GATHER, "AllGather", tensors, numbers | {"members": len(bounds) - 1})


def divide(
    ops: Sequence[Op], scratch: Collection[Storage], members: int, here: Mapping[int, Device]
) -> Iterator[list[Op]]:
    """Yields a list per step, with the op of each member in `here`. Results in `scratch` need no final gather."""
    pending: dict[Storage, Op] = {}

    def gather(storage: Storage) -> Iterator[list[Op]]:
        if (op := pending.pop(storage, None)) and members > 1:
            parts = zip(here, _parts(op, None, here), strict=True)
            yield [replace(part, numbers=part.numbers | {"member": member}) for member, part in parts]

    for op in ops:
        for name, tensor in op.tensors.items():
            if tensor.storage in pending and not (name == "x" and _same_experts(op, pending[tensor.storage])):
                yield from gather(tensor.storage)
        division = _RULES[op.kind](op, members) if op.kind in _RULES else None
        yield _parts(op, division, here)
        if division and division.gather:
            pending[result := op.tensors["out"].storage] = division.gather
            if "ids" in op.tensors:  # the gather reads the ids, which a later op may overwrite
                yield from gather(result)
    for storage in [storage for storage in pending if storage not in scratch]:
        yield from gather(storage)


def _same_experts(op: Op, gather: Op) -> bool:
    """An expert's second matmul reads only the rows that its first made, and those are on its member already."""
    if "offsets" not in op.tensors or "offsets" not in gather.tensors or "gather" in op.tensors:
        return False
    pairs = (op.tensors["offsets"], gather.tensors["offsets"]), (op.tensors["x"], gather.tensors["data"])
    return all((a.storage, a.offset, a.shape, a.strides) == (b.storage, b.offset, b.shape, b.strides) for a, b in pairs)


def _parts(op: Op, division: Division | None, here: Mapping[int, Device]) -> list[Op]:
    parts = []
    for place, (member, device) in enumerate(here.items()):
        first, end = division.bounds[member : member + 2] if division else (0, 1)
        if first == end:
            parts.append(IDLE)
            continue
        cuts, tensors = division.cuts if division else {}, {}
        for name, tensor in op.tensors.items():
            tensors[name] = _part(tensor, place, device, cuts.get(name), first, end)
        parts.append(
            replace(op, tensors=tensors, numbers=op.numbers | (division.numbers(first, end) if division else {}))
        )
    return parts


def _part(tensor: Tensor, place: int, member: Device, how: Cut | None, first: int, end: int) -> Tensor:
    memory = tensor.storage.memory
    if isinstance(memory, Shards):
        return memory.on(place, tensor, how and how.axis)
    whole: Tensor = memory.on(place, member, tensor)
    if how is None:
        return whole
    return whole[*(slice(None),) * how.axis, slice(first * how.width, end * how.width + how.extra)]
