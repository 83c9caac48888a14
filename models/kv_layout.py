"""Which layers share a page table, so that those with a window can give back the pages that they no longer see.

A page has `depth` places, each of which holds 32 tokens of the widest kind of layer, or of several narrower layers.
Layers with the same window and heads are cut into groups that fill a page. So all groups draw on one pool, and a model
whose layers are all alike has one group.

The state of a model's recurrent layers lies in pages of the same pool. They take turns at a page's `depth` places.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from .. import ops
from ..device import Device, RingmillError
from ..device.arrays import ceil_div, round_up
from ..device.formats import KV_F16, KV_Q8, KvFormat
from ..ops import PAGE
from .config import Config
from .step import Step

_MOST_GROUPS = 12  # roughly; each costs the host a page table in every step


class Place(NamedTuple):
    group: int
    number: int  # within the page
    part: int  # of that place, if the layer is narrow


@dataclass(frozen=True)
class KvLayout:
    config: Config
    windows: tuple[int | None, ...]  # of each group
    depth: int
    page: ops.Heads  # what one place holds of a token
    heads: dict[int, ops.Heads]  # of each layer that keeps keys and values
    places: dict[int, Place]  # of the same layers

    @classmethod
    def of(cls, config: Config) -> Self:
        layers = {index: config.layer(index) for index in range(config.layers)}
        heads = {
            index: each.mixer.kv_heads(config)
            for index, each in layers.items()
            if each.mixer and each.kv_from is None and not each.mixer.state(config)
        }
        if not heads:  # there are no keys to keep, so a sequence gives each page back as soon as it can
            return cls(config, (1,), 1, ops.Heads(config.kv_heads, config.head_dim, config.head_dim), {}, {})
        page, alike = _holding(set(heads.values())), defaultdict[tuple[int | None, ops.Heads], list[int]](list)
        for index, own in heads.items():
            window = layers[index].window
            alike[window if window and window < config.max_positions else None, own].append(index)
        counts = [ceil_div(len(indices), page.width // own.width) for (_, own), indices in alike.items()]
        depth = max(min(counts), ceil_div(sum(counts), _MOST_GROUPS))
        windows, places = list[int | None](), {}
        for (window, own), indices in alike.items():
            for count, index in enumerate(indices):
                place, part = divmod(count, page.width // own.width)
                windows += [window] if place % depth == part == 0 else []
                places[index] = Place(len(windows) - 1, place % depth, part)
        return cls(config, tuple(windows), depth, page, heads, places)

    def allocate(self, device: Device, pages: int, format: KvFormat) -> list[ops.Pages]:
        """An entry for each of a page's places."""
        page = self.page
        shape = page.count, page.dim, format, page.value_dim, self._scales_per_head
        return [ops.Pages.allocate(device, pages, *shape) for _ in range(self.depth)]

    def page_bytes(self, format: KvFormat, share: float = 1.0) -> int:
        """For that share of the heads."""
        numbers = (self.page.dim + self.page.value_dim) * format.dtype.itemsize
        scales = 2 * self._scales_per_head * format.head_bytes(0)
        return self.depth * round(self.page.count * share) * PAGE * (numbers + scales)

    def group(self, layer: int) -> int:
        """Which of a step's slots and page tables the layer uses."""
        return self.places[self._keeper(layer)].group

    def pages(self, layer: int, cache: Sequence[ops.Pages]) -> ops.Pages:
        heads, (_, number, part) = self.heads[self._keeper(layer)], self.places[self._keeper(layer)]
        whole = heads == self.page and self._scales_per_head == 1
        return cache[number] if whole else cache[number].part(heads, part)

    def _keeper(self, layer: int) -> int:
        return layer if (earlier := self.config.layer(layer).kv_from) is None else earlier

    @cached_property
    def _scales_per_head(self) -> int:
        """Each narrower head that lies in one of the page's has a scale of its own."""
        counts = (self.page.width // each.width * each.count for each in self.heads.values())
        return math.lcm(self.page.count, *counts) // self.page.count

    def state_pages(self, format: KvFormat) -> int:
        """How many pages one sequence's state takes: 0 if no layer is recurrent."""
        return max((runs[-1].stop for _, runs in self._state_places(format).values()), default=0)

    def states(self, layer: int, step: Step, cache: Sequence[ops.Pages]) -> list[ops.State]:
        """For each of a recurrent layer's ops, its part of the step's states."""
        if not (rows := step.states):
            raise RingmillError(f"layer {layer} is recurrent, and the step has no `states`")
        place, runs = self._state_places(KV_Q8 if cache[0].key_scales else KV_F16)[layer]
        return [ops.State(cache[place], replace(rows, table=rows.table[:, run])) for run in runs]

    def _state_places(self, format: KvFormat) -> dict[int, tuple[int, list[slice]]]:
        """Each recurrent layer's number within a page, and for each of its ops a run of the state's pages."""
        config, used = self.config, [0] * self.depth
        places: dict[int, tuple[int, list[slice]]] = {}
        for index in range(config.layers):
            if (mixer := config.layer(index).mixer) and (state := mixer.state(config)):
                place = len(places) % self.depth
                pages = (ops.state_pages(shape, self.page.count, self.page.dim, format) for shape in state)
                bounds = [*accumulate(pages, initial=used[place])]
                places[index], used[place] = (place, [slice(*run) for run in pairwise(bounds)]), bounds[-1]
        return places


def _holding(kinds: set[ops.Heads]) -> ops.Heads:
    """The smallest shape whose heads can each be cut into whole heads of any of those kinds. A mesh shares them out."""
    count, unit = math.gcd(*(each.count for each in kinds)), math.lcm(*(each.count for each in kinds))
    keys, values = max(each.count * each.dim for each in kinds), max(each.count * each.value_dim for each in kinds)
    return ops.Heads(count, round_up(keys, unit) // count, round_up(values, unit) // count)


def pages_for(windows: tuple[int | None, ...], tokens: int, step_tokens: int) -> int:
    """The most that a sequence holds on its way to this length. A window need not start at a page's start."""
    whole = ceil_div(tokens, PAGE)
    return sum(min(whole, ceil_div(window + step_tokens, PAGE) + 1) if window else whole for window in windows)
