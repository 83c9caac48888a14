"""The one path from a conversation to a prompt, which Python callers, the commands and every protocol share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..decoding.grammar import Grammar
from ..errors import RequestError, blamed_on, quoted
from ..text.tokenizer import Tokenizer
from .events import ChatReader
from .messages import normalised
from .template import ChatTemplate
from .tools.fallback import write_into_text
from .tools.formats import TOOL_FORMATS, detect_format
from .tools.tool import Tool, read_tools
from .tools.use import ToolUse

_RESERVED = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class Conversation:
    """Messages, tools and `tool_choice` have OpenAI's shapes. Another protocol translates its own into these."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # templates write BOS themselves
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("parallel_tool_calls", "add_generation_prompt", "add_special_tokens"):
            if not isinstance(value := getattr(self, name), bool):
                raise RequestError(f"{name} is {quoted(value)}; it must be true or false", name)
        variables, name = self.chat_template_kwargs, "chat_template_kwargs"
        if not (isinstance(variables, Mapping) and all(isinstance(key, str) for key in variables)):
            raise RequestError(f"{name} is {quoted(variables)}; it must map names to values", name)
        if taken := _RESERVED & variables.keys():
            raise RequestError(f"{name} cannot set {min(taken)}", name)


@dataclass(frozen=True)
class ChatPlan:
    """How to generate a conversation's next message."""

    prompt: str
    grammar: Grammar | None
    kept_tokens: Collection[int]  # special tokens that must stay in the text, for the reader
    reader: ChatReader


class Chat:
    """A model's way of chatting: its template, and the format of its tool calls."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, tool_format: str | None) -> None:
        self.template, self._tokenizer = template, tokenizer
        self._format = TOOL_FORMATS[tool_format] if tool_format else detect_format(template.tool_source)

    def render(self, conversation: Conversation) -> str:
        """The prompt's text. With `tool_choice` "none" it has no tools: a model that sees them tries to call them."""
        tools = read_tools(conversation.tools)
        return self._render(conversation, tools if conversation.tool_choice != "none" else [])

    def plan(self, conversation: Conversation, grammar: Grammar | None) -> ChatPlan:
        choice = conversation.tool_choice
        tools = read_tools(conversation.tools)
        if choice == "none" or (choice == "auto" and not tools):
            return ChatPlan(self._render(conversation, []), grammar, (), ChatReader(None))
        use = ToolUse(tools, choice, conversation.parallel_tool_calls, self._format)
        grammar = use.grammar(self._tokenizer, grammar)
        return ChatPlan(self._render(conversation, tools), grammar, use.marks(self._tokenizer), ChatReader(use.parser))

    def _render(self, conversation: Conversation, tools: Sequence[Tool]) -> str:
        template = self.template
        with blamed_on("messages"):
            source = template.tool_source if tools else template.source or ""
            try:
                messages = write_into_text(normalised(conversation.messages), tools, self._format, source)
            except TypeError as error:  # only a Python caller can send such values
                raise RequestError(f"tools and tool calls must be JSON values: {error}", "messages") from None
            return template.render(
                messages,
                tools=[tool.definition for tool in tools],
                add_generation_prompt=conversation.add_generation_prompt,
                **conversation.chat_template_kwargs,
            )
