"""When tiles are encoded, who shares them, and what happens when that fails."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringmill.device import RingmillError
from ringmill.models.vision.vision import Vision
from ringmill.ops import PAGE
from ringmill.serve import Engine
from ringmill.serve.chat.conversation import Conversation
from ringmill.serve.errors import ContextExceeded, EngineError, RequestError
from ringmill.serve.runner.lane import Lane
from ringmill.serve.telemetry.metrics import Families, Metrics
from ringmill.serve.telemetry.profile import profiler
from ringmill.serve.telemetry.profile.analysis import sections
from ringmill.serve.telemetry.profile.dump import read_dump
from ringmill.serve.tenant import Tenant
from support.models import PATIENCE_S, is_idle, wait_until
from support.pictures import noise
from support.tiles import SAMPLING, asking, bits, count_tiles
from support.vision import write_vision_model

ONE, OTHER, TILES = noise(60, 60), noise(60, 60, seed=1), 5
CHAT = asking("See", ONE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(model):
    with Engine(model, device="cpu", threads=1, speculate=0) as engine:
        yield engine


def submit(engine, messages, tenant):
    request, ended = engine.prepare_chat(Conversation(messages), SAMPLING), threading.Event()
    request.admit(Tenant.of(tenant, tenant), 0)
    engine.submit(request, ended.set, streamed=False)
    return request, ended


def op_by_op(monkeypatch, before=lambda: None):
    advance = Lane.advance
    monkeypatch.setattr(Lane, "advance", lambda lane, _: (before(), advance(lane, -1))[1])


def test_a_picture_is_encoded_once_for_all_its_answers_and_turns(engine, monkeypatch):
    tiles, length = count_tiles(monkeypatch), len(engine.chat_prompt(CHAT))
    [*_, last] = engine.stream_chat(CHAT, **SAMPLING, n=3)
    assert len(tiles) == TILES and last.finish_reason
    assert tiles[-1].stop > length // PAGE * PAGE, "the prompt must end with part of a tile that no page holds"
    again = engine.chat(CHAT, **SAMPLING)
    later = engine.chat([*CHAT, {"role": "assistant", "content": "Noise."}, *asking("And ", ONE)], **SAMPLING)
    assert len(tiles) == TILES
    assert again.cached_tokens == later.cached_tokens == length // PAGE * PAGE
    assert again.timings.picture_ms == later.timings.picture_ms == 0


def test_pictures_tenants_and_placeholders_share_nothing(engine, monkeypatch):
    tiles, first = count_tiles(monkeypatch), engine.chat(CHAT, **SAMPLING)
    before = tiles[0].start // PAGE * PAGE
    other = engine.chat(asking("See", OTHER), **SAMPLING)
    [bare] = engine.generate(engine.chat_prompt(CHAT), **SAMPLING)
    assert other.cached_tokens == bare.cached_tokens == before and len(tiles) == 2 * TILES
    assert first.logprobs != other.logprobs and first.logprobs != bare.logprobs
    request, ended = submit(engine, CHAT, "ada")
    assert ended.wait(PATIENCE_S)
    [theirs] = request.results()
    assert (theirs.cached_tokens, len(tiles), bits(theirs)) == (0, 3 * TILES, bits(first))
    assert request.usage.picture_tokens == 9 * TILES
    assert 0 < theirs.timings.picture_ms < theirs.timings.ttft_ms


def test_without_the_prefix_cache_only_one_requests_answers_share(model, monkeypatch):
    tiles = count_tiles(monkeypatch)
    with Engine(model, prefix_cache=False, max_users=1) as engine:
        for done in (1, 2):
            list(engine.stream_chat(CHAT, **SAMPLING, n=2))
            assert len(tiles) == done * TILES


def test_a_stream_goes_on_while_the_tower_loads_and_between_its_slices(engine, monkeypatch):
    stream = engine.prepare([[5, 6]], {"max_tokens": 400, "ignore_eos": True})
    [task], load, seen = stream.choices, Vision.load, []

    def slow_load(*args):
        engine.submit(stream, lambda: None, streamed=False)
        wait_until(lambda: task.generated > 2)
        return load(*args)

    monkeypatch.setattr(Vision, "load", slow_load)
    monkeypatch.setattr(task.stops, "push", lambda *_: threading.Event().wait(0.001) or "")
    op_by_op(monkeypatch, lambda: seen.append(task.generated))
    engine.chat(CHAT, **SAMPLING)
    assert seen[:10] == [*range(seen[0], seen[0] + 10)]


def test_a_tenants_many_pictures_do_not_hold_up_anothers(engine, monkeypatch):
    tiles, both = count_tiles(monkeypatch), threading.Event()
    op_by_op(monkeypatch, both.wait)
    many = [submit(engine, asking(noise(60, 60, seed)), "ada") for seed in range(2, 6)]
    few = submit(engine, CHAT, "bob")
    both.set()
    assert all(ended.wait(PATIENCE_S) for _, ended in [*many, few])
    assert sum(span.picture.data == ONE for span in tiles[: 3 * TILES]) == TILES


def test_a_hang_up_ends_the_encoding(engine, monkeypatch):
    slices, request = [], engine.prepare_chat(Conversation(CHAT), SAMPLING)
    op_by_op(monkeypatch, lambda: slices.append(engine.cancel(request)))
    engine.submit(request, lambda: None, streamed=False)
    wait_until(lambda: slices and is_idle(engine))
    engine.generate([5], max_tokens=3)
    assert len(slices) == 1
    assert engine.chat(CHAT, **SAMPLING).finish_reason == "length"


def test_a_tower_that_cannot_load_fails_only_pictures(engine, monkeypatch):
    def broken(*_):
        raise RingmillError("the file is cut off")

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as threads:
        patch.setattr(Vision, "load", broken)
        text = threads.submit(engine.generate, [5], max_tokens=50, ignore_eos=True)
        with pytest.raises(EngineError, match="a picture could not be encoded: the file is cut off"):
            list(engine.stream_chat(CHAT, **SAMPLING, n=2))
        assert len(text.result()[0].token_ids) == 50
    wait_until(lambda: is_idle(engine))
    assert engine.chat(CHAT, **SAMPLING).finish_reason == "length"


def test_refusals_come_before_any_work(model, monkeypatch):
    monkeypatch.delattr(Vision, "load")
    with Engine(model, max_context=40) as engine, pytest.raises(ContextExceeded):
        engine.chat(CHAT)
    with Engine(model, device="mesh:2") as engine:
        assert "vision" not in engine.model.card.abilities and engine.chat(asking("Hi"), max_tokens=1).token_ids
        with pytest.raises(RequestError, match=r"mesh:2.* cannot run a vision tower; use cpu"):
            engine.chat(CHAT)


def test_the_tower_is_in_the_card_and_is_freed_on_close(engine, monkeypatch):
    towers, load = [], Vision.load
    monkeypatch.setattr(Vision, "load", lambda *args: (tower := load(*args), towers.append(weakref.ref(tower)))[0])
    engine.chat(CHAT, **SAMPLING)
    card, weight_bytes = engine.model.card, Vision.weight_bytes
    monkeypatch.setattr(Vision, "weight_bytes", lambda *args: weight_bytes(*args) + 1000)
    assert "vision" in card.abilities
    assert Engine.survey(engine.model.settings).working_bytes == card.working_bytes + 1000
    engine.close()
    assert [tower() for tower in towers] == [None]


def test_the_time_is_a_named_part(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "_measure_limits", lambda _: {"bytes_per_s": 1e10, "flops": {}})
    engine.listeners.add(Metrics(families := Families(), "tiny", engine.load))
    (recording := engine.profiler(tmp_path)).start(10**6)
    engine.chat(CHAT, **SAMPLING)
    recording.write(recording.stop())
    assert families.registry.get_sample_value("ringmill:step_seconds_total", {"model_name": "tiny", "part": "picture"})
    found = {section.steps[0].phase: section for section in sections(read_dump(tmp_path))}
    assert len(found["picture"].steps) == TILES and "PackedAttention" in {op.name for op in found["picture"].ops}
    assert found["prefill"].parts["picture"] > 0 and found["prefill"].parts["other"] >= 0


@pytest.mark.full
def test_text_never_imports_pillow(model):
    script = f"import sys, ringmill.serve as s; s.Engine('{model}').generate('a', max_tokens=1)"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'PIL' not in sys.modules"], check=True)
