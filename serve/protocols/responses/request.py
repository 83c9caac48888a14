"""A Responses request, and the Conversation that it stands for."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...chat.conversation import Conversation
from ...chat.history import Message
from ...errors import RequestError
from ...grammar.grammar import Grammar, only_one
from ..body import Body
from ..foreign_fields import RESPONDING, Neutral
from ..generation import OneAnswer, Strings, example
from ..openai.messages import MAX_MESSAGES
from .items import LOADED, Item
from .tools import Tool, Toolbox, ToolChoice, Tools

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


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class Text(Body):
    format: TextFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class ResponseRequest(OneAnswer):
    model_config = example(input="Why is the sky blue?", max_output_tokens=64)

    UNSUPPORTED: ClassVar[Neutral] = RESPONDING

    input: str | Annotated[list[Item], Field(max_length=2 * MAX_MESSAGES, fail_fast=True)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = Field(None, description="By default the response is kept, in memory.")
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Tools | None = None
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

    def echo(self, toolbox: Toolbox) -> dict[str, Any]:
        """The fields that a response repeats. A stream does so three times, so they have a limit of their own."""
        given = self.model_dump(include=set(_ECHOED) - {"tools"}, exclude_none=True, exclude_unset=True, by_alias=True)
        given["tools"] = toolbox.in_force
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
        return _ECHOED | given

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []

    def toolbox(self, messages: list[Message]) -> Toolbox:
        loaded = (tool for message in messages if message["role"] == LOADED for tool in message["tools"])
        return Toolbox(self.tools or [], map(Tool.model_validate, loaded), self.tool_choice or "auto")

    def conversation(self, messages: list[Message], toolbox: Toolbox) -> Conversation:
        messages = [message for message in messages if message["role"] != LOADED]
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"input makes {len(messages)} messages; give 1 to {MAX_MESSAGES}", "input")
        count = next((i for i, message in enumerate(messages) if not _is_system_text(message)), len(messages))
        system = "\n\n".join(filter(None, [self.instructions, *(message["content"] for message in messages[:count])]))
        return Conversation(
            [{"role": "system", "content": system}] * bool(system) + messages[count:],
            toolbox.functions,
            toolbox.choice,
            self.parallel_tool_calls is not False,
            chat_template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )


def _is_system_text(message: Message) -> bool:
    return message["role"] in ("system", "developer") and isinstance(message["content"], str)
