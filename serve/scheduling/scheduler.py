"""Decides which tokens run in the next step. Plain bookkeeping: it never touches a device.

A sequence has known tokens and computed ones. Prefill, chunking, decode and recompute after preemption are all the same
act: computing some of the difference.
"""

from collections import deque
from collections.abc import Iterator

from ...device.arrays import ceil_div
from ...ops import PAGE
from .capacity import Capacity
from .pages import PagePool
from .sequence import Chunk, Sequence

# A step of up to this many rows spends its time reading weights, so a drafted row that is thrown away costs little.
_DRAFTING_ROWS = 16


class Scheduler:
    """First come, first served. The oldest sequence is never preempted and always fits, so none can starve."""

    def __init__(self, capacity: Capacity, prefix_cache: bool = True) -> None:
        self.pool = PagePool(capacity.pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first; only the last can still be in its prefill
        self.preemptions = 0
        self._capacity, self._prefix_cache = capacity, prefix_cache

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence's slot in the batch and its pages. It can be added again, and goes on where it was."""
        if sequence.pages:
            self.running.remove(sequence)
            self.pool.release(sequence.pages)
            sequence.pages, sequence.computed = [], 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. Its tokens count as computed from here on, so it must run before the next call.

        Drafted tokens do not count until `confirm` says how many were right.
        """
        chunks = []
        tokens, outputs = self._capacity.step_tokens, self._capacity.outputs
        for sequence in self._ready():
            start = sequence.computed
            stop = min(len(sequence.tokens), start + tokens, sequence.next_output + outputs)
            chunk = Chunk(sequence, start, min(sequence.next_output, stop), stop)
            chunks.append(chunk)
            sequence.computed, sequence.next_output = stop, max(sequence.next_output, stop)
            self._publish(sequence, start)
            tokens, outputs = tokens - (stop - start), outputs - (stop - chunk.first_output)
            if tokens == 0 or outputs == 0:
                break
        return self._with_drafts(chunks, min(tokens, outputs))

    def confirm(self, sequence: Sequence) -> None:
        """After a step with a draft: count the accepted tokens as computed, and free the pages of the rejected ones."""
        start = sequence.computed
        sequence.computed = sequence.next_output = len(sequence.tokens) - 1
        self._publish(sequence, start)
        needed = ceil_div(sequence.computed, PAGE)
        self.pool.release(sequence.pages[needed:])
        del sequence.pages[needed:]

    def _with_drafts(self, chunks: list[Chunk], room: int) -> list[Chunk]:
        """Extend chunks with their drafts, in the rows that a small step has spare. Drafts never cause a preemption."""
        drafting = [i for i, c in enumerate(chunks) if c.sequence.draft and c.stop == len(c.sequence.tokens)]
        if (rows := sum(chunk.stop - chunk.start for chunk in chunks)) > 1:  # a lone user delays nobody
            room = min(room, _DRAFTING_ROWS - rows)
        for done, index in enumerate(drafting):
            sequence, _, _, stop = chunks[index]
            count = min(len(sequence.draft), ceil_div(room, len(drafting) - done))
            count = min(count, (len(sequence.pages) + self.pool.free) * PAGE - stop)
            if count > 0:
                sequence.pages += self.pool.acquire((), ceil_div(stop + count, PAGE) - len(sequence.pages)) or ()
                chunks[index], room = chunks[index]._replace(stop=stop + count), room - count
        return chunks

    def _ready(self) -> Iterator[Sequence]:
        """Sequences that hold pages for all their tokens: the running ones, then new ones while there is room."""
        preemptions, index = self.preemptions, 0
        while index < len(self.running):
            sequence, index = self.running[index], index + 1
            if not sequence.paused and self._grow(sequence):
                yield sequence
        while self.waiting and len(self.running) < self._capacity.users and self.preemptions == preemptions:
            if not self._admit(self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())
            yield self.running[-1]

    def _grow(self, sequence: Sequence) -> bool:
        """Preempt the youngest sequences until this one has its pages, or is itself the youngest."""
        while missing := ceil_div(len(sequence.tokens), PAGE) - len(sequence.pages):
            if pages := self.pool.acquire((), missing):
                sequence.pages += pages
                break
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        reusable = sequence.next_output // PAGE if self._prefix_cache else 0  # logits are not cached
        cached = self.pool.find(map(sequence.key, range(reusable)))
        pages = self.pool.acquire(cached, ceil_div(len(sequence.tokens), PAGE) - len(cached))
        if pages is None:
            return False
        sequence.pages, sequence.computed = pages, len(cached) * PAGE
        if sequence.cache_hits is None:
            sequence.cache_hits = sequence.computed
        return True

    def _publish(self, sequence: Sequence, start: int) -> None:
        """A page can be shared in the very step that fills it: each layer writes the cache before it attends."""
        if self._prefix_cache:
            for page in range(start // PAGE, sequence.computed // PAGE):
                self.pool.publish(sequence.pages[page], sequence.key(page))
