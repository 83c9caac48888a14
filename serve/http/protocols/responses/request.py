"""A Responses request, and the Conversation that it stands for."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ....chat.conversation import Conversation
from ....chat.history import Message
from ....decoding.grammar import Grammar, only_one
from ....errors import RequestError, quoted
from ..openai_messages import MAX_MESSAGES, MAX_TOOLS
from ..openai_requests import Body, OneAnswer, Strings, example

MAX_ECHO_CHARACTERS, MAX_ECHO_VALUES = 2 << 20, 1 << 16
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "previous_response_id": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class Part(Body):
    type: str
    text: str | None = None
    refusal: str | None = None


Parts = Annotated[list[Part], Field(fail_fast=True)]


class Item(Body):
    """A `message`, `reasoning`, `function_call`, `function_call_output` or `item_reference`."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: Any = None


class FunctionTool(Body):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(FunctionTool):
    mode: Literal["auto", "required"] = "auto"  # these two with the type allowed_tools
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field([])

    def as_chats(self) -> dict[str, Any]:
        if self.type != "allowed_tools":
            return _function(self, "tool_choice", "tool_choice")
        tools = [_function(tool, "tool_choice", "tool_choice") for tool in self.tools]
        return {"allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class Text(Body):
    format: TextFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class ResponseRequest(OneAnswer):
    model_config = example(input="Why is the sky blue?", max_output_tokens=64)

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = OneAnswer.UNSUPPORTED | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
    }

    input: str | Annotated[list[Item], Field(max_length=2 * MAX_MESSAGES, fail_fast=True)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = Field(None, description="By default the response is kept, in memory.")
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: Strings | None = None
    metadata: dict[str, Any] | None = None

    def sampling(self, adapter: str | None) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise RequestError("include asks for logprobs, which only /v1/chat/completions gives", "include")
        length = {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
        return super().sampling(adapter) | length

    def grammar(self) -> Grammar | None:
        asked = self.text.format if self.text else None
        if asked is None or asked.type == "text":
            return super().grammar()
        if asked.type == "json_schema" and asked.schema_ is None:
            raise RequestError("text.format.schema is missing", "text")
        own = Grammar.of_schema({"type": "object"} if asked.schema_ is None else asked.schema_, "text.format")
        return only_one([own, *filter(None, [super().grammar()])])

    def echo(self) -> dict[str, Any]:
        """The fields that a response repeats. A stream does so three times, so they have a limit of their own."""
        given = self.model_dump(include=set(_ECHOED), exclude_none=True, exclude_unset=True, by_alias=True)
        values = characters = 0
        for name, field in given.items():
            unread = [field]
            while unread:
                value = unread.pop()
                if isinstance(value, float) and not math.isfinite(value):
                    raise RequestError(f"{name} holds NaN or an infinity, which JSON cannot", name)
                inner = (
                    [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
                )
                values, characters = values + len(inner), characters + (len(value) if isinstance(value, str) else 0)
                if values > MAX_ECHO_VALUES or characters > MAX_ECHO_CHARACTERS:
                    most = f"{MAX_ECHO_CHARACTERS} characters or {MAX_ECHO_VALUES} values"
                    raise RequestError(f"{name} makes the fields that a response repeats longer than {most}", name)
                unread += inner
        given["tools"] = [{"type": "function"} | tool for tool in given.get("tools", ())]
        return _ECHOED | given

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []

    def conversation(self, messages: list[Message]) -> Conversation:
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"input makes {len(messages)} messages; give 1 to {MAX_MESSAGES}", "input")
        count = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages))
        system = "\n\n".join(filter(None, [self.instructions, *(message["content"] for message in messages[:count])]))
        choice = self.tool_choice or "auto"
        return Conversation(
            [{"role": "system", "content": system}] * bool(system) + messages[count:],
            [_function(tool, f"tools[{index}]", "tools") for index, tool in enumerate(self.tools or ())],
            choice if isinstance(choice, str) else choice.as_chats(),
            self.parallel_tool_calls is not False,
            chat_template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )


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
                messages.append({"role": item.role, "content": _text(item.content, where)})
            case "reasoning":
                if text := _text(item.content or item.summary, where):
                    add("reasoning", text)
            case "function_call" if item.name:
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" if isinstance(item.output, str | list):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, where)})
            case "function_call" | "function_call_output":
                raise RequestError(
                    f"{where} needs {'a name' if item.type == 'function_call' else 'an output'}", "input"
                )
            case _:
                raise RequestError(f"{where} has the type {quoted(item.type)}, which this server cannot read", "input")
    return messages


def _text(content: str | list[Any] | None, where: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in (vars(part) if isinstance(part, Part) else part for part in content):
        kind = part.get("type") if isinstance(part, dict) else part
        if not (kind in _TEXT_PARTS and isinstance(part, dict)):
            raise RequestError(f"{where} has a part of type {quoted(kind)}; this model reads only text", "input")
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise RequestError(f"{where} has a part with no text", "input")
        texts.append(text)
    return "\n".join(texts)


def _function(tool: FunctionTool, where: str, param: str) -> dict[str, Any]:
    if tool.type != "function":
        problem = f"{where} has the type {quoted(tool.type)}; this server hosts no tools, and takes only functions"
        raise RequestError(problem, param, "unsupported_parameter")
    if tool.name is None:
        raise RequestError(f"{where} has no name; here it stands beside type, and not inside function", param)
    return {"type": "function", "function": {key: getattr(tool, key) for key in _FUNCTION_KEYS}}


_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
