"""How each model family writes a tool call. All write a name and arguments as JSON, between different marks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    listed: bool = True  # several calls share one opener, as a JSON list
    bare: bool = False  # an answer that begins with a call may leave the opener out
    other_opener: str = ""  # what a model may write instead of the one that its template names

    @property
    def openers(self) -> list[str]:
        return [opener for opener in (self.opener, self.other_opener) if opener]

    @property
    def marks(self) -> list[str]:
        return [*self.openers, self.closer] if self.closer else self.openers

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        bodies = [objects] if self.listed else objects
        return "\n".join(self.opener + json.dumps(body, ensure_ascii=False) + self.closer for body in bodies)


FORMATS = {
    "mistral": ToolFormat("[TOOL_CALLS]"),
    "granite": ToolFormat("<|tool_call|>", other_opener="<tool_call>"),  # Granite 3.1 writes the second
    "hermes": ToolFormat("<tool_call>", "</tool_call>", listed=False),
    "llama3": ToolFormat("<|python_tag|>", arguments_key="parameters", listed=False, bare=True),
}


def detect_format(template: str) -> ToolFormat | None:
    """The format that a chat template speaks of, if any."""
    for form in FORMATS.values():
        if form.opener in template:
            return form
    # Llama 3.2's template has no opener, but keeps the family's name for the role of a tool's result.
    return FORMATS["llama3"] if "ipython" in template and "tools" in template else None


def spell_out(
    messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]], form: ToolFormat | None, template: str
) -> list[dict[str, Any]]:
    """Put into the messages' text whatever the template would drop: the tools, and the calls made earlier."""
    form = form or ToolFormat("")
    if "tool_calls" not in template:
        messages = [_with_calls_as_text(message, form) for message in messages]
    if tools and "tools" not in template:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = form.write([("NAME", {"PARAMETER": "VALUE"})])
        note = f"You can call these functions:\n{listing}\nTo call one, answer with {example}"
        if messages[0]["role"] == "system":
            return [_appended(messages[0], note), *messages[1:]]
        return [{"role": "system", "content": note}, *messages]
    return messages


def _with_calls_as_text(message: dict[str, Any], form: ToolFormat) -> dict[str, Any]:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return _appended(message, form.write([(f["name"], f["arguments"]) for f in functions])) if functions else message


def _appended(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [*parts, {"type": "text", "text": text}]}
