"""Brings OpenAI-shaped messages into the one shape that chat templates expect."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...device import RingmillError
from ..errors import quoted
from ..json_limits import excess


def normalised(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copies in which content is a string, a tool call's arguments are decoded, and nothing is null."""
    listed = isinstance(messages, Sequence) and not isinstance(messages, str)
    if not (listed and all(isinstance(message, Mapping) and "role" in message for message in messages)):
        raise RingmillError(
            f'messages is {quoted(messages)}; give a list such as [{{"role": "user", "content": "Hi"}}]'
        )
    if not messages:
        raise RingmillError("messages is empty; send at least one")
    # All at once, because it is their sum that takes the memory.
    if problem := excess(",".join(_encoded_arguments(messages)).encode(errors="replace")):
        raise RingmillError(f"in messages, the JSON of the tool calls' arguments {problem}")
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _encoded_arguments(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for calls in (message.get("tool_calls") for message in messages):
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text


def _turn(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Templates look for keys with `in`, so a null must be absent instead."""
    turn = {key: value for key, value in message.items() if value is not None}
    if turn.get("role") == "developer":  # OpenAI's newer name, which open models were not trained on
        turn["role"] = "system"
    if isinstance(content := turn.get("content", ""), list):
        turn["content"] = "\n".join(_text(part, f"{where}.content[{i}]") for i, part in enumerate(content))
    elif not isinstance(content, str):
        raise RingmillError(f"{where}.content is {quoted(content)}; send a string or a list of text parts")
    if not isinstance(calls := turn.pop("tool_calls", []), list):
        raise RingmillError(f"{where}.tool_calls is {quoted(calls)}; send a list")
    if calls:
        turn["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return turn


def _text(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | str(text):
            return text
    raise RingmillError(
        f'{where} is {quoted(part)}; this model reads only parts like {{"type": "text", "text": "..."}}'
    )


def _tool_call(call: Any, where: str) -> Any:
    """Clients send arguments as JSON text, and templates apply `tojson`, which would encode that a second time."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = json.loads(text.strip() or "{}")
            except (ValueError, RecursionError):
                raise RingmillError(f"{where}.function.arguments is {quoted(text)}; send valid JSON") from None
            return {**call, "function": {**function, "arguments": arguments}}
        case {"function": dict() as function} if function.get("arguments") is None:
            return {**call, "function": {**function, "arguments": {}}}
    return call
