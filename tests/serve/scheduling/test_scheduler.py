"""The scheduler, driving a simulated KV store in which a slot holds a hash of every token up to its own."""

import random
from collections import Counter, defaultdict
from itertools import accumulate

import pytest

from ringmill.ops import PAGE
from ringmill.serve.cache.capacity import Capacity
from ringmill.serve.scheduling.pacing import Pacer
from ringmill.serve.scheduling.scheduler import Scheduler
from ringmill.serve.sequence import Sequence


def histories(tokens):
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=0))[1:]


class Simulation:
    """Every step checks the budgets, who owns each page, and what attention would read."""

    def __init__(self, pages=16, users=4, step_tokens=64, outputs=4, prefix_cache=True):
        self.capacity = Capacity(pages, pages * PAGE, users, step_tokens, outputs)
        self.scheduler = Scheduler(self.capacity, prefix_cache)
        self.store = [[None] * PAGE for _ in range(pages)]
        self.unfair = False  # set where priorities or shares may keep the oldest waiting
        self.ends = {}  # of the open sequences, oldest first
        self.wanted = {}  # the position whose logits each is due next

    @property
    def waiting(self):
        return sorted((each for line in self.scheduler.waiting._lines.values() for each in line), key=lambda s: s.rank)

    def add(self, prompt, new_tokens, scored=False, **fields):
        sequence = Sequence(list(prompt), next_output=0 if scored else len(prompt) - 1, **fields)
        self.ends[sequence], self.wanted[sequence] = len(prompt) + new_tokens, sequence.next_output
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def step(self):
        chunks = self.scheduler.schedule()
        self.check_budgets(chunks)
        self.check_ownership()
        assert chunks or not self.ends
        if self.ends and len({(sequence.priority, sequence.request) for sequence in self.ends}) == len(self.ends):
            decoding = sum(chunk.stop - chunk.start == 1 for chunk in chunks)
            full = decoding >= min(self.capacity.step_tokens, self.capacity.outputs)
            assert full or self.unfair or next(iter(self.ends)) in (chunk.sequence for chunk in chunks)
        holders = Counter(page for sequence in self.ends for page in sequence.pages)
        written = set()
        for sequence, start, _, stop in chunks:  # as in a layer, all writes come before all reads
            for position, history in enumerate(histories(sequence.tokens[:stop])[start:], start):
                page, offset = sequence.pages[position // PAGE], position % PAGE
                assert (page, offset) not in written
                assert holders[page] == 1 or stop >= (position // PAGE + 1) * PAGE
                written.add((page, offset))
                self.store[page][offset] = history
        for sequence, _, first_output, stop in chunks:
            assert [slot for page in sequence.pages for slot in self.store[page]][:stop] == histories(
                sequence.tokens[:stop]
            )
            if first_output < stop:
                assert first_output == self.wanted[sequence]
                self.wanted[sequence] = stop
            if first_output < stop == len(sequence.tokens):
                sequence.tokens.append(stop % 2)
                if len(sequence.tokens) == self.ends[sequence]:
                    self.remove(sequence)
        return chunks

    def check_budgets(self, chunks):
        assert all(chunk.start <= chunk.first_output <= chunk.stop > chunk.start for chunk in chunks)
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.capacity.step_tokens
        assert sum(chunk.stop - chunk.first_output for chunk in chunks) <= self.capacity.outputs
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert len(self.scheduler.running) <= self.capacity.users

    def check_ownership(self):
        assert Counter([*self.scheduler.running, *self.waiting]) == Counter(list(self.ends))
        assert len(self.scheduler.running) + len(self.scheduler.waiting) == len(self.ends)
        assert not any(sequence.pages for sequence in self.waiting)
        prefixes = defaultdict(list)
        for sequence in self.scheduler.running:
            for index, page in enumerate(sequence.pages):
                end = (index + 1) * PAGE
                prefixes[page].append(sequence.tokens[:end] if sequence.computed >= end else None)
        assert self.scheduler.pool.free == self.capacity.pages - len(prefixes)
        for first, *others in prefixes.values():
            assert all(first is not None and other == first for other in others)

    def drain(self):
        for _ in range(20 * sum(self.ends.values()) + 1):
            if not self.step():
                break
        assert not self.ends
        assert self.scheduler.pool.free == self.capacity.pages


def spans(chunks):
    return [(chunk.sequence, chunk.start, chunk.stop) for chunk in chunks]


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("grouped", [False, True])
def test_random_traffic(prefix_cache, grouped):
    seen = Counter()
    for seed in range(40):
        rng = random.Random(seed)
        step_tokens = rng.choice([1, 7, 32, 50, 256])
        outputs = min(rng.choice([2, 8, 64]), step_tokens)
        sim = Simulation(rng.randint(2, 9), rng.randint(1, 8), step_tokens, outputs, prefix_cache)
        # Prompts are cut from the same few pages in any order, so equal pages turn up after unequal prefixes.
        blocks, sequences = [rng.choices(range(9), k=PAGE) for _ in range(2)], []
        for _ in range(80):
            if rng.random() < 0.2:
                length = rng.randrange(1, min(sim.capacity.context, 4 * PAGE))
                prompt = [token for block in rng.choices(blocks, k=4) for token in block][:length]
                new_tokens = rng.randint(1, min(sim.capacity.context - length, 40))
                request, sim.unfair = rng.randrange(4), grouped
                fields = {"request": request, "priority": request // 3} if grouped else {}
                sequences.append(sim.add(prompt, new_tokens, scored=rng.random() < 0.2, **fields))
            if sim.ends and rng.random() < 0.06:
                victim = rng.choice(list(sim.ends))
                seen["cancelled", bool(victim.pages), victim.computed < len(victim.tokens) - 1] += 1
                sim.remove(victim)
            sim.step()
        sim.drain()
        assert sorted(sim.scheduler.pool.acquire((), sim.capacity.pages)) == list(range(sim.capacity.pages))
        seen["preempted"] += sim.scheduler.preemptions
        seen["hit"] += sum(bool(sequence.cache_hits) for sequence in sequences)
    queued, prefilling, decoding = (("cancelled", *state) for state in ((False, True), (True, True), (True, False)))
    assert all(seen[event] >= 5 for event in ("preempted", queued, prefilling, decoding)), seen
    assert (seen["hit"] > 0) == prefix_cache


def test_a_long_prompt_shares_its_steps_with_decodes():
    sim = Simulation(step_tokens=50)
    a, b = sim.add([1] * 5, 20), sim.add([2] * 9, 20)
    sim.step()
    long = sim.add([3] * 100, 1)
    for step, (start, stop) in enumerate([(0, 48), (48, 96), (96, 100)]):
        assert spans(sim.step()) == [(a, 5 + step, 6 + step), (b, 9 + step, 10 + step), (long, start, stop)]


def test_short_requests_do_not_overtake_one_that_needs_the_whole_pool():
    sim = Simulation(pages=4)
    sim.add([1] * 5, 10)
    big = sim.add([2] * (4 * PAGE - 1), 1)
    for _ in range(12):  # ten for the first request, and two for this one
        sim.add([3] * 5, 10)
        sim.step()
    assert big not in sim.ends


def test_the_youngest_is_preempted_and_keeps_its_place_in_the_queue():
    sim = Simulation(pages=3, step_tokens=256)
    oldest, middle, youngest, queued = (sim.add([i] * length, 3) for i, length in enumerate([PAGE, 5, 5, 5]))
    sim.step()
    assert spans(sim.step()) == [(oldest, PAGE, PAGE + 1), (middle, 5, 6)]
    assert sim.waiting == [youngest, queued]
    sim.step()
    assert spans(sim.step()) == [(youngest, 0, 6), (queued, 0, 5)]


@pytest.mark.parametrize(("length", "hits"), [(PAGE, 0), (PAGE + 1, PAGE), (3 * PAGE, 2 * PAGE)])
def test_a_cached_prompt_still_computes_its_last_token(length, hits):
    sim = Simulation()
    sim.add(range(length), 1)
    sim.drain()
    again = sim.add(range(length), 1)
    assert spans(sim.step()) == [(again, hits, length)]
    assert again.cache_hits == hits


def test_the_prefix_used_longest_ago_is_evicted():
    sim = Simulation(pages=3)

    def hit(token):
        sequence = sim.add([token] * (PAGE + 1), 1)
        sim.drain()
        return sequence.cache_hits > 0

    assert [hit(token) for token in (1, 2, 1, 3, 1, 2)] == [False, False, True, False, True, False]


def test_a_short_prompt_starts_at_once_beside_a_long_one_which_is_never_starved():
    sim = Simulation(pages=80, users=8, step_tokens=64, outputs=8)
    long = sim.add(range(1000), 1)
    sim.step()
    short = sim.add([7] * 20, 5)
    assert spans(sim.step()) == [(long, 64, 80), (short, 0, 20)]  # a short step, for that first token
    for step in range(70):  # the shorter prompts alone would fill every step
        sim.add([step] * 60, 1)
        before = long.computed
        sim.step()
        if long not in sim.ends:
            break
        assert long.computed - before >= 14
    assert long not in sim.ends


def test_prompts_with_one_prefix_compute_it_once():
    sim = Simulation(pages=40, step_tokens=64)
    for last in range(3):
        sim.add([*range(10 * PAGE), last], 1)
    rows = 0
    while chunks := sim.step():
        rows += sum(chunk.stop - chunk.start for chunk in chunks)
    assert rows == 10 * PAGE + 3


@pytest.mark.parametrize("limit", [{"users": 4}, {"users": 8, "outputs": 8, "pages": 4}], ids=["slots", "pages"])
def test_a_request_with_many_answers_makes_room_for_another(limit):
    sim = Simulation(**limit)
    for _ in range(10):
        sim.add([1] * 5, 20, request="large")
    sim.step()
    newcomers = [sim.add([2] * 5, 5, request="small") for _ in range(3)]
    assert [chunk.sequence for chunk in sim.step() if chunk.sequence.request == "small"] == newcomers[:2]
    sim.drain()
    assert sim.scheduler.preemptions == 2


def test_lower_priority_numbers_start_first_and_are_preempted_last():
    sim = Simulation(users=1)
    sim.unfair = True
    added = [sim.add([priority + 5] * 5, 1, priority=priority) for priority in (3, 0, -2, 0)]
    assert [sim.step()[0].sequence for _ in range(4)] == [added[index] for index in (2, 1, 3, 0)]

    sim = Simulation(pages=2)
    sim.unfair = True
    older = sim.add([1] * 5, 20, priority=1)
    sim.step()
    urgent = sim.add([2] * PAGE, 3)
    sim.step()
    assert spans(sim.step()) == [(urgent, PAGE, PAGE + 1)] and sim.waiting == [older]


def test_the_pacer_aims_at_its_time_but_keeps_steps_worth_running():
    pacer = Pacer(200)
    for row_ms, expected in (1, 192), (2.5, 80), (50, 32), (1, 192):
        pacer.record(pacer.rows, int(pacer.rows * row_ms * 1e6))
        pacer.record(1, 30_000_000)  # a decode step says nothing about the cost of a row
        assert pacer.rows == expected


def test_a_tenant_gets_its_share_of_the_slots_whatever_anothers_priority():
    simulation = Simulation(pages=64)
    simulation.unfair = True
    for user in range(12):
        simulation.add([user] * 3, 30, tenant="ana", priority=-9)
    simulation.step()
    for user in range(3):
        simulation.add([user] * 4, 30, tenant="ben", priority=9)
    assert Counter(chunk.sequence.tenant for chunk in simulation.step()) == {"ana": 2, "ben": 2}
    simulation.drain()


def test_tenants_take_turns_at_a_lone_slot():
    simulation = Simulation(users=1)
    simulation.unfair = True
    for tenant in "aaaabb":
        simulation.add([1, 2], 1, tenant=tenant, priority=ord(tenant))
    assert "".join(simulation.step()[0].sequence.tenant for _ in range(6)) == "ababaa"


def test_tenants_prompts_share_a_step_evenly():
    simulation = Simulation(pages=64, users=8)
    simulation.unfair = True
    for user, (tenant, length) in enumerate([("ana", 200)] * 3 + [("ben", 200), ("cy", 4)]):
        simulation.add([user] * length, 1, tenant=tenant, priority=user)
    rows = Counter()
    for sequence, start, stop in spans(simulation.step()):
        rows[sequence.tenant] += stop - start
    assert rows == {"ana": 30, "ben": 30, "cy": 4}


@pytest.mark.parametrize("seed", range(20))
def test_random_tenants_all_finish_in_a_small_pool(seed):
    rng = random.Random(seed)
    simulation = Simulation(pages=6, users=rng.randint(1, 6), step_tokens=rng.choice([2, 16, 64]))
    simulation.unfair = True
    for _ in range(12):
        prompt, tenant = rng.choices(range(2), k=rng.randint(1, 120)), rng.choice("abc")
        simulation.add(prompt, rng.randint(1, 60), tenant=tenant, salt=tenant.encode(), priority=rng.randint(0, 2))
        simulation.step()
    simulation.drain()
