"""Finds out what a chat template can do, by rendering made-up conversations and looking for their words."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from ...device import RingmillError
from . import history
from .controls import ControlTokens
from .history import Change, Message
from .reasoning.tags import Tags
from .template import ChatTemplate
from .tools.formats import GENERIC, QUOTE, Syntax, ToolFormat, numbered_id

Definitions = list[dict[str, Any]]
Variables = dict[str, Any]
Carrier = Callable[[list[Message], Definitions], tuple[list[Message], Variables]]

# Digits, which no filter changes.
_MARK, _MARKS = "8305{:07d}9417".format, re.compile(r"8305(\d{7})9417")
_KEY, _VALUE = "city", "Oslo"
# As JSON, XML, a keyword or Gemma 4's; not as Python prints a dict, nor encoded twice.
_ARGUMENT = re.compile(
    rf"""\"{_KEY}": ?"{_VALUE}"|(?:={_KEY}>|>{_KEY}</arg_key>\s*<arg_value>)\s*{_VALUE}|\({_KEY}=['"]{_VALUE}"""
    f"|{_KEY}:{re.escape(QUOTE)}{_VALUE}"
)
_QUESTION: list[Message] = [{"role": "user", "content": _MARK(0)}]
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string"}}}
PROBE_TOOL = {"type": "function", "function": {"name": _MARK(1), "description": "Finds it.", "parameters": _PARAMETERS}}


def _in_system_message(messages: list[Message], tools: Definitions) -> tuple[list[Message], Variables]:
    first, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
    return [first | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}, *rest], {}


_CARRIERS: list[Carrier] = [
    lambda messages, tools: (messages, {"tools": tools}),
    lambda messages, tools: (messages, {"xml_tools": tools}),  # SmolLM3
    lambda messages, tools: (messages, {"functions": json.dumps(tools, ensure_ascii=False)}),  # FireFunction
    _in_system_message,  # Phi-4-mini
]
# Tried in this order on a conversation that the template rejects or cuts, until one gets all of it through.
RESHAPES: list[Sequence[Change]] = [
    (),
    (history.with_one_system_message,),
    (history.with_one_system_message, history.alternating),
    (history.with_no_system_message,),
    (history.with_no_system_message, history.alternating),
]


@dataclass(frozen=True)
class Abilities:
    """The default is a template that knows nothing of tools."""

    variables: Variables  # without which it fails
    shows_messages: bool = True  # otherwise there is nothing to check
    carrier: Carrier | None = None  # how it takes tools
    needs_descriptions: bool = False
    needs_parts: bool = False  # in place of a string of content
    changes: Sequence[Change] = ()  # that calls and their results need


def as_text(call_format: ToolFormat, controls: ControlTokens) -> list[Change]:
    """The marks around calls and results are ours, so they are signed. What stands between them is the client's."""
    sign = controls.sign
    marks = tuple(map(sign, call_format.inner_marks))
    signed = replace(call_format, opener=sign(call_format.opener), closer=sign(call_format.closer), inner_marks=marks)
    return [partial(history.with_calls_as_text, call_format=signed), partial(history.with_results_from_user, sign=sign)]


def changed(messages: list[Message], changes: Sequence[Change]) -> list[Message]:
    for change in changes:
        messages = change(messages)
    return messages


def marked(messages: list[Message]) -> tuple[list[Message], dict[str, int]]:
    """The same conversation with a mark in place of each text and each call's name, and the message of each mark."""
    marks: dict[str, int] = {}

    def new_mark(index: int) -> str:
        marks[mark := _MARK(len(marks) + 2)] = index
        return mark

    copies = []
    for index, message in enumerate(messages):
        copies.append(copy := dict(message))
        if message.get("content"):
            copy["content"] = new_mark(index)
        if calls := message.get("tool_calls"):
            functions = ({"name": new_mark(index), "arguments": {_KEY: _VALUE}} for _ in calls)
            copy["tool_calls"] = [call | {"function": each} for call, each in zip(calls, functions, strict=True)]
    return copies, marks


def first_dropped(prompt: str, marks: dict[str, int]) -> int | None:
    found = {match[0] for match in _MARKS.finditer(prompt)}
    return next((index for mark, index in marks.items() if mark not in found), None)


def probe(template: ChatTemplate, call_format: ToolFormat) -> Abilities:
    # Hermes's template needs a list of tools, even an empty one, and FireFunction's needs two texts.
    needs: list[Variables] = [{}, {"tools": []}, {"functions": "[]", "datetime": f"{datetime.now():%b %d %Y}"}]
    probers = [_Prober(template, variables, parts) for parts in (False, True) for variables in needs]
    prober = next((each for each in probers if _MARK(0) in each.render(_QUESTION)), None)
    our_way = as_text(call_format, template.controls)
    if prober is None:
        return Abilities({}, shows_messages=False, changes=our_way)
    abilities = Abilities(prober.variables, needs_parts=prober.parts, changes=our_way)
    if call_format is GENERIC:  # if the template took the tools, it would ask for calls that cannot be read
        return abilities
    carrier = next((carrier for carrier in _CARRIERS if _MARK(1) in prober.render(_QUESTION, carrier)), None)
    bare = prober.render(_QUESTION, carrier, {"type": "function", "function": {"name": _MARK(1)}})
    needs_descriptions = not bare or bare.count("None") > prober.render(_QUESTION, carrier).count("None")
    abilities = replace(abilities, carrier=carrier, needs_descriptions=needs_descriptions)
    first: list[Change] = []
    if call_format.numbered:
        first.append(partial(history.with_numbered_ids, restart=prober.restarts_numbers(carrier)))
    inside = call_format.syntax is Syntax.GEMMA and "tool_call_id" not in template.tool_source
    for needed, careful in _candidates(*our_way):
        needed = [*first, *needed, *[history.with_results_inside] * inside]
        if prober.takes_history([*careful, *needed], carrier):
            for change in list(careful):
                fewer = [other for other in careful if other is not change]
                careful = fewer if prober.takes_history([*fewer, *needed], carrier) else careful
            return replace(abilities, changes=[*careful, *needed])
    return abilities


def with_own_spacing(tags: Tags, template: ChatTemplate) -> Tags:
    """The tags, with the line breaks that this template puts around a thought, if it prints one."""
    answer = {"role": "assistant", "content": _MARK(2)} | dict.fromkeys(history.REASONING_KEYS, _MARK(1))
    prober = _Prober(template, {}, False)
    prompt = prober.render([*_QUESTION, answer])
    tags = replace(tags, after_break=prompt.startswith(f"{prober.render(_QUESTION)}\n{tags.opener}"))
    found = re.search(rf"{_MARK(1)}(\s*{re.escape(tags.closer)}\s*){_MARK(2)}", prompt)
    return replace(tags, closing=found[1]) if found else tags


def _candidates(calls_as_text: Change, results_from_user: Change) -> Iterator[tuple[list[Change], list[Change]]]:
    """From the template's own way of writing calls to ours. The second list has changes that it may not need."""
    results: list[Change] = [history.with_short_ids, history.with_named_results]
    calls = [history.with_content_apart, history.with_one_call_each, *results]
    for ending in [], [results_from_user]:
        for arguments in [], [history.with_text_arguments]:
            for content in history.with_empty_content, history.with_null_content:
                yield [*arguments, *ending], [*calls, content]
    yield [calls_as_text], results


def _history() -> tuple[list[Message], dict[str, int]]:
    def calling(*ids: str) -> Message:
        return {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": {}} for id in ids]}

    def result(id: str) -> Message:
        return {"role": "tool", "tool_call_id": id, "content": "."}

    thought = dict.fromkeys(history.REASONING_KEYS, "Hm.")
    return marked(
        [
            *_QUESTION,
            *(calling("call_1", "call_2") | {"content": "."} | thought, result("call_1"), result("call_2")),
            *(calling("call_3"), result("call_3")),
            {"role": "assistant", "content": "."},
            *_QUESTION,
        ]
    )


@dataclass(frozen=True)
class _Prober:
    template: ChatTemplate
    variables: Variables
    parts: bool

    def render(self, messages: list[Message], carrier: Carrier | None = None, tool: dict[str, Any] = PROBE_TOOL) -> str:
        """Empty if the template fails."""
        messages, variables = carrier(messages, [tool]) if carrier else (messages, {})
        try:
            return self.template.render(
                history.with_text_parts(messages) if self.parts else messages, **self.variables | variables
            )
        except RingmillError:
            return ""

    def restarts_numbers(self, carrier: Carrier | None) -> bool:
        messages = history.with_numbered_ids(history.with_empty_content(_history()[0]))
        [*_, last] = (call["function"]["name"] for message in messages for call in message.get("tool_calls", ()))
        return numbered_id(last, 0) in self.render(messages, carrier)

    def takes_history(self, changes: Sequence[Change], carrier: Carrier | None) -> bool:
        messages, marks = _history()
        nones = self.render(_QUESTION, carrier).count("None")
        prompts = (self.render(changed(messages, [*changes, *more]), carrier) for more in ([], [history.alternating]))
        return any(
            first_dropped(prompt, marks) is None
            and len(_ARGUMENT.findall(prompt)) == 3
            and prompt.count("None") <= nones
            for prompt in prompts
        )
