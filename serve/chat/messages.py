"""Brings OpenAI-shaped messages into the one shape that chat templates expect."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from ...device import RingmillError
from ..errors import quoted
from ..json_limits import excess
from .history import REASONING_KEYS
from .picture_parts import is_picture
from .pictures import Album
from .tools.results import with_notes


def normalised(messages: Sequence[Mapping[str, Any]], album: Album) -> list[dict[str, Any]]:
    """Copies in which content is a string, calls have ids and decoded arguments, and nothing is null.

    Pictures go into the album, and leave a mark in the content.
    """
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
    contents = (message.get("content") for message in messages)
    album.check_count(sum(is_picture(part) for content in contents if isinstance(content, list) for part in content))
    turns = [_turn(message, f"messages[{index}]", album) for index, message in enumerate(messages)]
    unanswered: dict[str, None] = {}
    for turn in turns:  # a result with no id answers the first call that has none yet
        if "tool_calls" in turn:
            unanswered = dict.fromkeys(call["id"] for call in turn["tool_calls"])
        elif turn["role"] == "tool" and unanswered:
            unanswered.pop(turn.setdefault("tool_call_id", next(iter(unanswered))), None)
    return turns


def decoded_arguments(text: str) -> dict[str, Any]:
    """A call that a token limit cut short keeps what it has. Anything else that is not an object is wrapped in one."""
    try:
        value = json.loads(text.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        try:
            value = from_json(text.encode(errors="replace"), allow_partial="trailing-strings")
        except ValueError:
            value = text
    value = json.loads(json.dumps(value), parse_constant=str)  # JSON cannot hold an infinity again
    return value if isinstance(value, dict) else {} if value is None else {"input": value}


def _encoded_arguments(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for calls in (message.get("tool_calls") for message in messages):
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text


def _turn(message: Mapping[str, Any], where: str, album: Album) -> dict[str, Any]:
    """Templates look for keys with `in`, so a null must be absent instead."""
    turn = {key: value for key, value in message.items() if value is not None}
    if turn.get("role") == "developer":  # OpenAI's newer name, which open models were not trained on
        turn["role"] = "system"
    elif turn.get("role") == "ipython":  # Llama 3's name, which its templates write for "tool"
        turn["role"] = "tool"
    for key in ("role", "tool_call_id"):
        if not isinstance(turn.get(key, None if key == "role" else ""), str):
            raise RingmillError(f"{where}.{key} is {quoted(turn.get(key))}; send a string")
    thoughts = [turn.pop(key) for key in REASONING_KEYS if key in turn]
    if thought := next((each for each in thoughts if each and isinstance(each, str)), None):
        turn |= dict.fromkeys(REASONING_KEYS, thought)
    if turn["role"] == "tool" and "content" in turn:
        turn["content"] = with_notes(turn["content"], keep_pictures=album.sees)
    if isinstance(content := turn.get("content", ""), list):
        parts = [part if is_picture(part) else _text(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
        turn["content"] = album.joined(parts)
    elif not isinstance(content, str):
        raise RingmillError(f"{where}.content is {quoted(content)}; send a string or a list of parts")
    if not isinstance(calls := turn.pop("tool_calls", []), list):
        raise RingmillError(f"{where}.tool_calls is {quoted(calls)}; send a list")
    if calls:
        turn["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    else:
        turn.setdefault("content", "")
    return turn


def _text(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | str(text):
            return text
    raise RingmillError(f'{where} is {quoted(part)}; send pictures, and parts like {{"type": "text", "text": "..."}}')


def _tool_call(call: Any, where: str) -> Any:
    """Clients send arguments as JSON text, and templates apply `tojson`, which would encode that a second time."""
    match call:
        case {"function": {"name": str()} as function}:
            pass
        case {"name": str()}:  # as transformers also takes it
            function, call = call, {}
        case _:
            raise RingmillError(f"{where} is {quoted(call)}; it needs a function with a name")
    arguments = function.get("arguments")
    if not isinstance(arguments, Mapping):
        arguments = decoded_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
    id = str(call.get("id") or hashlib.blake2b(where.encode()).hexdigest()[:9])
    return {**call, "id": id, "type": "function", "function": {**function, "arguments": arguments}}
