"""Writes a conversation's prompt, in a shape that the template can take. No message is ever dropped silently."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ...device import RingmillError
from ..text.chat_text import ChatText
from . import history
from .gemma_prompt import mended_prompt
from .history import Change, Message
from .pictures import Album
from .probes import PROBE_TOOL, RESHAPES, Carrier, Definitions, as_text, changed, first_dropped, marked, probe
from .template import ChatTemplate, TemplateFailed
from .tools.formats import Syntax, ToolFormat
from .tools.tool import Tool

Shape = tuple[Sequence[Change], Sequence[Change]]  # the changes to calls and results, and then those to roles


class Offer(NamedTuple):
    """The tools, and how the template takes them. With no carrier, a note lists them."""

    carrier: Carrier | None
    definitions: Definitions


class Prompter:
    def __init__(self, template: ChatTemplate, call_format: ToolFormat) -> None:
        self._template, self._format = template, call_format
        self._abilities = probe(template, call_format)

    def write(
        self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any], album: Album
    ) -> ChatText:
        """Templates that write schemas in a syntax of their own fail on some. Those tools are listed in a note."""
        messages, carrier = history.in_call_order(messages), self._abilities.carrier
        definitions, variables = [tool.definition for tool in tools], self._abilities.variables | dict(variables)
        if tools and carrier:
            changes = self._shape(messages, Offer(carrier, [PROBE_TOOL]), variables, album)
            filled = list(map(_described, definitions)) if self._abilities.needs_descriptions else definitions
            for plainer in False, True:
                offer = Offer(carrier, _with_text_defaults(filled) if plainer else filled)
                with suppress(TemplateFailed):
                    return self._render(messages, changes, offer, variables, album)
        changes = self._shape(messages, Offer(None, [PROBE_TOOL] * bool(tools)), variables, album)
        return self._render(messages, changes, Offer(None, definitions), variables, album)

    def _shape(self, messages: list[Message], offer: Offer, variables: Mapping[str, Any], album: Album) -> Shape:
        """Each shape is tried with marks in place of the texts, which shows whether the template prints them all.

        A template may reject a plain chat, as for roles that do not alternate, but not for having several system
        messages. An agent's user cannot reorder its history, so a chat with tools is reshaped until it is taken.
        """
        agent = offer.definitions or any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        (skeleton, marks), dropped = marked(messages), None
        shapes = product((self._abilities.changes, as_text(self._format, self._template.controls)), RESHAPES)
        for shape in shapes if self._abilities.shows_messages else ():
            try:
                dropped = first_dropped(self._render(skeleton, shape, offer, variables, album), marks)
            except RingmillError:
                if agent or dropped is not None or not shape[1]:
                    continue
                break
            if dropped is None:
                return shape
        if dropped is not None:
            raise RingmillError(
                f"the chat template leaves messages[{dropped}] out of the prompt; remove that message, or give a "
                "template that takes it (--chat-template)"
            )
        # The real texts give the template's error its real words, or may be what it was looking for.
        return self._abilities.changes, ()

    def _render(
        self, messages: list[Message], shape: Shape, offer: Offer, variables: Mapping[str, Any], album: Album
    ) -> ChatText:
        messages = changed(messages, shape[0])
        if offer.definitions and not offer.carrier:
            messages = history.with_note(messages, self._note(offer.definitions))
        messages = changed(messages, shape[1])

        def render(messages: list[Message], definitions: Definitions) -> ChatText:
            messages, carried = offer.carrier(messages, definitions) if offer.carrier else (messages, {})
            return album.render(messages, partial(self._fill_template, variables={**variables, **carried}))

        if self._format.syntax is Syntax.GEMMA:
            return mended_prompt(render, messages, offer.definitions, self._format.opener, self._template.controls)
        return render(messages, offer.definitions)

    def _fill_template(self, messages: list[Message], variables: Mapping[str, Any]) -> ChatText:
        messages = history.with_text_parts(messages) if self._abilities.needs_parts else messages
        return self._template.render(messages, **variables)

    def _note(self, definitions: Definitions) -> str:
        listing = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in definitions)
        example = self._format.write([("function_name", {"argument1": "value1", "argument2": "value2"})])
        before = "You can call these functions:\n<tools>\n"
        after = (
            "\n</tools>\n\nIf no function is needed, or you have its result, answer in plain words. To call one, "
            f"answer in this form:\n{example}"
        )
        return self._template.controls.sign(before) + listing + self._template.controls.sign(after)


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
