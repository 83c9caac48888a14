"""A sequence as the scheduler sees it, and the part of one that runs in a step."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..device.arrays import Array
from ..models.vision.picture import Picture
from ..models.vision.processing import Tile


class Span(NamedTuple):
    """The positions that one tile of a picture fills. Their tokens are only placeholders."""

    start: int
    stop: int
    key: bytes  # names the tile's rows
    picture: Picture
    number: int  # of the tile in its picture
    tile: Tile
    origin: int  # where rope has three axes: the place of its first token on each of them

    @property
    def shift(self) -> int:
        """With three axes, the text after it goes on from the end of its longer side. This is that less `stop`."""
        return self.origin + max(self.tile.grid) - self.stop


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    next_output: int  # the first position whose outputs are still wanted
    computed: int = 0  # tokens whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)  # page_tables.py has their order
    states: dict[int, list[int]] = field(default_factory=dict)  # by position, if the model is recurrent (states.py)
    keys: list[bytes] = field(default_factory=list)  # of the full pages
    long: bool = False  # its pages are for the long rope; it was beyond `Capacity.short_context` when it was queued
    cache_hits: int | None = None  # tokens found in the prefix cache when it was first admitted
    paused: bool = False  # keeps its slot in the batch and its pages, but is left out of steps
    draft: list[int] = field(default_factory=list)  # a guess at the next tokens, which runs if a step has room
    withheld: int = 0  # its last tokens, which may be a stop string that the client never sees
    spans: tuple[Span, ...] = ()  # of its pictures, in order
    features: dict[int, Array] = field(default_factory=dict)  # the rows of the next few, by their starts

    request: Hashable = field(default_factory=object)  # the same for all the sequences of one request
    tenant: str = ""
    priority: int = 0  # lower runs sooner
    salt: bytes = b""  # only sequences with the same salt share cached pages
    scorer: "Sequence | None" = None  # it scores the prompt for this one too, and so has to run all of it first
    arrival: int | None = None  # its place in line, which it keeps if it is preempted

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival or 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def awaits_pictures(self) -> bool:
        return bool(self.spans) and self.computed < self.spans[-1].stop

    def spans_in(self, start: int, stop: int) -> tuple[Span, ...]:
        """Those that overlap these positions."""
        return self.spans[self._spans_before(start) : bisect_left(self.spans, stop, key=lambda span: span.start)]

    def shift_at(self, position: int) -> int:
        """What the pictures before a text token add to its position, where rope has three axes."""
        return self.spans[before - 1].shift if (before := self._spans_before(position)) else 0

    def _spans_before(self, position: int) -> int:
        return bisect_right(self.spans, position, key=lambda span: span.stop)

    def shadow(self, long: bool) -> "Sequence":
        """One with the same tokens and prefix keys, which holds no pages yet."""
        return Sequence(self.tokens, 0, keys=self.keys, long=long, spans=self.spans, salt=self.salt)

    def span(self, start: int, stop: int) -> list[int]:
        """The tokens at these positions: known ones, then drafted ones, then zeros for a draft model to fill in."""
        if (beyond := stop - len(self.tokens)) <= 0:
            return self.tokens[start:stop]
        return self.tokens[start:] + (self.draft + [0] * beyond)[max(start - len(self.tokens), 0) : beyond]


class Chunk(NamedTuple):
    """Positions `start` to `stop` run, and those from `first_output` on get outputs.

    Positions past the sequence's known tokens hold its draft.
    """

    sequence: Sequence
    start: int
    first_output: int
    stop: int
