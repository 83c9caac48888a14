"""The items of a request's input, and the messages that they stand for."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from ...chat.history import Message
from ...chat.picture_parts import content_of, is_picture, url_part
from ...chat.tools.results import with_notes
from ...errors import RequestError, quoted
from ..body import Body
from ..encoding import Json
from .tools import SEARCH, TEXT_ARGUMENT, Tools, function_name, leaves

LOADED = "tools"  # the role of a message that only carries tools, which later turns may call
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class Part(Body):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = Field(None, description="For `input_image`: a data: URL. `detail` has no effect.")


Parts = Annotated[list[Part], Field(fail_fast=True)]


class Item(Body):
    """A `message`, `reasoning`, a tool's call or output, `additional_tools`, or an `item_reference`."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: Any = None
    tools: Tools | None = None


def as_messages(items: Iterable[Item], find: Callable[[str], Item | None]) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items, and one message. `find` looks an item's id up."""
    messages: list[Message] = []

    def add(key: str, text: str) -> None:
        assistant()[key] = "\n".join(filter(None, (assistant().get(key), text)))

    def assistant() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        where = f"input[{index}]"
        if item.type == "item_reference" or (item.type is None and item.role is None and item.id):
            if (found := find(item.id or "")) is None:
                raise RequestError(f"{where} refers to {quoted(item.id)}, which is not stored; send it whole", "input")
            item = found
        match item.type or "message":
            case "message" if item.role is None or item.content is None:
                raise RequestError(f"{where} needs a role and content", "input")
            case "message" if item.role == "assistant":
                add("content", _text(item.content, where))
            case "message":
                messages.append({"role": item.role, "content": _content(item.content, where)})
            case "reasoning":
                if text := _text(item.content or item.summary, where):
                    add("reasoning", text)
            case "function_call" | "custom_tool_call" if not item.name:
                raise RequestError(f"{where} needs a name", "input")
            case "function_call" | "custom_tool_call" | "tool_search_call":
                arguments = {TEXT_ARGUMENT: item.input or ""} if item.type == "custom_tool_call" else item.arguments
                function = {"name": function_name(item.name or SEARCH, item.namespace), "arguments": arguments}
                assistant().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
            case "function_call_output" | "custom_tool_call_output":
                if not isinstance(item.output, str | list):
                    raise RequestError(f"{where} needs an output", "input")
                content = _content(with_notes(item.output, keep_pictures=True), where)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            case "tool_search_output" | "additional_tools":
                if item.type == "tool_search_output":
                    names = ", ".join(function_name(tool.name or "", space) for tool, space in leaves(item.tools or ()))
                    text = f"You can now call: {names}" if names else "No tool was found."
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
                messages.append({"role": LOADED, "tools": [tool.as_sent() for tool in item.tools or ()]})
            case _:
                raise RequestError(f"{where} has the type {quoted(item.type)}, which this server cannot read", "input")
    return messages


def _content(content: str | list[Any] | None, where: str) -> str | list[str | Json]:
    if not isinstance(content, list):
        return content or ""
    parts = (vars(part) if isinstance(part, Part) else part for part in content)
    return content_of([url_part(part.get("image_url")) if is_picture(part) else _text([part], where) for part in parts])


def _text(content: str | list[Any] | None, where: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in (vars(part) if isinstance(part, Part) else part for part in content):
        kind = part.get("type") if isinstance(part, dict) else part
        if not (kind in _TEXT_PARTS and isinstance(part, dict)):
            way_out = "send text, or a picture as an input_image in a user's message"
            raise RequestError(
                f"{where} has a part of type {quoted(kind)}, which is not read there; {way_out}", "input"
            )
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise RequestError(f"{where} has a part with no text", "input")
        texts.append(text)
    return "\n".join(texts)
