"""Random traffic with pictures whose tokens see each other both ways, and whose tiles come when they please."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from ringmill.ops import PAGE
from ringmill.serve.cache.capacity import Capacity
from ringmill.serve.scheduling.scheduler import Scheduler
from ringmill.serve.sequence import Sequence, Span

CONTEXT, SPAN = 256, 70


def prompt(rng):
    """All have the same tokens, so only their spans tell them apart."""
    spans, at = [], rng.choice([1, 40])
    while (stop := at + rng.choice([9, SPAN])) < 230 and rng.random() < 0.8:
        spans.append(Span(at, stop, rng.choice([b"cat", b"dog"]) + bytes([stop - at]), None, 0, None, 0))
        at = stop + rng.choice([0, 2])
    return Sequence([7] * at, at - 1, spans=tuple(spans), tenant=rng.choice("ab"))


def run(chunks, capacity, store):
    """A slot holds a name for all that its token depends on."""

    def slot(sequence, position, group):
        page = sequence.pages[position // PAGE * len(capacity.windows) + group]
        assert page >= 0
        return page, position % PAGE

    def name(sequence, position, group):
        return group, position, [span[:3] for span in sequence.spans if span.start <= position]

    assert sum(stop - start for _, start, _, stop in chunks) <= capacity.most_rows
    assert sum(stop - first for _, _, first, stop in chunks) <= capacity.outputs
    for group, window in enumerate(capacity.windows):
        for sequence, start, _, stop in chunks:
            assert not any(span.start < stop < span.stop for span in sequence.spans)
            assert all(s.start in sequence.features for s in sequence.spans if s.start < stop and start < s.stop)
            store |= {slot(sequence, at, group): name(sequence, at, group) for at in range(start, stop)}
        for sequence, start, _, stop in chunks:
            for at in range(max(start - window + 1, 0) if window else 0, stop):
                assert store[slot(sequence, at, group)] == name(sequence, at, group)


@pytest.mark.parametrize("windows", [(None,), (20, None), (40,)], ids=str)
def test_no_chunk_ends_inside_a_span(windows):
    seen = Counter()
    for seed in range(9):
        rng, step_tokens = random.Random(seed), [1, 7, 50][seed % 3]
        capacity = Capacity(0, CONTEXT, 4, step_tokens, min(step_tokens, 2), windows, span_tokens=SPAN)
        capacity = replace(capacity, pages=capacity.pages_for(CONTEXT) + seed)
        scheduler, store, ends = Scheduler(capacity), {}, {}
        for step in range(3000):
            if step < 12:
                scheduler.add(sequence := prompt(rng))
                ends[sequence] = len(sequence.tokens) + rng.randint(1, 20)
            for sequence in scheduler.running:
                sequence.features |= {span.start: None for span in sequence.spans if rng.random() < 0.4}
            run(scheduler.schedule(), capacity, store)
            for sequence in list(scheduler.running):
                sequence.tokens += [7] * (not sequence.uncomputed)
                if len(sequence.tokens) == ends[sequence]:
                    seen["from inside a span"] += any(s.start < sequence.cache_hits < s.stop for s in sequence.spans)
                    scheduler.remove(sequence)
                    del ends[sequence]
            if not ends and step >= 12:
                break
        assert not ends and scheduler.pool.free == capacity.pages
        seen["preempted"] += scheduler.preemptions
    assert seen["from inside a span"] and seen["preempted"]
