import math

import openai
import pytest

from ringmill.serve.protocols.openai.chat import ChatRequest
from ringmill.serve.protocols.openai.completions import CompletionRequest
from support.server import HELLO, events, held, refusal, serving

ANYWHERE = [
    *[("temperature", value) for value in (-1, "hot", math.nan, math.inf, True, 10**400)],
    *[("max_tokens", value) for value in (-1, 1.5, "9")],
    *[("n", value) for value in (0, -1, 129)],
    *[("logit_bias", value) for value in ({"300": 1}, {"-1": 1}, {"a": 1}, {"5": 101}, {"5": math.nan}, [5])],
    *[("stop", value) for value in (5, [5], ["a"] * 65, "a" * 1001)],
    ("max_completion_tokens", -1),
    ("top_p", 1.5),
    ("top_k", -2),
    ("min_p", 2),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("repetition_penalty", 0),
    ("seed", 2**64),
    ("stop_token_ids", [300]),
    ("stream", "yes"),
    ("stream_options", {"include_usage": 3}),
    ("response_format", {"type": "xml"}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "text", "schema": {}}),
    *[("cache_salt", value) for value in ("", 5, "a" * 4097)],
    *[("priority", value) for value in (1.5, "high", 2**63)],
    ("spaces_between_special_tokens", False),
    *[("grammar", value) for value in ("root ::= missing", 'start: "a"', 'root ::= "\ud800"', "root ::= [b-a]", 5)],
    ("best_of", 2),
    ("suffix", "!"),
    ("use_beam_search", True),
    ("truncate_prompt_tokens", 5),
    ("functions", [{"name": "f"}]),
    ("modalities", ["audio"]),
]
COMPLETIONS = [
    *[("prompt", value) for value in (None, [], [[]], "", [300], [-1], [[1], [2**70]], [1, "a"], "\ud800", 5, [True])],
    ("prompt", ["a"] * 1025),
    ("logprobs", 21),
    ("logprobs", True),
    ("top_logprobs", 2),
    ("tool_choice", "required"),
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
]
CHAT = [
    *[("messages", value) for value in (None, [], "Hello", [{"role": "user"}], [{"role": "cat", "content": "a"}])],
    ("messages", [{"role": "user", "content": "\udc00"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("messages", [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]),
    ("top_logprobs", 21),
    ("top_logprobs", 2),
    ("echo", True),
    ("tool_choice", "required"),
    ("tools", [{"type": "function", "function": {"name": "a b"}}]),
    ("tools", [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]),
    ("chat_template_kwargs", {"messages": []}),
]
ROUTES = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": HELLO}}
CASES = [(route, *case) for route, own in zip(ROUTES, (COMPLETIONS, CHAT), strict=True) for case in ANYWHERE + own]


@pytest.mark.parametrize(("route", "field", "value"), CASES, ids=lambda value: ascii(value)[:30])
def test_a_bad_field_is_a_400_that_names_it(server, route, field, value):
    error = refusal(server.post(route, **ROUTES[route] | {field: value}))
    assert error["param"] == field and field in error["message"]


@pytest.mark.parametrize(("field", "value"), [("chat_template", "{{ 1 }}"), ("documents", [{}])])
def test_tokenize_refuses_what_chat_refuses(server, field, value):
    assert refusal(server.post("/tokenize", messages=HELLO, **{field: value}))["param"] == field


def test_values_that_ask_for_nothing_pass(server):
    assert server.post(prompt="Hello", priority=0, spaces_between_special_tokens=True, tool_choice="none").is_success


def test_hints_change_nothing(server):
    plain = {"seed": 1, "max_tokens": 8}
    hints = {"store": True, "reasoning_effort": "high", "verbosity": "low", "metadata": {"a": "b"}}
    hints["prediction"] = {"type": "content", "content": "Hi"}
    assert server.chat(**plain, **hints).choices == server.chat(**plain).choices


def test_with_include_usage_the_earlier_chunks_have_a_null_one(server):
    text = server.post(
        prompt="Hi", max_tokens=2, ignore_eos=True, stream=True, stream_options={"include_usage": True}
    ).text
    assert [event["usage"] is None for event in events(text)] == [True, True, False]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le", "utf-32"])
def test_a_body_that_is_not_utf8_says_so(server, encoding):
    body, headers = '{"prompt": "café"}'.encode(encoding), {"content-type": "application/json"}
    assert "UTF-8" in refusal(server.http.post("/v1/completions", content=body, headers=headers))["message"]


def test_no_other_encoding_is_guessed_from_zero_bytes(server):
    body, headers = '{"prompt": "Hi"}'.encode("utf-16-le"), {"content-type": "application/json"}
    assert "not valid JSON" in refusal(server.http.post("/v1/completions", content=body, headers=headers))["message"]


def test_a_nested_fault_is_named_by_its_path(server):
    messages = [*HELLO, {"role": "user", "content": [{"type": "text", "text": 5}]}]
    error = refusal(server.post("/v1/chat/completions", messages=messages))
    assert error["message"] == "messages[1].content[0].text: input should be a valid string"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b'{"n": ' + b"9" * 5000 + b"}"], ids=len)
@pytest.mark.parametrize("kind", ["application/json", "text/plain"])
def test_a_body_that_is_no_json_object_is_a_400(server, body, kind):
    error = refusal(server.http.post("/v1/completions", content=body, headers={"content-type": kind}))
    assert "body" in error["message"]


@pytest.mark.parametrize(("route", "kind"), [*zip(ROUTES, (CompletionRequest, ChatRequest), strict=True)])
def test_unknown_fields_and_nulls_are_tolerated(server, route, kind):
    plain = ROUTES[route] | {"seed": 1, "max_tokens": 8}
    nulls = dict.fromkeys([*kind.model_fields, *kind.UNSUPPORTED]) | {"user": "me", "novelty": [1], "store": False}
    assert server.post(route, **nulls | plain).json()["choices"] == server.post(route, **plain).json()["choices"]


def test_the_sdk_raises_the_matching_errors(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete(stream=True, n=0)
    assert (caught.value.param, caught.value.type) == ("n", "invalid_request_error")
    with pytest.raises(openai.NotFoundError) as caught:
        server.complete(model="other")
    assert caught.value.code == "model_not_found" and server.model in caught.value.message
    refusal(server.http.get("/v1/nothing"), 404)
    refusal(server.http.get("/v1/completions"), 405)


def test_bad_requests_leave_a_stream_alone(server):
    fields = {"seed": 1, "ignore_eos": True}
    with held(server) as steps:
        stream = server.complete(stream=True, **fields)
        for field, value in COMPLETIONS:
            refusal(server.post(**{"prompt": "Hello", field: value}))
            steps.release()
    assert "".join(chunk.choices[0].text for chunk in stream) == server.complete(**fields).choices[0].text


@pytest.mark.parametrize(("settings", "context"), [({}, 512), ({"kv_memory": 128 * 256}, 128)])
def test_a_prompt_past_the_context_or_the_pool_is_refused_with_both_numbers(tiny, settings, context):
    with serving(tiny(), **settings) as server:
        for length, more in (context + 7, 1), (context, 0), (context - 7, 8):
            error = refusal(server.post(prompt=[5] * length, min_tokens=more))
            assert error["code"] == "context_length_exceeded"
            assert f"{length} tokens" in error["message"] and f"{context} tokens" in error["message"]
        assert server.complete([5] * (context - 7), ignore_eos=True).usage.total_tokens == context
        for ask in server.complete, server.chat:
            response = ask(max_tokens=100_000, ignore_eos=True)
            assert (response.usage.total_tokens, response.choices[0].finish_reason) == (context, "length")
