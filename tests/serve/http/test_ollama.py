"""Ollama's chat and generate routes, through its own client."""

import json
import time

import ollama
import pytest

from support.ollama import client_of, error_of, lines_of
from support.scripted import call, scripted, write_chatty
from support.server import HELLO, each_step, serving
from support.templates import THINKER

SHORT = {"num_predict": 6, "seed": 3}
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def weather(city: str):
    """The weather in a city."""


def clock():
    """The time."""


def gathered(parts):
    """The thinking, content and calls of a stream, or of a list with one whole reply."""
    messages = [part.message for part in parts]
    calls = [(each.function.name, each.function.arguments) for m in messages for each in m.tool_calls or ()]
    return "".join(m.thinking or "" for m in messages), "".join(m.content for m in messages), calls


def prompt_of(server, route="/api/chat", **fields):
    with scripted(server, "ok") as script:
        lines_of(server.post(route, **fields))
    return script.prompts[0]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with serving(write_chatty(tmp_path_factory.mktemp("coder"), THINKER, FIM), speculate=0) as client:
        yield client


@pytest.mark.parametrize(
    "options, same",
    [
        ({}, {}),
        ({"temperature": 0.5, "top_k": 5, "top_p": 0.8, "min_p": 0.1}, None),
        ({"repeat_penalty": 1.9, "repeat_last_n": -1, "temperature": 0}, {"repetition_penalty": 1.9, "temperature": 0}),
        ({"num_ctx": 2, "num_gpu": 99, "use_mmap": False, "mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1}, {}),
        ({"repeat_last_n": 64, "num_keep": 4, "stop": None, "top_k": None, "penalize_newline": True}, {}),
    ],
)
def test_options_give_the_answer_that_openais_route_gives(server, options, same):
    expected = server.chat(max_tokens=24, seed=3, **options if same is None else same)
    client, options = client_of(server), options | {"num_predict": 24, "seed": 3}
    whole = client.chat(server.model, HELLO, options=options)
    parts = list(client.chat(server.model, HELLO, options=options, stream=True))
    assert gathered([whole])[1] == gathered(parts)[1] == expected.choices[0].message.content
    assert client.generate(server.model, "Hello", options=options).response == whole.message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for last in whole, parts[-1]:
        assert last.done_reason == expected.choices[0].finish_reason
        assert last.prompt_eval_count == expected.usage.prompt_tokens
        assert last.eval_count == expected.usage.completion_tokens


def test_a_plain_curl_gets_a_stream_and_a_foreign_page_does_not(server):
    body = json.dumps({"prompt": "Hi", "num_predict": 3, "options": {"ignore_eos": True}})
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = server.http.post("/api/generate", content=body, headers=form)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert lines_of(response)[-1]["eval_count"] == 3
    for origin in "https://site.example", "null":
        assert "Origin" in error_of(
            server.http.post("/api/generate", content=body, headers=form | {"origin": origin}), 403
        )


def test_durations_agree_with_a_stopwatch(thinker):
    with scripted(thinker, "a", "b", "c"), each_step(thinker, lambda: time.sleep(0.03)):
        began = time.monotonic_ns()
        reply = client_of(thinker).chat(thinker.model, HELLO)
        took = time.monotonic_ns() - began
    assert reply.eval_count == 4 and reply.load_duration == 0
    assert reply.prompt_eval_duration >= 30e6 and reply.eval_duration >= 90e6
    assert reply.prompt_eval_duration + reply.eval_duration <= reply.total_duration <= took


def test_thinking_and_whole_calls_survive_a_slow_stream(thinker, monkeypatch):
    monkeypatch.setattr("ringmill.serve.http.transport.KEEP_ALIVE_SECONDS", 0.001)
    client, ask = client_of(thinker), {"model": thinker.model, "messages": HELLO, "tools": [weather, clock]}
    expected = ("hm", "So.", [("weather", {"city": "Zürich"}), ("clock", {})])
    with scripted(thinker, "<think>hm</think>So.", call("weather", city="Zürich"), call("clock")):
        whole = client.chat(**ask)
        with each_step(thinker, lambda: time.sleep(0.003)):
            parts = list(client.chat(**ask, stream=True))
    assert gathered([whole]) == gathered(parts) == expected and whole.done_reason == "stop"
    assert any(gathered([part]) == ("", "", []) for part in parts[:-1])


def test_a_call_that_the_limit_cuts_is_not_sent(thinker):
    ask = {"model": thinker.model, "messages": HELLO, "tools": [weather, clock]}
    with scripted(thinker, call("clock"), call("weather", city="x" * 200)):
        ask["options"] = {"num_predict": client_of(thinker).chat(**ask).eval_count - 20}
        for parts in [client_of(thinker).chat(**ask)], list(client_of(thinker).chat(**ask, stream=True)):
            assert (gathered(parts)[2], parts[-1].done_reason) == ([("clock", {})], "length")


def test_results_find_their_calls_by_name(thinker):
    calls = [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}, {"function": {"name": "clock"}}]
    results = [{"role": "tool", "tool_name": "clock", "content": "noon"}, {"role": "tool", "content": "rain"}]
    said = [{"role": "thinking", "content": "ask both"}, {"role": "assistant", "tool_calls": calls}]
    prompt = prompt_of(thinker, messages=[*HELLO, *said, *results])
    assert "<think>\nask both" in prompt and '{"city": "Oslo"}' in prompt and prompt.count("assistant") == 2
    assert prompt.index("rain") < prompt.index("noon")


@pytest.mark.parametrize(
    "fields, ending",
    [
        ({"think": True}, "Hello<|im_end|>\n<|im_start|>assistant\n"),
        ({"think": False}, "<think>\n\n</think>\n\n"),
        ({"think": "high"}, "(high)"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]}, "assistantWell,"),
        ({"messages": [*HELLO, {"role": "assistant"}], "format": ""}, "Hello<|im_end|>\n<|im_start|>assistant\n"),
        ({"system": "Be brief."}, "Be brief.<|im_end|>\n<|im_start|>userHello<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_how_a_prompt_ends(thinker, fields, ending):
    assert prompt_of(thinker, **{"messages": HELLO} | fields).endswith(ending)


def test_format_constrains_the_answer(server):
    client, schema = client_of(server), {"enum": ["north", "south"]}
    assert json.loads(client.chat(server.model, HELLO, format=schema).message.content) in schema["enum"]
    assert client.generate(server.model, "Hi", format="json", raw=True, options=SHORT).response.lstrip()[0] == "{"


def test_logprobs_are_those_of_openais_route(server):
    expected = server.chat(max_tokens=6, seed=3, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    ask = {"model": server.model, "options": SHORT, "logprobs": True, "top_logprobs": 2}
    client = client_of(server)
    for parts in [client.chat(messages=HELLO, **ask)], client.generate(prompt="Hello", stream=True, **ask):
        got = [(each.token, each.logprob, len(each.top_logprobs)) for part in parts for each in part.logprobs or ()]
        assert got == [(each.token, each.logprob, 2) for each in expected]


def test_context_goes_on_with_the_conversation(thinker):
    client = client_of(thinker)
    with scripted(thinker, "<think>hm</think>猫!") as script:
        first = client.generate(thinker.model, "One", system="Be brief.")
        *_, second = client.generate(thinker.model, "Two", context=first.context, stream=True)
        client.generate(thinker.model, "Three", context=second.context)
        turns = ("system", "Be brief."), ("user", "One"), ("assistant", "猫!"), ("user", "Two"), ("assistant", "猫!")
        thinker.chat([{"role": role, "content": text} for role, text in (*turns, ("user", "Three"))])
    assert (first.thinking, first.response) == ("hm", "猫!") and script.prompts[2] == script.prompts[3]


def test_raw_and_suffix_use_no_template(coder):
    assert prompt_of(coder, "/api/generate", prompt="a(", raw=True, suffix="").endswith("a(")
    prompt = prompt_of(coder, "/api/generate", prompt="a(", suffix=")")
    assert prompt.endswith("<|fim_prefix|>a(<|fim_suffix|>)<|fim_middle|>")
    shown = client_of(coder).show(coder.model)
    assert "insert" in shown.capabilities and ".Suffix" in shown.template


def test_a_base_model_continues_the_prompt(tmp_path):
    with serving(write_chatty(tmp_path, None)) as base:
        reply = client_of(base).generate(base.model, "Hello", options=SHORT)
        assert (reply.response, reply.context) == (base.complete(max_tokens=6, seed=3).choices[0].text, None)
        assert "system" in error_of(base.post("/api/generate", prompt="Hi", system="Be brief."))


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"typical_p": 0.5}}, "options.typical_p"),
        ({"options": {"temprature": 1}}, "did you mean temperature"),
        ({"options": {"num_predict": -7}}, "num_predict"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n"),
        ({"options": 3}, "options"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"keep_alive": 10**400}, "keep_alive"),
        ({"think": True}, "does not support thinking"),
        ({"format": "yaml"}, "format"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"images": ["AAAA"]}, "text model"),
        ({"images": ["AAAA"], "raw": True}, "images"),
        ({"suffix": "x"}, "suffix"),
        ({"context": [1, 2, 3]}, "context"),
        ({"context": [1 << 40]}, "context"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a b " * 600, "truncate": True, "options": {"num_ctx": 16}}, "512 tokens"),
    ],
)
def test_what_is_not_obeyed_is_refused_by_name(server, fields, words):
    assert words in error_of(server.post("/api/generate", **{"prompt": "Hi"} | fields))


def test_a_failure_in_mid_stream_reaches_the_client(tiny):
    with serving(tiny()) as own, each_step(own, lambda: time.sleep(0.01)):
        parts = client_of(own).generate(own.model, "Hi", options={"ignore_eos": True}, stream=True)
        next(parts)
        own.engine.close("it was told to")
        with pytest.raises(ollama.ResponseError, match="it was told to"):
            list(parts)
