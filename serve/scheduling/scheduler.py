"""Decides which sequences hold a slot in the batch and KV pages. Plain bookkeeping: it never touches a device.

A sequence has known tokens and computed ones. Prefill, chunking, decode and recompute after preemption are all the same
act: computing some of the difference. budget.py decides how much of it each sequence gets in a step.
"""

from collections.abc import Hashable
from itertools import count

from ...device.arrays import ceil_div
from ...ops import PAGE
from ..cache.capacity import Capacity
from ..cache.page_tables import Prefix
from ..cache.restoring import PageSource, Restorer
from ..cache.states import tables_for
from ..sequence import Chunk, Sequence
from .budget import StepBudget
from .pacing import Pacer
from .waiting import Shares, WaitQueue

# A step of up to this many rows spends its time reading weights, so a drafted row that is thrown away costs little.
DRAFTING_ROWS = 16


class Scheduler:
    """Tenants share the slots evenly. So do a tenant's requests of one priority, which otherwise go by arrival.

    The oldest sequence of the first priority is the last that a tenant loses, and always fits, so none can starve.
    """

    def __init__(
        self, capacity: Capacity, prefix_cache: bool = True, disk: PageSource | None = None, pacer: Pacer | None = None
    ) -> None:
        self.tables = tables_for(capacity, prefix_cache)
        self.pool = self.tables.pool
        self.restorer = Restorer(self.tables, disk) if disk else None  # true while it reads
        self.waiting = WaitQueue()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._capacity, self._prefix_cache, self._pacer = capacity, prefix_cache, pacer
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        if sequence.arrival is None:
            sequence.arrival = next(self._arrivals)
        sequence.long = self._capacity.is_long(len(sequence.tokens))
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence's slot in the batch and its pages. It can be added again, and goes on where it was."""
        if sequence.pages:
            self.running.remove(sequence)
            self.tables.release(sequence)
            sequence.computed, sequence.features = 0, {}
        else:
            self.waiting.discard(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. Its tokens count as computed from here on, so it must run before the next call. Drafted
        tokens do not count until `confirm` says how many were right."""
        capacity, preemptions = self._capacity, self.preemptions
        prefill_tokens = self._pacer.rows if self._pacer else capacity.step_tokens
        budget = StepBudget(capacity.step_tokens, capacity.outputs, prefill_tokens, capacity.span_tokens)
        for sequence in list(self.running):
            if not sequence.paused:
                self._grow(sequence)
        admitting = self.preemptions == preemptions  # pages that were just taken back are not for a newcomer
        if admitting:
            if self.restorer:
                self.restorer.collect()
            self._admit_waiting(may_preempt=True)
        ready = self.running
        while ready:
            budget.share([sequence for sequence in ready if not sequence.paused])
            for sequence in ready:
                if chunk := budget.chunks.get(sequence):
                    self._publish(sequence, chunk.start)
            # The pages that this step fills may be all that some sequences were waiting for.
            ready = self._admit_waiting(may_preempt=False) if admitting and budget.tokens and budget.outputs else []
        self.tables.begin(budget.chunks.values())
        return self._with_drafts(list(budget.chunks.values()), min(budget.tokens, budget.outputs))

    def confirm(self, sequence: Sequence, accepted: int) -> None:
        """After a step with a draft: count the accepted tokens as computed, and free the pages of the rejected ones."""
        start = sequence.computed
        sequence.computed = sequence.next_output = start + accepted
        self._publish(sequence, start)
        self.tables.truncate(sequence, sequence.computed)

    def _with_drafts(self, chunks: list[Chunk], room: int) -> list[Chunk]:
        """Extend chunks with their drafts, in the rows that a small step has spare. Drafts never cause a preemption."""
        drafting = [i for i, c in enumerate(chunks) if c.sequence.draft and c.stop == len(c.sequence.tokens)]
        if drafting and (rows := sum(chunk.stop - chunk.start for chunk in chunks)) > 1:
            room = min(room, DRAFTING_ROWS - rows)  # but a lone user delays nobody
        for done, index in enumerate(drafting):
            sequence, _, _, stop = chunks[index]
            count = min(len(sequence.draft), ceil_div(room, len(drafting) - done))
            if self._capacity.short_context and not sequence.long:  # a row beyond it needs other keys
                count = min(count, self._capacity.short_context - stop)
            if count > 0 and (count := self.tables.add_draft(sequence, count)):
                chunks[index], room = chunks[index]._replace(stop=stop + count), room - count
        return chunks

    def _grow(self, sequence: Sequence) -> None:
        """Preempt until this sequence has pages for all its tokens, or is itself preempted."""
        if sequence.long != self._capacity.is_long(len(sequence.tokens)):  # all its pages are now out of date
            return self._requeue(sequence, preempted=False)
        self.tables.slide(sequence)
        while sequence.pages and not self.tables.extend(sequence, len(sequence.tokens)):
            self._requeue(self._victim(self.running))

    def _victim(self, candidates: list[Sequence]) -> Sequence:
        """Of the tenant that has the most and its last priority, the youngest of the request that has the most."""
        shares = Shares(self.running)
        tenant = max(candidates, key=lambda each: (shares.tenants[each.tenant], each.arrival)).tenant
        own = (each for each in candidates if each.tenant == tenant)
        return max(own, key=lambda each: (each.priority, shares.requests[each.request], each.arrival))

    def _requeue(self, sequence: Sequence, preempted: bool = True) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.preemptions += preempted

    def _admit_waiting(self, may_preempt: bool) -> list[Sequence]:
        """Stops at the first sequence that does not fit, so that small ones cannot keep a large one out for ever."""
        admitted: list[Sequence] = []
        skipped: set[Hashable] = set()
        while self.waiting and len(skipped) < self._capacity.users:
            shares = Shares(self.running)
            if (sequence := self.waiting.next(shares, skipped)) is None:
                break
            reusable = sequence.next_output // PAGE if self._prefix_cache else 0  # logits are not cached
            cached = self.tables.find(sequence, reusable)
            found = cached.tokens // PAGE
            if self._is_early(sequence, found, reusable) or (
                found < reusable and self._awaits_disk(sequence, reusable)
            ):
                skipped.add(sequence.request)
            elif self._admit(sequence, cached):
                admitted.append(sequence)
            elif may_preempt and (richer := self._with_larger_share(sequence, shares)):
                self._requeue(self._victim(richer))
            else:
                break
        return admitted

    def _is_early(self, sequence: Sequence, found: int, reusable: int) -> bool:
        """Whether another sequence is about to do this one's work: to score its prompt, or to cache more of it."""
        if sequence.scorer and sequence.scorer.next_output <= sequence.next_output:
            return True
        sequence.scorer = None
        return found < reusable and any(
            not other.paused
            and other.priority <= sequence.priority
            and other.long == sequence.long
            and self.tables.will_cache(other, sequence, found, reusable)
            for other in self.running
        )

    def _awaits_disk(self, sequence: Sequence, pages: int) -> bool:
        return self.restorer is not None and self.restorer.delays(sequence, pages, self._has_slot())

    def _with_larger_share(self, sequence: Sequence, shares: Shares) -> list[Sequence]:
        """Running sequences whose tenants or requests could give up a slot, and still have no fewer than this one's."""

        def richer(each: Sequence) -> bool:
            if each.tenant != sequence.tenant:
                return shares.tenants[each.tenant] >= shares.tenants[sequence.tenant] + 2
            lead = shares.requests[each.request] - shares.requests[sequence.request]
            return each.priority >= sequence.priority and lead >= 2

        return [*filter(richer, self.running)]

    def _has_slot(self) -> bool:
        """A sequence whose pages are being read has one kept for it."""
        return len(self.running) + len(self.restorer or ()) < self._capacity.users

    def _admit(self, sequence: Sequence, cached: Prefix) -> bool:
        if not (self._has_slot() and self.tables.start(sequence, cached)):
            return False
        if sequence.cache_hits is None:
            sequence.cache_hits = sequence.computed
        self.waiting.admitted(sequence)
        self.running.append(sequence)
        return True

    def _publish(self, sequence: Sequence, start: int) -> None:
        """A page can be shared in the very step that fills it: each layer writes the cache before it attends."""
        if self._prefix_cache:
            self.tables.publish(sequence, start)
