"""Ollama's routes that list, describe, load and unload models, and those that embed."""

import time

import numpy as np
import ollama
import pytest

from support.ollama import client_of, error_of
from support.server import HELLO, serving_all, spec, wait_for
from support.tiny import reference_model


@pytest.fixture(scope="module")
def team(tiny):
    with serving_all([spec(tiny(), "dense"), spec(tiny(), "other:latest"), spec(tiny("mixtral"), "moe:8x")]) as client:
        yield client


def loaded(server):
    return {each.model: each for each in client_of(server).ps().models}


def test_names_work_with_and_without_the_default_tag(team):
    client = client_of(team)
    assert [each.model for each in client.list().models] == ["dense:latest", "other:latest", "moe:8x"]
    for name in "dense", "dense:latest", "other", "other:latest", "moe:8x":
        assert client.chat(name, HELLO, options={"num_predict": 1}).model == name
    with pytest.raises(ollama.ResponseError, match="this server has 'dense'") as caught:
        client.show("moe")
    assert caught.value.status_code == 404


def test_an_unloaded_model_is_described_and_loads_on_demand(team, tiny):
    client, entry = client_of(team), team.registry.by_name["dense"]
    assert client.generate("dense", keep_alive=0).done_reason == "unload"
    wait_for(lambda: "dense:latest" not in loaded(team))
    shown, config = client.show("dense"), reference_model(tiny()).config
    assert team.post("/api/show", name="moe:8x").json()["details"]["family"] == "mixtral"
    assert shown.capabilities == ["completion", "embedding"] and "num_ctx 512" in shown.parameters.splitlines()
    assert shown.modelinfo["general.architecture"] == config.model_type
    assert shown.modelinfo["llama.context_length"] == config.max_position_embeddings
    assert shown.modelinfo["llama.embedding_length"] == config.hidden_size
    assert client.chat("dense", keep_alive="0s").done_reason == "unload" and not entry.engine

    reply = client.generate("dense", "Hi", options={"num_predict": 1}, keep_alive=0)
    assert 0 < reply.load_duration < reply.total_duration
    wait_for(lambda: not entry.engine)
    assert client.chat("dense").done_reason == "load" and loaded(team)["dense:latest"].context_length == 512


@pytest.mark.parametrize("keep_alive, seconds", [(90, 90), ("1h30m", 5400), ("2.5m", 150), (-1, None), ("-1m", None)])
def test_keep_alive_says_when_a_model_leaves(team, keep_alive, seconds):
    client_of(team).generate("other", keep_alive=keep_alive)
    wait_for(lambda: not team.registry.by_name["other:latest"].open)
    left = loaded(team)["other:latest"].expires_at.timestamp() - time.time()
    assert seconds - 10 < left <= seconds if seconds else left > 1e9


def test_a_fixed_model_is_not_unloaded(team, monkeypatch):
    monkeypatch.setattr(team.registry.by_name["moe:8x"], "fixed", True)
    assert "cannot unload" in error_of(team.post("/api/generate", model="moe:8x", keep_alive=0))


def test_capabilities_follow_the_template(thinker):
    assert client_of(thinker).show(thinker.model).capabilities == ["completion", "tools", "thinking", "embedding"]
    assert all(part.isdigit() for part in thinker.http.get("/api/version").json()["version"].split("."))


def test_embeddings_are_the_engines(server):
    client, texts = client_of(server), ["The sky", "is blue."]
    reply = client.embed(server.model, texts, options={"temperature": 0.8, "mirostat": None})
    assert np.array_equal(reply.embeddings, server.engine.embed(texts)) and reply.total_duration > 0
    assert np.array_equal(
        client.embed(server.model, texts[0], dimensions=8).embeddings, server.engine.embed(texts[0], 8)
    )
    assert client.embeddings(server.model, texts[1]).embedding == reply.embeddings[1]
    assert client.embed(server.model, "").embeddings == client.embeddings(server.model, "").embedding == []


def test_a_long_text_is_cut_only_on_request(server):
    client, text = client_of(server), "a b " * 600
    assert client.embed(server.model, text, truncate=True).prompt_eval_count == 512
    assert client.embed(server.model, text, truncate=True, options={"num_ctx": 32}).prompt_eval_count == 32
    assert "512" in error_of(server.post("/api/embed", input=text))
    assert "512" in error_of(server.post("/api/embeddings", prompt=text))


def test_requests_cannot_change_the_models(server):
    client = client_of(server)
    for change in client.pull, client.push, client.create, client.delete, lambda name: client.copy(name, "b"):
        with pytest.raises(ollama.ResponseError, match="ringmill pull"):
            change("a")
    assert "ringmill pull" in error_of(server.http.post("/api/blobs/sha256:00", content=b"GGUF"))
