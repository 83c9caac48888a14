"""Ollama's messages, in the shape that a Conversation takes."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ...chat.picture_parts import base64_part
from ..body import Body
from ..encoding import Json
from ..generation import Strings
from ..openai.messages import ToolCall


class Message(Body):
    role: Literal["system", "user", "assistant", "tool", "thinking"]  # Continue sends thoughts as messages
    content: str | None = None
    thinking: str | None = None
    images: Strings | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def translated(messages: Sequence[Message]) -> list[Json]:
    turns: list[Json] = []
    unanswered: dict[str, str] = {}  # the names of the latest calls, by their ids
    for index, message in enumerate(messages):
        turn: Json = {"role": message.role, "content": _content(message), "reasoning": message.thinking}
        if message.role == "thinking":
            turn = {"role": "assistant", "content": "", "reasoning": message.content}
        elif message.role == "assistant" and index and messages[index - 1].role == "thinking":
            thought = turns.pop()["reasoning"]
            turn["reasoning"] = message.thinking or thought
        if message.tool_calls:
            # Most clients drop the ids. Mistral's templates take only those of nine letters and digits.
            calls = [_call(call, f"{index:05}{number:04}") for number, call in enumerate(message.tool_calls)]
            turn["tool_calls"], unanswered = calls, {call["id"]: call["function"]["name"] for call in calls}
        elif message.role == "tool":
            id = _answered(message, unanswered)
            turn |= {"tool_call_id": id, "name": unanswered.pop(id or "", message.tool_name)}
        turns.append(turn)
    return turns


def _content(message: Message) -> str | list[Json]:
    pictures = [base64_part(data) for data in message.images or ()]
    if not pictures:
        return message.content or ""
    return [*pictures, {"type": "text", "text": message.content}] if message.content else pictures


def _call(call: ToolCall, spare_id: str) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id or spare_id, "type": "function", "function": function}


def _answered(result: Message, unanswered: dict[str, str]) -> str | None:
    """The call with the result's id, or else the first of its tool, or else the first."""
    if result.tool_call_id in unanswered:
        return result.tool_call_id
    named = (id for id, name in unanswered.items() if name == result.tool_name)
    first = next(iter(unanswered), result.tool_call_id)
    return next(named, first) if result.tool_name else first
