"""Engine.chat and its kin, against the openai SDK talking to the same engine, and against transformers."""

import json

import pytest
from transformers import AutoTokenizer

from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from support.models import SMOL_135M
from support.server import HELLO, serving
from support.tiny import write_tiny

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "東京"]}}, "required": ["city"]}
TOOLS = [{"function": {"parameters": CITY, "strict": None, "name": "weather"}, "type": "function"}]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)) as client:
        yield client


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"stop": "e"},
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": NAMED},
        {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": 40},
    ],
    ids=["plain", "stop", "none", "required", "named", "cut short"],
)
def test_python_and_http_give_the_same_message(server, keywords):
    keywords = {"seed": 1, "max_tokens": 150} | keywords
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    [expected] = (response := server.chat(messages, **keywords)).choices
    calls = [(call.function.name, call.function.arguments) for call in expected.message.tool_calls or ()]
    reply, deltas = server.engine.chat(messages, **keywords), list(server.engine.stream_chat(messages, **keywords))
    assert (reply.text, reply.finish_reason) == (expected.message.content or "", expected.finish_reason)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == calls
    assert len(reply.token_ids) == len(deltas) == response.usage.completion_tokens and reply.timings.ttft_ms > 0

    parts = [part for delta in deltas for part in delta.tool_calls]
    assert "".join(delta.text for delta in deltas) == reply.text
    assert [part.name for part in parts if part.id] == [name for name, _ in calls]
    assert "".join(part.arguments for part in parts) == "".join(arguments for _, arguments in calls)
    shown = {name: keywords.get(name) for name in ("tools", "tool_choice")}
    assert len(server.engine.chat_prompt(messages, **shown)) == response.usage.prompt_tokens


def test_a_reply_goes_back_into_the_conversation(server):
    reply = server.engine.chat(HELLO, tools=TOOLS, tool_choice=NAMED, seed=1)
    [call] = reply.tool_calls
    assert json.loads(call.arguments)["city"] in CITY["properties"]["city"]["enum"]
    history = json.loads(json.dumps([*HELLO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]))
    tokens = server.engine.chat_prompt(history, tools=TOOLS)
    assert tokens == server.post("/tokenize", messages=history, tools=TOOLS).json()["tokens"]
    assert call.arguments in server.post("/detokenize", tokens=tokens).json()["prompt"]


def test_the_prompt_is_transformers(server):
    oracle = AutoTokenizer.from_pretrained(server.model)
    for generating in False, True:
        expected = oracle.apply_chat_template(HELLO, add_generation_prompt=generating)["input_ids"]
        assert server.engine.chat_prompt(HELLO, add_generation_prompt=generating) == expected


@pytest.mark.parametrize(
    ("keywords", "param"),
    [
        ({"messages": "Hello"}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hello"}]}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}]}, "messages"),
        ({"tools": TOOLS[0]}, "tools"),
        ({"tools": [TOOLS[0]["function"]]}, "tools"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": "{}"}}]}, "tools"),
        ({"reasoning_effort": 1}, "reasoning_effort"),
        ({"thinking_token_budget": -1}, "thinking_token_budget"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": ["a"]}, "chat_template_kwargs"),
        ({"n": 2}, "n"),
        ({"tool": TOOLS}, "tool"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_is_refused_by_name(server, keywords, param):
    with pytest.raises(RequestError, match=param) as refusal:
        server.engine.chat(**{"messages": HELLO} | keywords)
    assert refusal.value.param == param


def test_the_tool_format_is_a_keyword(server):
    with Engine(server.model, tool_format="hermes") as engine:
        assert "<tool_call>" in engine.model.tokenizer.decode(engine.chat_prompt(HELLO, tools=TOOLS))
        assert engine.chat(HELLO, tools=TOOLS, max_tokens=1).token_ids


def test_a_trained_model_answers():
    with Engine(SMOL_135M) as engine:
        reply = engine.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.text and (reply.finish_reason, reply.tool_calls) == ("stop", [])
