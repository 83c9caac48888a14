"""An agent's history reaches the model whole, whatever its template cannot do."""

import copy
import json
import re

import pytest
from transformers import AutoTokenizer

from ringmill.serve.chat.conversation import Chat, Conversation
from ringmill.serve.chat.template import ChatTemplate
from ringmill.serve.errors import RequestError
from support.templates import THINKER, TRAITS, TURN, chatml

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Finds it", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    {"role": "system", "content": "Rules"},
    {"role": "user", "content": "Question"},
    {
        "role": "assistant",
        "content": "Preamble",
        "tool_calls": [call("call_0123456789", "weather", '{"city": "Rome"}'), call("toolu_1", "clock", "")],
    },
    {"role": "tool", "tool_call_id": "toolu_1", "content": "Noon"},
    {"role": "tool", "tool_call_id": "call_0123456789", "content": "Sunny"},
    {"role": "assistant", "content": None, "tool_calls": [call("c", "weather", '{"city": "Lim')]},
    {"role": "tool", "tool_call_id": "c", "content": "Unknown"},
    {"role": "user", "content": "Again"},
    {"role": "system", "content": "Reminder"},
    {"role": "assistant", "content": "Done"},
    {"role": "user", "content": "Thanks"},
]
WORDS = re.findall(r"\w+", "Rules Question Preamble Rome Sunny Noon Lim Unknown Again Reminder Done Thanks")


@pytest.fixture(scope="module")
def chat_with(load):
    folder, tokenizer, _ = load("llama")
    return lambda template: Chat(ChatTemplate(folder, tokenizer, template), tokenizer, None)


@pytest.mark.parametrize("trait", TRAITS)
def test_every_text_reaches_the_prompt_once_and_in_order(chat_with, trait):
    chat, sent = chat_with(TRAITS[trait]), copy.deepcopy(HISTORY)
    for length, tools in (2, TOOLS), (5, TOOLS), (7, TOOLS), (9, TOOLS), (11, TOOLS), (11, []):
        prompt = chat.render(Conversation(HISTORY[:length], tools))
        assert re.findall("|".join(WORDS), prompt) == [w for w in WORDS if w in json.dumps(HISTORY[:length])]
        assert "None" not in prompt and "'Rome'" not in prompt and '\\"Rome' not in prompt
        assert ("weather" in prompt and "clock" in prompt) and (length == 2 or '"city": "Rome"' in prompt)
    assert sent == HISTORY


@pytest.mark.parametrize("trait", TRAITS)
def test_a_later_prompt_begins_as_the_earlier_one_did(chat_with, trait):
    chat = chat_with(TRAITS[trait])
    first, second, third = (chat.render(Conversation(HISTORY[:length], TOOLS)) for length in (2, 5, 7))
    assert second.startswith(first.rpartition("Question")[0]) and third.startswith(second.rpartition("Noon")[0])


def test_a_template_that_can_take_a_history_gets_it_as_transformers_gives_it(load, chat_with):
    messages = [*HISTORY[:2], {**HISTORY[2], "reasoning_content": "Hm"}, HISTORY[4], HISTORY[3]]
    decoded = copy.deepcopy(messages)
    for each in decoded[2]["tool_calls"]:
        each["function"]["arguments"] = json.loads(each["function"]["arguments"] or "{}")
    oracle = AutoTokenizer.from_pretrained(load("llama")[0])
    expected = oracle.apply_chat_template(
        decoded, TOOLS, chat_template=THINKER, tokenize=False, add_generation_prompt=True
    )
    assert "<think>\nHm" in expected and chat_with(THINKER).render(Conversation(messages, TOOLS)) == expected


def test_short_ids_still_pair_calls_with_results(chat_with):
    ids = "{% for c in m.tool_calls %}<{{ c.id }}>{% endfor %}{{ '<' + m.tool_call_id + '>' if m.role == 'tool' }}"
    template = TRAITS["needs short ids"].replace("[{{ m.role }}]", ids)
    anonymous = [*HISTORY[:2], {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}] * 2}]
    for messages in HISTORY[:5], anonymous + [{"role": "tool", "content": "x"}] * 2:
        found = re.findall(r"<(\w+)>", chat_with(template).render(Conversation(messages, TOOLS)))
        assert found[:2] == found[2:] and len(set(found)) == 2


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"a": 1, "b": "cu', '{"a": 1, "b": "cu"}'),
        ("{", "{}"),
        ("[1]", '{"input": [1]}'),
        ("oops", '{"input": "oops"}'),
    ],
)
def test_arguments_that_are_not_an_object_do_not_end_the_conversation(chat_with, arguments, shown):
    messages = [HISTORY[1], {"role": "assistant", "tool_calls": [call("a", "f", arguments)]}, HISTORY[1]]
    assert f"f({shown})" in chat_with(chatml(TURN)).render(Conversation(messages))


def test_a_plain_chat_keeps_a_message_that_the_template_would_drop(chat_with):
    assert "Reminder" in chat_with(TRAITS["drops later system messages"]).render(Conversation(HISTORY[7:9]))


def test_a_template_may_reject_a_plain_chat(chat_with):
    with pytest.raises(RequestError, match="rejects these messages: not like that"):
        chat_with(TRAITS["has no system role"]).render(Conversation(HISTORY[:2]))


def test_a_message_that_no_shape_gets_through_is_named(chat_with):
    with pytest.raises(RequestError, match=r"leaves messages\[0\] out"):
        chat_with("{{ messages[-1].content }}").render(Conversation(HISTORY[9:]))


def test_mistrals_reasoning_goes_back_inside_the_content(chat_with):
    messages = [HISTORY[1], {"role": "assistant", "content": "Yes", "reasoning": "Hm"}, HISTORY[1]]
    assert "[THINK]Hm[/THINK]Yes" in chat_with(chatml(TURN, sign="[THINK]")).render(Conversation(messages))
