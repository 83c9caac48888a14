"""Puts the small kernels between the QKV matmul and attention into one phase, with no barrier between them.

A norm on each head, rope and the cache update all work head by head. So one worker can take the heads of a *lane*,
those whose number is the same modulo the count of KV heads, through all of them. A profile still shows each op.
"""

from collections.abc import Sequence
from itertools import permutations

from .lower import Call, View

_MOST_ROWS = 64  # beyond this the barriers cost nothing, and items of whole rows are more and share out better
_BY_HEAD = {"rope": ("x", "out"), "rms_norm": ("x", "out"), "reshuffle": ("source",)}  # float32 [rows, heads * dim]
_WRITTEN = ("out", "into", "into_scales")


def join(calls: Sequence[Call]) -> list[Call]:
    """Mark each run of such calls that ends in a cache update."""
    joined, end = list(calls), len(calls)
    while end > 0:
        start = end - 1
        kind, views, _ = calls[start]
        if kind == "reshuffle" and views["into"][2][2] > 1 and views["source"][2][0] <= _MOST_ROWS:
            lanes, dim = views["into"][2][2:]
            while start > 0 and _can_join(calls[start - 1], calls[start:end], lanes, dim):
                start -= 1
            for index in range(start, end) if end - start > 1 else ():
                kind, views, numbers = calls[index]
                joined[index] = kind, views, numbers | {"lanes": lanes, "joins": index > start}
        end = start
    return joined


def _can_join(call: Call, later: Sequence[Call], lanes: int, dim: int) -> bool:
    kind, views, numbers = call
    by_head = (
        (kind == "rope" and numbers["head_dim"] == dim)
        or (kind == "rms_norm" and views["gain"][2][0] == dim and "residual" not in views)
        or (kind == "reshuffle" and views["into"][2][2:] == (lanes, dim))
    )
    pairs = (pair for other in later for pair in permutations((call, other)))
    return by_head and all(_lanes_agree(writer, other, 4 * lanes * dim) for writer, other in pairs)


def _lanes_agree(writer: Call, other: Call, period: int) -> bool:
    """Whether all the memory that one call writes and the other uses belongs to the same lane in both.

    That goes by address, because temporaries reuse each other's memory.
    """
    for name, written in writer[1].items():
        for other_name, used in other[1].items() if name in _WRITTEN else ():
            if _end(written) <= used[0] or _end(used) <= written[0]:
                continue
            if name not in _BY_HEAD[writer[0]] or other_name not in _BY_HEAD[other[0]]:
                return False
            steps = [written[0] - used[0], *(view[3][0] for view in (written, used) if view[2][0] > 1)]
            if any(step % period for step in steps) or used[3][1] != written[3][1]:
                return False
    return True


def _end(view: View) -> int:
    address, _, shape, strides = view
    return address + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
