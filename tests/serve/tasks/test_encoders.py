"""Serving an encoder: what is embedded, what is refused, and who waits for whom."""

import sys
import threading

import numpy as np
import pytest
import transformers

from ringmill.device import RingmillError
from ringmill.scripts.chat import chat
from ringmill.scripts.command import run
from ringmill.scripts.decode_bench import decode_bench
from ringmill.scripts.generate import generate
from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from ringmill.serve.loading.memory import NoRoom
from ringmill.serve.loading.settings import Settings
from ringmill.serve.runner.lane import Lane
from ringmill.serve.telemetry.events import Listener
from ringmill.serve.telemetry.profile import profiler
from ringmill.serve.telemetry.profile.dump import read_dump
from ringmill.serve.telemetry.timing import PARTS
from ringmill.serve.tenant import Tenant
from support.encoders import reference_hidden, tiny_encoder, write_modules
from support.models import PATIENCE_S, wait_until
from support.server import refusal, serving

TEXTS = ["a", "the sky is blue", "grass is green, and so on"]
LONG = "the sky is blue. " * 40
PROMPTS = {"query": "ask: ", "passage": "text: ", "topic": "about: "}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_encoder(tmp_path_factory.mktemp("encoder"))
    write_modules(folder, prompts=PROMPTS)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def check(ours, folder, inputs, skipped=0, dimensions=None):
    pooled = np.array([np.asarray(reference_hidden(folder, ids))[skipped:].mean(0)[:dimensions] for ids in inputs])
    assert np.abs(np.array(ours) - pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).max() < 1e-4


def embedded(server, **fields):
    return [each["embedding"] for each in server.post("/v1/embeddings", **fields).json()["data"]]


def test_the_route_matches_transformers(server, folder, tokenizer):
    ids = tokenizer(TEXTS).input_ids
    for inputs in TEXTS, ids:
        reply = server.sdk.embeddings.create(model=server.model, input=inputs, dimensions=8)
        check([each.embedding for each in reply.data], folder, ids, dimensions=8)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert 0 < reply.timings["device_ms"] < reply.timings["e2e_ms"]
    assert server.post("/tokenize", prompt=TEXTS[1]).json()["tokens"] == ids[1]


def test_prompts(server, folder, tokenizer, tmp_path):
    for field, name, own in [
        ("prompt_name", "topic", "topic"),
        ("input_type", "search_query", "query"),
        ("input_type", "document", "passage"),
    ]:
        check(embedded(server, input="sky", **{field: name}), folder, [tokenizer(PROMPTS[own] + "sky").input_ids])
    assert "topic" in refusal(server.post("/v1/embeddings", input="a", prompt_name="other"))["message"]
    assert refusal(server.post("/v1/embeddings", input=[5], prompt_name="query"))["param"] == "input"

    write_modules(other := tiny_encoder(tmp_path), prompts=PROMPTS, default_prompt="topic", include_prompt=False)
    with Engine(other) as engine:
        check(engine.embed("sky"), other, [tokenizer("about: sky").input_ids], len(tokenizer("about: ").input_ids) - 1)


def test_a_long_text_is_refused_or_cut(server, folder, tokenizer):
    message = refusal(server.post("/v1/embeddings", input=["a", LONG]))["message"]
    assert f"input[1] has {len(tokenizer(LONG).input_ids)} tokens" in message and "is 64 tokens" in message
    for asked, length in (-1, 64), (9, 9):
        cut = tokenizer(LONG, truncation=True, max_length=length).input_ids
        for given in LONG, LONG * 100, tokenizer(LONG).input_ids:
            check(embedded(server, input=given, truncate_prompt_tokens=asked), folder, [cut])
    for bad in -2, 0, 2, 65:
        reply = server.post("/v1/embeddings", input="a", truncate_prompt_tokens=bad)
        assert refusal(reply)["param"] == "truncate_prompt_tokens"
    for bad in "", [[]], "\ud800", [10**6]:
        assert refusal(server.post("/v1/embeddings", input=bad))["param"] == "input"


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_text_that_spells_a_special_token_stays_text(tmp_path, family):
    with Engine(tiny_encoder(tmp_path, family)) as engine:
        ours = engine.model.tokenizer
        [first], [last] = ours.added_around(True)
        text = f"a {ours.added[last].content} b{ours.added[first].content}"
        assert ours.encode(text).count(last) == 2
        for given in text, text + " " * 5000:
            ids = engine.prepare_embedding([given], None, {}, truncate=-1).prompt_of(0)
            assert (ids[0], ids[-1]) == (first, last) and not {first, last} & {*ids[1:-1]} and len(ids) > 6


def test_generating_is_refused_with_the_reason(server):
    hello = [{"role": "user", "content": "Hello"}]
    for route, fields in [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": hello}),
        ("/v1/messages", {"messages": hello, "max_tokens": 5}),
        ("/v1/responses", {"input": "a"}),
        ("/tokenize", {"messages": hello}),
    ]:
        reply = server.post(route, model=server.model, **fields)
        assert reply.status_code == 400 and "is an encoder" in reply.text, route


@pytest.mark.parametrize(
    ("command", "flags"),
    [(generate, ["--prompt", "a"]), (chat, []), (decode_bench, []), (decode_bench, ["--device", "mock"])],
)
def test_commands_that_generate_say_so_in_one_line(folder, monkeypatch, command, flags):
    monkeypatch.setattr(sys, "argv", ["ringmill", str(folder), *flags])
    with pytest.raises(SystemExit, match=r"^ringmill: this model is an encoder[^\n]*$"):
        run("ringmill", command)


def test_loading(folder, tiny):
    card = Engine.survey(Settings(folder, kv_memory="1KiB", max_users=1))
    assert (card.kv, card.abilities, card.context) == (None, {"embed"}, 64)
    with pytest.raises(NoRoom):
        Engine.survey(Settings(folder), card.weight_bytes)
    for settings, named in [
        ({"lora": {"a": folder}}, "--lora"),
        ({"draft": "self"}, "--draft"),
        ({"chat_template": "{{ 1 }}"}, "--chat-template"),
        ({"weights": "q4"}, "--weights"),
        ({"device": "mesh:2"}, "--device"),
        ({"max_context": 65}, "64 positions"),
        ({"memory": "1KiB"}, "--memory"),
    ]:
        with pytest.raises(RingmillError, match=named):
            Engine(folder, **settings)
    with pytest.raises(RingmillError, match=r"--draft.*is an encoder"):
        Engine(tiny(), draft=folder)
    with Engine(folder, max_context=8) as engine, pytest.raises(RequestError, match="is 8 tokens"):
        engine.embed([5] * 9)


class Steps(Listener):
    """It holds the engine in its first step until `go` is set."""

    def __init__(self, engine):
        self.seen, self.go, self._engine = [], threading.Event(), engine
        engine.listeners.add(self)

    def on_step(self, step):
        self.seen.append(step)
        self.go.wait(PATIENCE_S)

    def submit(self, inputs, tenant="a", priority=0):
        request = self._engine.prepare_embedding(inputs, None, {"priority": priority})
        request.admit(Tenant(tenant, b""), 0)
        self._engine.submit(request, lambda: None, False)
        wait_until(lambda: self.seen)
        return request

    def finish(self):
        self.go.set()
        wait_until(lambda: not self._engine._loop.open_answers)

    def last_of(self, request):
        own = {choice.sequence for choice in request.choices}
        return max(at for at, step in enumerate(self.seen) for each in step.answers if each.sequence in own)


def test_a_query_does_not_wait_behind_passages_and_priority_is_within_a_tenant(folder):
    with Engine(folder, max_step_tokens=16) as engine:
        steps = Steps(engine)
        bulk = steps.submit([[5] * 40] * 30)
        later, query = steps.submit([[6] * 5], priority=1), steps.submit([[7] * 5])
        others = steps.submit([[8] * 5], tenant="b", priority=9)
        steps.finish()
    assert max(steps.last_of(query), steps.last_of(others)) <= 3 < steps.last_of(bulk) <= steps.last_of(later)
    assert all(getattr(step.time, part) >= 0 for step in steps.seen for part in PARTS)


def test_a_long_input_runs_in_slices_and_a_query_between_them(folder, monkeypatch):
    with Engine(folder) as engine:
        expected = engine.embed([[5] * 60, [7] * 5])
    monkeypatch.setattr("ringmill.serve.runner.lane._FEW_ROWS", 5)
    monkeypatch.setattr(
        Lane, "advance", lambda self, _, advance=Lane.advance: advance(self, 0 if self._rows > 5 else 1e99)
    )
    with Engine(folder, max_step_tokens=4, max_step_ms=1) as engine:
        engine.embed([7] * 5)
        steps = Steps(engine)
        long, query = steps.submit([[5] * 60]), steps.submit([[7] * 5])
        steps.finish()
        assert steps.last_of(query) == 2 and steps.last_of(long) > 10
        assert np.array_equal([*long.embeddings(), *query.embeddings()], expected)
        engine.listeners.remove(steps)

        steps = Steps(engine)
        engine.cancel(steps.submit([[6] * 60] * 3))
        steps.finish()
        assert np.array_equal(engine.embed([5] * 60), expected[:1])
        assert engine.load() == (0, 0, 0) and sum(step.rows for step in steps.seen) == 60


def test_a_profile_and_metrics(server, folder, tmp_path, monkeypatch):
    def counted():
        [line] = (
            each
            for each in server.http.get("/metrics").text.splitlines()
            if each.startswith("ringmill:prompt_tokens_total")
        )
        return float(line.split()[-1])

    before = counted()
    embedded(server, input=[5] * 7)
    assert counted() == before + 7

    monkeypatch.setattr(profiler, "_measure_limits", lambda _: {"bytes_per_s": None, "flops": {}})
    monkeypatch.setattr("ringmill.serve.runner.lane._FEW_ROWS", 0)
    with Engine(folder, max_step_ms=1) as engine:
        recording = engine.profiler(tmp_path)
        recording.start(10**6)
        engine.embed(TEXTS)
        assert recording.write(recording.stop()) > 1
    assert read_dump(tmp_path) and "Attention" in (tmp_path / "ops.csv").read_text()
