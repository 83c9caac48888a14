"""/v1/messages, through Anthropic's SDK. Every body and event is also validated by the SDK's own types."""

from itertools import groupby

import pydantic
import pytest

from ringmill.ops import PAGE
from ringmill.serve.http.app import Options
from support.scripted import scripted
from support.server import HELLO, serving

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
ALL = f"<think>Hm.</think>\n\nLooking.\n{CALL}\n{CALL}"
OFF = {"thinking": {"type": "disabled"}}


@pytest.fixture(autouse=True, scope="module")
def _import_the_sdk():
    """Every process that collects the tests would pay its seconds."""
    global anthropic
    import anthropic


def client(server, key="none"):
    transport = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=transport)


def create(server, messages=HELLO, **fields):
    """The message, which is the same when the SDK gathers it from a stream."""
    fields = {"model": server.model, "messages": messages, "max_tokens": 500} | fields
    whole = anthropic.types.Message.model_validate(server.post("/v1/messages", seed=1, **fields).json(), strict=True)
    with client(server) as sdk, sdk.messages.stream(extra_body={"seed": 1}, **fields) as stream:
        gathered = stream.get_final_message()
    assert (said(gathered), gathered.stop_reason, gathered.stop_sequence) == (
        said(whole),
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert gathered.usage.output_tokens == whole.usage.output_tokens and whole.timings["ttft_ms"] > 0
    return whole


def said(message):
    return [getattr(block, {"tool_use": "input"}.get(block.type, block.type)) for block in message.content]


def test_blocks_and_their_events(thinker):
    with scripted(thinker, ALL):
        message = create(thinker, tools=TOOLS)
        text = thinker.post("/v1/messages", messages=HELLO, tools=TOOLS, stream=True).text
    assert (said(message), message.stop_reason) == (["Hm.", "Looking.", *[{"city": "Paris"}] * 2], "tool_use")
    names, events, adapter = [], [], pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    for name, data in (each.split("\n") for each in text.removesuffix("\n\n").split("\n\n")):
        events.append(event := adapter.validate_json(data.removeprefix("data: "), strict=True))
        assert name == f"event: {event.type}"
        names.append(event.delta.type if event.type == "content_block_delta" else event.type)
    blocks = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    middle = [name for deltas in blocks for name in ("content_block_start", *deltas, "content_block_stop")]
    assert [name for name, _ in groupby(names)] == ["message_start", *middle, "message_delta", "message_stop"]
    assert events[-2].timings["device_ms"] > 0


def test_a_history_makes_chats_prompt_and_is_counted(thinker):
    with scripted(thinker, ALL) as script, client(thinker) as sdk:
        first = create(thinker, tools=TOOLS)
        a, b = (block.id for block in first.content[2:])
        results = [
            {"type": "tool_result", "tool_use_id": a, "content": [{"type": "text", "text": "Sun"}]},
            {"type": "tool_result", "tool_use_id": b, "content": "No city", "is_error": True},
        ]
        fields = {
            "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1", "A", "B")],
            "messages": [
                *HELLO,
                {"role": "assistant", "content": [block.to_dict() for block in first.content]},
                {"role": "user", "content": results},
                {"role": "user", "content": "So?"},
            ],
            "tools": TOOLS,
        }
        usages = [create(thinker, **fields).usage for _ in range(2)]
        count = sdk.messages.count_tokens(model=thinker.model, **fields).input_tokens
        calls = [{"id": id, "function": {"name": "weather", "arguments": '{"city": "Paris"}'}} for id in (a, b)]
        messages = [
            {"role": "system", "content": "A\nB"},
            *HELLO,
            {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": a, "content": "Sun"},
            {"role": "tool", "tool_call_id": b, "content": "Error: No city"},
            {"role": "user", "content": "So?"},
        ]
        chat = thinker.chat(messages, tools=[{"function": {"name": "weather", "parameters": CITY}}])
    assert len(set(script.prompts[2:])) == 1 and count == chat.usage.prompt_tokens
    assert all(usage.input_tokens + usage.cache_read_input_tokens == count for usage in usages)
    assert usages[1].input_tokens <= PAGE


def test_server_tools_that_are_only_offered_are_left_out(thinker):
    hosted = [SEARCH, {"type": "code_execution_20250825", "name": "code_execution"}]
    for tools, choice in ([], "auto"), (TOOLS, "auto"), (TOOLS, "any"):
        with scripted(thinker, CALL) as script:
            for offered in tools, [*hosted, *tools]:
                create(thinker, tools=offered, tool_choice={"type": choice})
        assert len(set(script.prompts)) == 1 and not script.refused


def test_a_number_beyond_a_double_is_no_server_error(thinker):
    with scripted(thinker, CALL.replace('"Paris"', "1e999")):
        [block] = thinker.post("/v1/messages", messages=HELLO, tools=TOOLS).json()["content"]
    assert block["input"] == {"city": "Infinity"}


def test_stop_reasons(thinker):
    with scripted(thinker, "1, 2; 3"):
        found = [
            create(thinker, **f)
            for f in ({}, {"max_tokens": 1}, {"stop_sequences": ["!", "; "]}, {"stop_sequences": ["1"]})
        ]
    assert [(*said(each), each.stop_reason, each.stop_sequence) for each in found] == [
        ("1, 2; 3", "end_turn", None),
        ("1", "max_tokens", None),
        ("1, 2", "stop_sequence", "; "),
        ("", "stop_sequence", "1"),
    ]


def test_a_last_assistant_message_is_continued(thinker):
    with scripted(thinker, "2") as script:
        assert said(create(thinker, [*HELLO, {"role": "assistant", "content": "It is 4"}])) == ["2"]
    assert script.prompts[0].endswith("assistantIt is 4")


def test_thinking_has_a_budget(thinker):
    with scripted(thinker, "<think>1234"):
        assert said(create(thinker, thinking={"type": "enabled", "budget_tokens": 3})) == ["123", "4"]


def test_forced_calls_and_output_formats(thinker):
    for choice in {"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}:
        assert said(create(thinker, tools=TOOLS, tool_choice=choice, **OFF)) == [{"city": "Paris"}]
    asked = {"format": {"type": "json_schema", "schema": CITY | {"additionalProperties": False}}}
    assert said(create(thinker, output_config=asked, **OFF)) == ['{"city": "Paris"}']


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, 400, SEARCH["type"]),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, 400, SEARCH["type"]),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "bash_20250124"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "text model"),
        ({"messages": []}, 400, "messages"),
        ({"system": "x" * 5000}, 400, "prompt is too long"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, 400, "tool_choice"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, 400, "thread"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}], "guided_json": CITY}, 400, "cannot continue"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
        ({"model": "other"}, 404, "other"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_errors_have_anthropics_shape(thinker, fields, status, named):
    response = thinker.post("/v1/messages", **{"messages": HELLO} | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json(), strict=True).error
    assert response.status_code == status and named in error.message
    assert error.type == {400: "invalid_request_error", 404: "not_found_error"}[status]


def test_a_failure_in_a_stream_raises_in_the_sdk(thinker):
    fields = {"model": thinker.model, "messages": HELLO, "max_tokens": 500, "stream": True, **OFF}
    with client(thinker) as sdk, pytest.raises(anthropic.APIStatusError, match="endless"):
        list(sdk.messages.create(extra_body={"structured_outputs": {"grammar": 'start: "a" start'}}, **fields))


def test_the_key_comes_as_x_api_key(tiny):
    with serving(tiny(), Options(keys={"key1": "secret"})) as server:
        fields = {"model": server.model, "messages": HELLO, "max_tokens": 1}
        with client(server, "secret") as sdk:
            assert sdk.messages.create(**fields).usage.output_tokens == 1
        with client(server, "wrong") as sdk, pytest.raises(anthropic.AuthenticationError) as caught:
            sdk.messages.create(**fields)
    assert caught.value.body["error"]["type"] == "authentication_error"
