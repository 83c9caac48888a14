"""The time split is true: a known delay shows up in the part where it was put, and in no other.

Noise only ever adds time, so each figure is the least of a few short runs.
"""

import time

import pytest

from ringmill import ops
from ringmill.device import Device
from ringmill.serve import Engine
from ringmill.serve.engine.loop import Loop
from ringmill.serve.runner.runner import Job
from ringmill.serve.scheduling.scheduler import Scheduler
from ringmill.serve.text.detokenizer import Detokenizer
from support.devices import pause
from support.models import TINY_PAGE_BYTES, random_tokens, scheduler_of, slow_down

DELAY_MS = 20
PARTS = ("device_ms", "dispatch_ms", "readback_ms", "host_ms", "other_ms")
FIRST_TOKEN = {"queue_ms", "ttft_ms", "prefill_tps"}


def pause_before(monkeypatch, op, before_ms=0, inside_ms=0):
    """Engines made from now on record a pause ahead of an op that runs once in a step."""
    original = getattr(ops, op)

    def paused(tensor, *args):
        tensor.device.submit(pause(before_ms * 1e6, inside_ms * 1e6))
        return original(tensor, *args)

    monkeypatch.setattr(ops, op, paused)


def least(runs):
    return {part: min(abs(getattr(timings, part)) for timings in runs) for part in PARTS}


def split(model, runs=4, **settings):
    with Engine(model, device="cpu", threads=1, **settings) as engine:
        return least([engine.generate("Hi", max_tokens=3, ignore_eos=True)[0].timings for _ in range(runs)])


def check_only(part, delayed, plain):
    assert delayed[part] >= DELAY_MS
    for other in set(PARTS) - {part}:
        assert delayed[other] < plain[other] + DELAY_MS / 4, other


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    ("op", "where", "part"),
    [
        ("sample", "inside_ms", "device_ms"),
        ("sample", "before_ms", "dispatch_ms"),
        ("embedding", "before_ms", "dispatch_ms"),  # from submit to the first kernel
    ],
)
def test_a_delay_on_the_device(tiny, monkeypatch, op, where, part, trace):
    plain = split(tiny(), trace=trace)
    pause_before(monkeypatch, op, **{where: DELAY_MS})
    check_only(part, split(tiny(), trace=trace), plain)


@pytest.mark.parametrize(
    ("owner", "method", "part"),
    [
        (Device, "read", "readback_ms"),
        (Device, "write", "host_ms"),
        (Scheduler, "schedule", "host_ms"),
        (Detokenizer, "push", "host_ms"),
        (Loop, "_deliver", "host_ms"),
    ],
)
def test_a_delay_on_the_host(tiny, monkeypatch, owner, method, part):
    plain = split(tiny())
    slow_down(monkeypatch, owner, method, DELAY_MS / 1000)
    check_only(part, split(tiny()), plain)


def test_the_wait_for_python_after_a_replay_is_host_time(tiny, monkeypatch):
    plain, run = split(tiny()), Job.run
    monkeypatch.setattr(Job, "run", lambda job: (run(job), time.sleep(DELAY_MS / 1000))[0])
    check_only("host_ms", split(tiny()), plain)


def test_untraced_raises_dispatch_and_not_device(tiny):
    traced, untraced = (split(tiny(), runs=30, trace=trace) for trace in (True, False))
    assert untraced["dispatch_ms"] > 3 * traced["dispatch_ms"]
    assert abs(untraced["device_ms"] - traced["device_ms"]) < (untraced["dispatch_ms"] - traced["dispatch_ms"]) / 4


def test_end_to_end_agrees_with_a_stopwatch(tiny, monkeypatch):
    def error(engine):
        arrivals = [(time.perf_counter(), piece) for piece in engine.stream("Hi", max_tokens=12, ignore_eos=True)]
        (first, _), (last, piece) = arrivals[0], arrivals[-1]
        return abs(piece.timings.e2e_tsu * (last - first) / 11 - 1)  # few tokens, so that one too many would show

    pause_before(monkeypatch, "sample", before_ms=DELAY_MS / 2, inside_ms=DELAY_MS)
    with Engine(tiny(), device="cpu") as engine:
        assert any(error(engine) < 0.05 for _ in range(4))


def test_time_spent_preempted_is_other(tiny, monkeypatch):
    pause_before(monkeypatch, "sample", inside_ms=DELAY_MS)
    prompts = [random_tokens(31, seed) for seed in (1, 2)]
    with Engine(tiny(), device="cpu", kv_memory=2 * TINY_PAGE_BYTES, prefix_cache=False) as engine:
        runs = [engine.generate(prompts, max_tokens=7, ignore_eos=True) for _ in range(3)]
        assert scheduler_of(engine).preemptions == 3
    older, younger = (least([run[user].timings for run in runs]) for user in (0, 1))
    waited = 5 * DELAY_MS  # after two tokens each, the older takes both pages for its other five
    assert younger["other_ms"] >= waited / 6
    assert older["other_ms"] < DELAY_MS / 4
    assert all(younger[part] < older[part] + DELAY_MS / 4 for part in PARTS[:-1])
    assert all(run[1].timings.max_gap_ms >= waited + DELAY_MS for run in runs)


def test_a_shared_step_counts_whole_for_each_user_and_a_queue_counts_for_none(tiny, monkeypatch):
    pause_before(monkeypatch, "sample", inside_ms=DELAY_MS)
    with Engine(tiny(), device="cpu", max_users=2) as engine:
        runs = [engine.generate("Hi", n=3, max_tokens=3, ignore_eos=True) for _ in range(3)]
    for user in range(3):
        parts = least([run[user].timings for run in runs])
        assert parts["device_ms"] >= DELAY_MS > 4 * parts["other_ms"]
    for first, _, queued in runs:
        assert queued.timings.queue_ms >= 3 * DELAY_MS
        assert queued.timings.ttft_ms >= queued.timings.queue_ms + DELAY_MS
        assert first.timings.queue_ms < queued.timings.queue_ms


def test_the_benchmark_times_only_steps_in_which_all_decode(tiny, monkeypatch):
    pause_before(monkeypatch, "sample", inside_ms=DELAY_MS)
    with Engine(tiny(), device="cpu", max_step_tokens=16, prefix_cache=False) as engine:
        runs = [engine.batch(users=4, prompt_tokens=16, new_tokens=3).run().watch.timings() for _ in range(4)]
    assert least(runs)["device_ms"] >= DELAY_MS > 4 * least(runs)["other_ms"]
    for timings in runs:
        assert timings.ttft_ms >= 4 * DELAY_MS
        assert timings.prefill_tps == pytest.approx(64_000 / (timings.ttft_ms - timings.queue_ms))


def test_the_measured_parts_add_up_to_a_stopwatch(tiny, monkeypatch):
    """`other_ms` is left out: it is the remainder, so with it the sum would be right whatever the parts were."""

    def error(engine):
        arrivals = [(time.perf_counter(), delta) for delta in engine.stream("Hi", max_tokens=12, ignore_eos=True)]
        (first, _), (last, delta) = arrivals[0], arrivals[-1]
        return abs(sum(getattr(delta.timings, part) for part in PARTS[:-1]) * 11 / 1000 / (last - first) - 1)

    # Each part gets a quarter of the token, so one that is lost or counted twice is far outside the 5%.
    pause_before(monkeypatch, "sample", before_ms=DELAY_MS / 4, inside_ms=DELAY_MS / 4)
    slow_down(monkeypatch, Device, "read", DELAY_MS / 4000)
    slow_down(monkeypatch, Scheduler, "schedule", DELAY_MS / 4000)
    with Engine(tiny(), device="cpu", speculate=0) as engine:
        assert any(error(engine) < 0.05 for _ in range(4))


def test_derived_fields(tiny):
    with Engine(tiny(), device="cpu") as engine:
        t = engine.generate(random_tokens(50), max_tokens=8, ignore_eos=True)[0].timings
    assert (t.e2e_tsu, t.device_tsu) == pytest.approx((1000 / t.e2e_ms, 1000 / t.device_ms))
    assert t.zero_dispatch_speedup == pytest.approx(t.e2e_ms / (t.e2e_ms - t.dispatch_ms))
    assert t.prefill_tps == pytest.approx(50_000 / (t.ttft_ms - t.queue_ms))
    assert t.e2e_ms <= t.max_gap_ms < 7 * t.e2e_ms
    assert t.collective_ms == 0


def test_one_token_gives_nulls(tiny):
    with Engine(tiny(), device="cpu") as engine:
        [result] = engine.generate("Hi", max_tokens=1)
    assert {name for name, value in vars(result.timings).items() if value is not None} == FIRST_TOKEN | {
        "draft_tokens",
        "load_ms",
        "picture_ms",
    }
