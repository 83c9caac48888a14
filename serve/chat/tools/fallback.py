"""For templates that ignore tools or earlier calls: writes them into the messages' text."""

import json
from collections.abc import Sequence
from typing import Any

from ....device import RingmillError
from ...errors import quoted
from .formats import ToolFormat
from .tool import Tool


def write_into_text(
    messages: list[dict[str, Any]], tools: Sequence[Tool], call_format: ToolFormat | None, template: str
) -> list[dict[str, Any]]:
    """Put into the messages' text whatever the template would drop: the tools, and the calls made earlier."""
    call_format = call_format or ToolFormat("")
    if "tool_calls" not in template:
        messages = [_with_calls_as_text(message, call_format) for message in messages]
    if tools and "tools" not in template:
        listing = "\n".join(json.dumps(tool.definition["function"], ensure_ascii=False) for tool in tools)
        example = call_format.write([("NAME", {"PARAMETER": "VALUE"})])
        note = f"You can call these functions:\n{listing}\nTo call one, answer with {example}"
        if messages[0].get("role") == "system":
            return [_appended(messages[0], note), *messages[1:]]
        return [{"role": "system", "content": note}, *messages]
    return messages


def _with_calls_as_text(message: dict[str, Any], call_format: ToolFormat) -> dict[str, Any]:
    calls = [_name_and_arguments(call) for call in message.get("tool_calls", ())]
    return _appended(message, call_format.write(calls)) if calls else message


def _name_and_arguments(call: Any) -> tuple[str, Any]:
    match call:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            return name, rest.get("arguments", {})
    raise RingmillError(f"messages has the tool call {quoted(call)}; it needs a function with a name")


def _appended(message: dict[str, Any], text: str) -> dict[str, Any]:
    return message | {"content": f"{message['content']}\n{text}" if message.get("content") else text}
