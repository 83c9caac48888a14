"""Shares the rows of one step among the running sequences."""

from itertools import chain, zip_longest

from ...device.arrays import ceil_div
from ..sequence import Chunk, Sequence

_OLDEST_SHARE = 4  # the oldest prefill gets at least one in this many of the rows that decoding leaves


class StepBudget:
    """Giving rows to a sequence counts them as computed."""

    def __init__(self, tokens: int, outputs: int, prefill_tokens: int, span_tokens: int = 0) -> None:
        """With `span_tokens`, no chunk ends inside a picture's span, and that many more rows may finish one."""
        self._whole_spans, self._spare = span_tokens > 0, span_tokens
        self.tokens, self.outputs = tokens, outputs  # that are left
        self.chunks: dict[Sequence, Chunk] = {}
        self._long, self._prefill_tokens = tokens, prefill_tokens

    def share(self, sequences: list[Sequence]) -> None:
        """Decoding goes first. The tenants' prompts share the rest evenly; what one does not need goes to others."""
        decoding: dict[str, list[Sequence]] = {}
        prefills: dict[str, list[Sequence]] = {}
        for sequence in sorted(sequences, key=lambda each: each.rank):
            if sequence.spans and _rows_until(sequence, sequence.computed + 1) == sequence.computed:
                continue
            (decoding if sequence.uncomputed == 1 else prefills).setdefault(sequence.tenant, []).append(sequence)
        for sequence in filter(None, chain(*zip_longest(*decoding.values()))):
            self._give(sequence, 1, 1)
        if prefills:
            self.tokens = min(self.tokens, self._prefill_tokens)
        for done, own in enumerate(sorted(prefills.values(), key=lambda own: sum(each.uncomputed for each in own))):
            tenants = len(prefills) - done
            others = self.tokens - ceil_div(self.tokens, tenants), self.outputs - ceil_div(self.outputs, tenants)
            self.tokens, self.outputs = self.tokens - others[0], self.outputs - others[1]
            self._share_prefills(own)
            self.tokens, self.outputs = self.tokens + others[0], self.outputs + others[1]

    def _share_prefills(self, prefills: list[Sequence]) -> None:
        """The shortest go first, but the oldest has a share that none can take."""
        self._give(prefills[0], ceil_div(self.tokens, _OLDEST_SHARE), ceil_div(self.outputs, _OLDEST_SHARE))
        completed: set[object] = set()
        for sequence in sorted(prefills, key=lambda each: (each.priority, each.uncomputed)):
            # Another request gets its first token when this step ends, so a long prompt does not lengthen the step.
            if sequence.uncomputed > self._long and completed - {sequence.request}:
                continue
            self._give(sequence, self.tokens, self.outputs)
            if not sequence.uncomputed:
                completed.add(sequence.request)

    def _give(self, sequence: Sequence, tokens: int, outputs: int) -> None:
        start, first_output = sequence.computed, sequence.next_output
        stop = min(len(sequence.tokens), start + min(tokens, self.tokens), first_output + min(outputs, self.outputs))
        if sequence.spans and stop > start:
            stop = self._stop_among_pictures(sequence, stop)
        if stop > start:
            self.tokens, self.outputs = self.tokens - (stop - start), self.outputs - max(stop - first_output, 0)
            sequence.computed, sequence.next_output = stop, max(first_output, stop)
            if earlier := self.chunks.get(sequence):
                start = earlier.start
                first_output = earlier.first_output if earlier.first_output < earlier.stop else first_output
            self.chunks[sequence] = Chunk(sequence, start, min(first_output, stop), stop)

    def _stop_among_pictures(self, sequence: Sequence, stop: int) -> int:
        stop = _rows_until(sequence, stop)
        if self._whole_spans:
            for span in sequence.spans_in(stop, stop):  # the one that it would cut
                if (more := span.stop - stop) > self._spare or span.stop > sequence.next_output + self.outputs:
                    return span.start
                self._spare, self.tokens = self._spare - more, self.tokens + more
                return span.stop
        return stop


def _rows_until(sequence: Sequence, stop: int) -> int:
    """How far it can go towards `stop`, before a tile that has not been encoded."""
    missing = (span for span in sequence.spans_in(sequence.computed, stop) if span.start not in sequence.features)
    return next((max(span.start, sequence.computed) for span in missing), stop)
