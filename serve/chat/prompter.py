"""Writes a conversation's prompt, in a shape that the template can take. No message is ever dropped silently."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...device import RingmillError
from . import history
from .history import Change, Message
from .probes import RESHAPES, Carrier, Definitions, as_text, changed, first_dropped, marked, probe
from .template import ChatTemplate
from .tools.formats import ToolFormat
from .tools.tool import Tool


class Prompter:
    def __init__(self, template: ChatTemplate, call_format: ToolFormat) -> None:
        self._template, self._format = template, call_format
        self._abilities = probe(template, call_format)

    def write(self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        """Each shape is first tried with marks in place of the texts, which shows whether the template prints them all.

        A template may reject a plain chat, as for roles that do not alternate. An agent's user cannot reorder its
        history, so a conversation with tools is reshaped until it is taken.
        """
        variables = self._abilities.variables | dict(variables)
        agent = bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        messages = history.in_call_order(messages)
        carrier, definitions = self._offer(tools, variables)
        note = [] if carrier or not tools else [lambda each: history.with_note(each, self._note(definitions))]

        def render(messages: list[Message], changes: Sequence[Change]) -> str:
            messages = changed(messages, changes)
            messages, carried = carrier(messages, definitions) if carrier else (messages, {})
            return self._template.render(messages, **{**variables, **carried})

        skeleton, marks = marked(messages)
        dropped = None
        for changes in self._shapes(note) if self._abilities.shows_messages else ():
            try:
                dropped = first_dropped(render(skeleton, changes), marks)
            except RingmillError:
                if agent or dropped is not None:
                    continue
                break
            if dropped is None:
                return render(messages, changes)
        if dropped is not None:
            raise RingmillError(
                f"the chat template leaves messages[{dropped}] out of the prompt; remove that message, or give a "
                "template that takes it (--chat-template)"
            )
        # The real texts give the template's error its real words, or may be what it was looking for.
        return render(messages, [*self._abilities.changes, *note])

    def _shapes(self, note: list[Any]) -> Iterator[list[Change]]:
        for calls in self._abilities.changes, as_text(self._format):
            for reshape in RESHAPES:
                yield [*calls, *note, *reshape]

    def _offer(self, tools: Sequence[Tool], variables: Mapping[str, Any]) -> tuple[Carrier | None, Definitions]:
        """Templates that write schemas in a syntax of their own fail on some. Those tools are listed in a note."""
        definitions, carrier = [tool.definition for tool in tools], self._abilities.carrier
        if not (tools and carrier):
            return None, definitions
        filled = list(map(_described, definitions)) if self._abilities.needs_descriptions else definitions
        for offered in filled, _with_text_defaults(filled):
            messages, carried = carrier([{"role": "user", "content": "Hello"}], offered)
            try:
                self._template.render(messages, **{**variables, **carried})
            except RingmillError:
                continue
            return carrier, offered
        return None, definitions

    def _note(self, definitions: Definitions) -> str:
        listing = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in definitions)
        example = self._format.write([("NAME", {"PARAMETER": "VALUE"})])
        return f"You can call these functions:\n{listing}\nTo call one, answer with {example}"


def _described(definition: dict[str, Any]) -> dict[str, Any]:
    function = {"name": "", "description": "", "parameters": {}} | definition["function"]
    parameters = {"type": "object", "properties": {}} | dict(function["parameters"])
    return definition | {"function": function | {"parameters": parameters}}


def _with_text_defaults(value: Any) -> Any:
    """gpt-oss's template adds an enum's default to a string."""
    if isinstance(value, Mapping):
        plain = {key: _with_text_defaults(part) for key, part in value.items()}
        if "default" in value and not isinstance(value["default"], str) and {"enum", "oneOf"} & value.keys():
            plain["default"] = json.dumps(value["default"])
        return plain
    return list(map(_with_text_defaults, value)) if isinstance(value, list) else value
