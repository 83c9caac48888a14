"""Which layers share a page table, so that those with a window can give back the pages that they no longer see.

Layers with the same window are cut into groups of `depth`. A page holds 32 tokens for the layers of any one group, so
all groups draw on one pool, and a model whose layers are all alike has one group.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from ..device.arrays import ceil_div
from ..ops import PAGE
from .config import Config

_MOST_GROUPS = 8  # roughly; each costs the host a page table in every step


@dataclass(frozen=True)
class KvLayout:
    windows: tuple[int | None, ...]  # of each group
    depth: int
    places: tuple[tuple[int, int], ...]  # each layer's group, and its number within the group

    @classmethod
    def of(cls, config: Config) -> Self:
        windows = (config.layer(index).window for index in range(config.layers))
        kinds = [window if window and window < config.max_positions else None for window in windows]
        depth = max(min(Counter(kinds).values()), ceil_div(config.layers, _MOST_GROUPS))
        groups: dict[tuple[int | None, int], int] = {}
        places, seen = [], Counter[int | None]()
        for kind in kinds:
            places.append((groups.setdefault((kind, seen[kind] // depth), len(groups)), seen[kind] % depth))
            seen[kind] += 1
        return cls(tuple(kind for kind, _ in groups), depth, tuple(places))


def pages_for(windows: tuple[int | None, ...], tokens: int, step_tokens: int) -> int:
    """The most that a sequence holds on its way to this length. A window need not start at a page's start."""
    whole = ceil_div(tokens, PAGE)
    return sum(min(whole, ceil_div(window + step_tokens, PAGE) + 1) if window else whole for window in windows)
