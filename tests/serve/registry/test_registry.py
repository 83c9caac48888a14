"""Loading and unloading: who gets the memory, and whose requests a fault reaches."""

import os
import shutil
import threading
import time
import weakref
from contextlib import contextmanager

import pytest

from ringmill.device import RingmillError
from ringmill.scripts.bench.memory import resident_bytes
from ringmill.serve import Engine
from ringmill.serve.errors import Overloaded, Stopped
from ringmill.serve.registry import registry as module
from ringmill.serve.registry.registry import Registry
from support.models import PATIENCE_S, random_tokens, wait_until
from support.server import spec
from support.tiny import write_tiny

GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def size(tiny):
    return Engine.survey(spec(tiny()).settings).nbytes


@pytest.fixture
def started(tiny, size):
    """Models a, b and c, in memory that has room for `room` of them."""
    registries = []

    def start(room, idle_seconds=None, **settings):
        specs = [spec(tiny(), name, memory=int((room + 0.5) * size), **settings) for name in "abc"]
        registries.append(Registry(specs, idle_seconds).start())
        return registries[-1]

    yield start
    for registry in registries:
        registry.close()


@contextmanager
def using(registry, name):
    lease = registry.lease(registry.by_name[name])
    try:
        yield lease.engine.result(PATIENCE_S)
    finally:
        registry.release(lease)


def ask(registry, name):
    with using(registry, name) as engine:
        return engine.generate("Hello", **GREEDY)[0].token_ids


def loaded(registry):
    return "".join(entry.name for entry in registry.entries if entry.engine)


def test_the_least_recently_used_makes_room_and_answers_stay_the_same(started, tiny):
    with Engine(tiny()) as alone:
        expected = alone.generate("Hello", **GREEDY)[0].token_ids
    registry = started(2)
    assert loaded(registry) == "ab"
    for name, then in ("a", "ab"), ("c", "ac"), ("b", "bc"), ("c", "bc"), ("a", "ac"):
        assert (ask(registry, name), loaded(registry)) == (expected, then)
    assert len({entry.engine.model.device.pool for entry in registry.entries if entry.engine}) == 1


def test_an_idle_model_leaves_before_an_older_one_that_is_in_use(started):
    registry = started(2)
    with using(registry, "a"):
        ask(registry, "b")
        ask(registry, "c")
        assert loaded(registry) == "ac"


def test_a_model_in_use_stays_and_new_requests_cannot_starve_a_waiting_one(started):
    registry = started(1)
    a, b, _ = registry.entries
    with using(registry, "a") as engine:
        waiting = registry.lease(b)
        wait_until(lambda: a.leaving)
        later = registry.lease(a)
        assert engine.generate("Hello", **GREEDY) and not (waiting.engine.done() or later.engine.done())
    assert waiting.engine.result(PATIENCE_S).generate("Hello", **GREEDY) and not later.engine.done()
    registry.release(waiting)
    assert later.engine.result(PATIENCE_S) is not engine and later.waited_ns > 0 and loaded(registry) == "a"


def test_a_model_need_not_leave_once_the_waiting_client_has_gone(started):
    registry = started(1)
    a, b, _ = registry.entries
    with using(registry, "a") as engine:
        waiting = registry.lease(b)
        wait_until(lambda: a.leaving)
        later = registry.lease(a)
        registry.release(waiting)
        assert later.engine.result(PATIENCE_S) is engine and b.loads == 0


def test_a_small_model_need_not_wait_behind_a_large_one(tiny, size):
    pools = {"busy": "20MiB", "idle": "4MiB", "large": "20MiB", "small": "4MiB"}
    specs = [spec(tiny(), name, kv_memory=pool, memory=size * 5 // 2 + (16 << 20)) for name, pool in pools.items()]
    with Registry(specs) as registry, using(registry.start(), "busy"):
        waiting = registry.lease(registry.by_name["large"])
        wait_until(lambda: registry.default.leaving)
        assert ask(registry, "small") and loaded(registry) == "busysmall" and not waiting.engine.done()


def test_files_that_change_while_a_model_is_unloaded_count_before_it_loads(tiny, tmp_path, size):
    folder = shutil.copytree(tiny(), tmp_path / "c")
    specs = [spec(each, name, memory=size * 5 // 2) for each, name in zip([tiny(), tiny(), folder], "abc", strict=True)]
    with Registry(specs) as registry:
        registry.start()
        write_tiny(folder, "llama", "float32", intermediate_size=size // (6 * 72 * 4))
        assert ask(registry, "c") and loaded(registry) == "c"


def test_many_threads_all_get_their_answers_within_the_budget(started):
    registry, answers, peaks = started(2), [], []

    def work(user):
        for turn in range(6):
            answers.append(ask(registry, "abc"[(user + turn * (1 + user % 2)) % 3]))
            peaks.append(sum(entry.claimed for entry in registry.entries))

    threads = [threading.Thread(target=work, args=[user]) for user in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == answers[:1] * 36 and max(peaks) <= registry.budget
    assert sum(entry.loads for entry in registry.entries) > 3


def test_idle_models_are_unloaded_and_freed(started):
    registry = started(3, idle_seconds=0.05)
    with using(registry, "b") as engine:
        wait_until(lambda: loaded(registry) == "b")
        gone = weakref.ref(engine._stepper.runner)
    wait_until(lambda: not loaded(registry) and gone() is None)
    assert ask(registry, "a")


def test_memory_returns_to_the_system(tmp_path):
    large = write_tiny(tmp_path, "llama", "float32", hidden_size=576, intermediate_size=8192)
    with Registry([spec(large, "large")]) as registry:
        weights = registry.start().default.engine.model.weight_bytes
        with using(registry, "large") as engine:  # a reply that is still being sent may hold it like this
            engine.generate(random_tokens(100), **GREEDY)
        before = resident_bytes(os.getpid())
        registry.expire(registry.default)
        wait_until(lambda: not (registry.default.engine or registry.changing))
        assert before - resident_bytes(os.getpid()) > 0.95 * weights > 90e6


def test_a_broken_model_fails_only_its_own_requests_and_evicts_nobody(tiny, tmp_path, size, monkeypatch):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    folder = shutil.copytree(tiny(), tmp_path / "b")
    os.truncate(folder / "model.safetensors", 1000)
    specs = [spec(each, name, memory=size * 3 // 2) for each, name in ((tiny(), "a"), (folder, "b"))]
    with Registry(specs) as registry:
        registry.start()
        with pytest.raises(Stopped, match=r"b cannot be loaded: .*model\.safetensors"):
            ask(registry, "b")
        assert loaded(registry) == "a" and not registry.stopped
        shutil.copy(tiny() / "model.safetensors", folder)
        assert ask(registry, "b") == ask(registry, "a")


def test_a_model_that_dies_is_loaded_again(started, monkeypatch):
    registry = started(3)
    expected = ask(registry, "a")
    monkeypatch.setattr(registry.default.engine._stepper.runner, "prepare", lambda *_: 1 / 0)
    with pytest.raises(Stopped, match="died"):
        ask(registry, "a")
    assert not registry.stopped and ask(registry, "b") == ask(registry, "a") == expected


def test_a_slow_load_holds_up_no_other_load_or_answer(started, monkeypatch):
    registry, go = started(3, max_queue=2), threading.Event()
    a, b, c = registry.entries
    for entry in b, c:
        registry.expire(entry)
    wait_until(lambda: loaded(registry) == "a" and not registry.changing)
    load = registry._load
    monkeypatch.setattr(registry, "_load", lambda entry: (entry is b and go.wait(PATIENCE_S), load(entry)))
    waiting = [registry.lease(b, "ana") for _ in range(2)]
    with pytest.raises(Overloaded, match="2 requests are waiting for b"):
        registry.lease(b, "ana")
    waiting.append(registry.lease(b, "ben"))
    assert ask(registry, "a") == ask(registry, "c") and a.loads == 1
    registry.close("goodbye")
    assert [str(each.engine.exception()) for each in waiting] == ["goodbye"] * 3
    go.set()
    wait_until(lambda: not registry.changing)
    assert not b.engine


def test_default_pools_leave_room_for_each_other_and_keep_their_size(tiny):
    with Registry([spec(tiny(), name, kv_memory=None, memory="64MiB") for name in "abc"]) as registry:
        cards = [entry.card for entry in registry.start(preload=False).entries]
        assert not loaded(registry) and 32 << 20 < sum(card.nbytes for card in cards) <= 64 << 20
        for name, card in zip("abc", cards, strict=True):
            with using(registry, name) as engine:
                assert engine.model.capacity.context == card.context
                assert engine.model.card.nbytes == pytest.approx(card.nbytes, rel=0.01)
        assert loaded(registry) == "abc"


def test_what_is_refused_at_the_start(tiny, tmp_path):
    with pytest.raises(RingmillError, match=r"b could never fit: .* of --memory is free"):
        Registry([spec(tiny(), "a", memory="8MiB"), spec(tiny(), "b", memory="8MiB", kv_memory="9MiB")]).start()
    with pytest.raises(RingmillError, match="a cannot be loaded"):
        Registry([spec(tmp_path, "a"), spec(tmp_path, "b")]).start()
    with pytest.raises(RingmillError, match=r"b cannot be loaded: .*--max-context"):
        Registry([spec(tiny(), "a"), spec(tiny(), "b", max_context=9999)]).start()
    with pytest.raises(RingmillError, match="'a' names two models"):
        Registry([spec(tiny(), "a"), spec(tiny(), "b", "a")])
    with pytest.raises(RingmillError, match="cuda serves one model"):
        Registry([spec(tiny(), name, device="cuda") for name in "ab"])


def test_busy_models_take_turns_and_the_wait_is_billed(started, monkeypatch):
    registry, order, results = started(3, speculate=0), [], {}

    def work(name):
        with using(registry, name) as engine:
            [results[name]] = engine.generate("Hello", max_tokens=20, ignore_eos=True)

    for entry in registry.entries[:2]:
        runner = entry.engine._stepper.runner

        def prepare(*step, name=entry.name, original=runner.prepare):
            order.append(name)
            time.sleep(0.01 * (name == "b") + 0.002)
            return original(*step)

        monkeypatch.setattr(runner, "prepare", prepare)
    (other := threading.Thread(target=work, args=["b"])).start()
    wait_until(lambda: order)
    work("a")
    other.join()
    assert "ab" * 8 in "".join(order)
    timings = results["a"].timings
    assert timings.wait_ms > 5 and abs(timings.other_ms) < timings.wait_ms / 2
