"""/v1/responses, through the openai SDK. Every body and event is also validated by the SDK's own types."""

import json
from itertools import groupby

import openai
import pydantic
import pytest

from ringmill.serve.protocols.responses import store
from support.responses import create, stream
from support.scripted import scripted
from support.server import refusal

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
ALL = f"<think>Hm.</think>\n\nLooking.\n{CALL}\n{CALL}"


def said(response):
    return [(i.type, i.name + i.arguments if i.type == "function_call" else i.content[0].text) for i in response.output]


def test_whole_and_streamed(thinker):
    call = ("function_call", 'weather{"city": "Paris"}')
    with scripted(thinker, ALL):
        whole, events = create(thinker, input="Hi", tools=TOOLS), stream(thinker, input="Hi", tools=TOOLS)
        with thinker.sdk.responses.stream(model=thinker.model, input="Hi", tools=TOOLS) as helper:
            gathered = helper.get_final_response()
    for response in whole, events[-1].response, gathered:
        assert said(response) == [("reasoning", "Hm."), ("message", "Looking."), call, call]
        assert response.status == "completed" and response.timings["device_ms"] > 0
        assert response.usage.output_tokens_details.reasoning_tokens == 3

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    calls = item("function_call_arguments.delta", "function_call_arguments.done") * 2
    expected = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *calls, "completed"]
    assert [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)] == expected
    for index, done in enumerate(events[-1].response.output):
        deltas = [each for each in events if each.type.endswith(".delta") and each.output_index == index]
        assert said(events[-1].response)[index][1].endswith("".join(each.delta for each in deltas))
        assert {each.item_id for each in deltas} == {done.id}


def test_items_stored_responses_and_references_make_chats_prompt(thinker):
    with scripted(thinker, ALL) as script:
        first = create(thinker, input="Hi", instructions="Old", tools=TOOLS)
        calls = first.output[2:]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in calls]
        results[1]["output"] = [{"type": "input_text", "text": "Sun"}]
        question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        items, references = (
            [i.to_dict() for i in first.output],
            [{"type": "item_reference", "id": i.id} for i in first.output],
        )
        for fields in (
            {"previous_response_id": first.id, "input": results},
            {"input": [question, *items, *results]},
            {"input": [question, *references, *results]},
        ):
            create(thinker, instructions="New", tools=TOOLS, **fields)
        written = [{"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
        messages = [
            {"role": "system", "content": "New"},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": written},
            *({"role": "tool", "tool_call_id": call.call_id, "content": "Sun"} for call in calls),
        ]
        thinker.chat(messages, tools=[{"function": {"name": "weather", "parameters": CITY}}])
    assert "Old" in script.prompts[0] and len(set(script.prompts[1:])) == 1 and "Hm." in script.prompts[1]


def test_retrieve_and_delete(thinker):
    responses = thinker.sdk.responses
    kept, unkept = (
        responses.create(model=thinker.model, input="Hi", max_output_tokens=2, store=s) for s in (True, False)
    )
    streamed = stream(thinker, input="Hi", max_output_tokens=2)[-1].response
    assert responses.retrieve(kept.id) == kept and responses.retrieve(streamed.id).output == streamed.output
    responses.delete(kept.id)
    for id in kept.id, unkept.id:
        for call in responses.retrieve, responses.delete:
            with pytest.raises(openai.NotFoundError):
                call(id)
        error = refusal(thinker.post("/v1/responses", input="Hi", previous_response_id=id))
        assert error["code"] == "previous_response_not_found"


@pytest.mark.parametrize("bound", [("MAX_RESPONSES", 2), ("MAX_BYTES", 2500)])
def test_the_store_drops_the_least_recently_used(monkeypatch, bound):
    monkeypatch.setattr(store, *bound)
    kept = store.ResponseStore()
    for id in "abc":
        assert kept.add({"id": id}, [{"content": "x" * 1000}]) and kept.get("a")
    assert [id for id in "abc" if kept.get(id)] == ["a", "c"]
    assert not kept.add({"id": "d"}, [{"content": "x" * store.MAX_RESPONSE_BYTES}]) and not kept.get("d")


def test_text_format_and_forced_calls(thinker):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    fields = {"model": thinker.model, "input": "Hi", "reasoning": {"effort": "none"}}
    assert isinstance(thinker.sdk.responses.parse(text_format=Verdict, **fields).output_parsed, Verdict)
    [call] = create(thinker, tools=TOOLS, tool_choice={"type": "function", "name": "weather"}, **fields).output
    assert json.loads(call.arguments) == {"city": "Paris"}


def test_a_cut_call_is_incomplete_and_the_conversation_goes_on(thinker):
    with scripted(thinker, CALL):
        last = stream(thinker, input="Hi", tools=TOOLS, max_output_tokens=42)[-1]
        assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
        assert [(item.type, item.status) for item in last.response.output] == [("function_call", "incomplete")]
        assert create(thinker, input="Go on", previous_response_id=last.response.id).status == "completed"


def test_a_failure_in_a_stream_raises_in_the_sdk(thinker):
    fields = {"input": "Hi", "reasoning": {"effort": "none"}}
    endless = {"structured_outputs": {"grammar": 'start: "a" start'}}
    assert [event.type for event in stream(thinker, **fields, **endless)[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="endless"):
        list(thinker.sdk.responses.create(model=thinker.model, stream=True, extra_body=endless, **fields))


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "beside type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "text model"),
        ({"input": [{"type": "computer_call"}]}, "input", "computer_call"),
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "input", "an output"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "msg_1"),
        ({"input": []}, "input", "0 messages"),
        ({"input": "x" * 5000}, "input", "maximum context"),
        ({"background": True}, "background", "not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "schema"),
        ({"metadata": {"a": float("nan")}}, "metadata", "NaN"),
        ({"metadata": {"a": "x" * (4 << 20)}}, "metadata", "longer than"),
        ({"n": 2}, "n", "1"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_refusals_name_the_cause(thinker, fields, param, named):
    error = refusal(thinker.post("/v1/responses", **{"input": "Hi"} | fields))
    assert error["param"] == param and named in error["message"]
