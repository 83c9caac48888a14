"""A Messages request, and the Conversation that it stands for."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from ...chat.conversation import THINKING_SWITCHES, Conversation
from ...chat.history import Message
from ...chat.picture_parts import base64_part, content_of, is_picture, url_part
from ...chat.tools.results import with_notes
from ...errors import RequestError, quoted
from ...grammar.grammar import Grammar, only_one
from ..body import Body
from ..encoding import Json
from ..foreign_fields import MESSAGING, Neutral
from ..generation import OneAnswer, Strings, example
from ..openai.messages import MAX_MESSAGES, MAX_TOOLS

# Claude Code's first system block is for billing. It differs in every request, so no prefix would ever be reused.
_BILLING = "x-anthropic-billing-header:"
# Anthropic runs these itself. Their types go on with a date.
_SERVER_TOOLS = ("advisor_", "code_execution_", "tool_search_tool_", "web_fetch_", "web_search_")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ContentBlock(Body):
    """`text`, `image`, `thinking`, `redacted_thinking`, `tool_use` or `tool_result`."""

    type: str
    text: str | None = None
    source: Any = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


ContentBlocks = Annotated[list[ContentBlock], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | ContentBlocks


class ClientTool(Body):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def hosted(self) -> bool:
        return (self.type or "").startswith(_SERVER_TOOLS)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessageRequest(OneAnswer):
    model_config = example(messages=[{"role": "user", "content": "Why is the sky blue?"}], max_tokens=64)

    UNSUPPORTED: ClassVar[Neutral] = MESSAGING

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: str | ContentBlocks | None = None
    stop_sequences: Strings | None = None
    tools: Annotated[list[ClientTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    thread: dict[str, Any] | None = Field(None, description="No thread is kept, so none can be continued.")
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older name of output_config.format.")

    @field_validator("messages", mode="before")
    @classmethod
    def _few_blocks(cls, given: Any) -> Any:
        contents = [turn.get("content") for turn in given if isinstance(turn, dict)] if isinstance(given, list) else []
        if (count := sum(len(content) for content in contents if isinstance(content, list))) > MAX_MESSAGES:
            raise ValueError(f"it has {count} blocks; this server takes {MAX_MESSAGES}")
        return given

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def sampling(self, adapter: str | None) -> dict[str, Any]:
        budget = self.thinking and (0 if self.thinking.type == "disabled" else self.thinking.budget_tokens)
        own = {"stop": self.stop_sequences, "thinking_token_budget": budget}
        return super().sampling(adapter) | {name: value for name, value in own.items() if value is not None}

    def grammar(self) -> Grammar | None:
        formats = {
            "output_config": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        own = [Grammar.of_schema(asked.schema_, param) for param, asked in formats.items() if asked]
        return only_one([*own, *filter(None, [super().grammar()])])

    def conversation(self) -> Conversation:
        if self.thread and self.thread.get("type") != "create":  # on this code, the SDK sends its whole history
            raise RequestError("this server keeps no thread; send the whole conversation", "thread", "thread_not_found")
        system = _text([b for b in _blocks(self.system or []) if not (b.text or "").startswith(_BILLING)], "system")
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for role, run in groupby(enumerate(self.messages), lambda each: each[1].role):  # one role's turns are one turn
            blocks = [(block, f"messages[{index}]") for index, turn in run for block in _blocks(turn.content)]
            messages += [_assistant(blocks)] if role == "assistant" else _results_and_text(role, blocks)
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"messages make {len(messages)} turns and results; give 1 to {MAX_MESSAGES}", "messages")
        choice, switch = self.tool_choice or ToolChoice(type="auto"), self.thinking and self.thinks
        switches = dict.fromkeys(THINKING_SWITCHES, True) if switch else {}
        return Conversation(
            messages,
            self._functions(choice),
            _CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}}),
            not choice.disable_parallel_tool_use,
            chat_template_kwargs=switches | (self.chat_template_kwargs or {}),
            continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            reasoning_effort="none" if switch is False else self.output_config.effort if self.output_config else None,
        )

    def _functions(self, choice: ToolChoice) -> list[dict[str, Any]]:
        """Server tools are left out, unless the answer would have to call one."""
        tools = self.tools or []
        choices = [tool for tool in tools if choice.type == "any" or (choice.type, choice.name) == ("tool", tool.name)]
        if choices and all(tool.hosted for tool in choices):
            problem = f"tool_choice demands {quoted(choices[0].type)}, and this server hosts no tools"
            raise RequestError(f"{problem}; offer a custom tool that does the job", "tool_choice")
        return [_function(tool, f"tools[{index}]") for index, tool in enumerate(tools) if not tool.hosted]


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _text(blocks: list[Any], where: str) -> str:
    texts, param = [], where.partition("[")[0]
    for block in (vars(block) if isinstance(block, ContentBlock) else block for block in blocks):
        if not isinstance(block, dict) or block.get("type") != "text":
            kind = block.get("type") if isinstance(block, dict) else block
            way_out = "send text, or a picture as an image block in a user's message"
            raise RequestError(f"{where} has a block of type {quoted(kind)}, which is not read there; {way_out}", param)
        if not isinstance(block.get("text"), str):
            raise RequestError(f"{where} has a text block with no text", param)
        texts.append(block["text"])
    return "\n".join(texts)


def _assistant(blocks: list[tuple[ContentBlock, str]]) -> Message:
    texts, thoughts, calls = [], [], []
    for block, where in blocks:
        if block.type == "tool_use":
            if block.name is None:
                raise RequestError(f"{where} has a tool_use block with no name", "messages")
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            texts.append(_text([block], where))
    fields = {"content": "\n".join(texts), "reasoning": "\n".join(thoughts), "tool_calls": calls}
    return {"role": "assistant"} | {key: value for key, value in fields.items() if value}


def _results_and_text(role: str, blocks: list[tuple[ContentBlock, str]]) -> Iterator[Message]:
    """Each result is a message of its own, and comes straight after its call."""
    own = []
    for block, where in blocks:
        if block.type == "tool_result":
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": _result(block, where)}
        else:
            own.append(_part(vars(block), where))
    if own or not blocks:
        yield {"role": role, "content": content_of(own)}


def _result(block: ContentBlock, where: str) -> str | list[str | Json]:
    content = "" if block.content is None else block.content
    if isinstance(content, str):
        return "Error: " * bool(block.is_error) + content
    given = map(_plain, content if isinstance(content, list) else [content])
    parts = [_part(each, where) for each in with_notes(list(given), keep_pictures=True)]
    if block.is_error:
        parts = [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error: ", *parts]
    return content_of(parts)


def _part(block: Any, where: str) -> str | Json:
    if not is_picture(block):
        return _text([block], where)
    match block.get("source"):
        case {"data": str(data)}:
            return base64_part(data)
        case {"url": url}:
            return url_part(url)
    return url_part(None)  # such as a file's id


def _plain(part: Any) -> Any:
    """A part of a result as a text block, if it holds only text."""
    match part:
        case {"type": "tool_reference", "tool_name": text}:  # every tool is shown from the start
            return {"type": "text", "text": text}
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return {"type": "text", "text": text}
        case {"type": "search_result", "source": str(source), "title": str(title), "content": list(blocks)}:
            return {"type": "text", "text": f"{title} ({source})\n{_text(blocks, 'messages')}"}
    return part


def _function(tool: ClientTool, where: str) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        problem = f"{where} has the type {quoted(tool.type)}, which only Anthropic's models know"
        raise RequestError(f"{problem}; give it as a custom tool, with an input_schema", "tools")
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}
