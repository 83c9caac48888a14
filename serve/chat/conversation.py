"""The one path from a conversation to a prompt, which Python callers, the commands and every protocol share."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...models.vision.picture import Picture
from ...models.vision.vision import Vision
from ..errors import RequestError, blamed_on, quoted
from ..grammar.grammar import Grammar
from ..text.chat_text import ChatText
from ..text.tokenizer import Tokenizer
from .events import ChatReader
from .history import REASONING_KEYS, Message
from .messages import normalised
from .pictures import Album, PictureStyle
from .probes import with_own_spacing
from .prompter import Prompter
from .reasoning.channels import EFFORTS, channel_grammar, plan_channels
from .reasoning.splitter import Reasoning
from .reasoning.tags import detect_tags, plan_tags
from .reasoning.wrapped import plan_wrapped, wraps_answers
from .template import ChatTemplate
from .tools.formats import TOOL_FORMATS, Syntax, detect_format
from .tools.tool import Tool, read_tools
from .tools.use import ToolUse

THINKING_SWITCHES = ("enable_thinking", "thinking")  # each template reads one of these
_CONTINUE_HERE = "5190CONTINUE7342"
_OWN_MARK = re.compile("think|thought|cite|tool.?(call|sep)", re.IGNORECASE)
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
    continue_final_message: bool = False  # the answer goes on from the end of the last message
    reasoning_effort: str | None = None  # "none" switches thinking off
    scope: Hashable = None  # a picture is checked once in each, so its time tells nothing of another's pictures

    def __post_init__(self) -> None:
        for name in ("parallel_tool_calls", "add_generation_prompt", "add_special_tokens", "continue_final_message"):
            if not isinstance(value := getattr(self, name), bool):
                raise RequestError(f"{name} is {quoted(value)}; it must be true or false", name)
        if not isinstance(self.reasoning_effort, str | None):
            problem = f"reasoning_effort is {quoted(self.reasoning_effort)}"
            raise RequestError(f'{problem}; give a word such as "none", "low" or "high"', "reasoning_effort")
        variables, name = self.chat_template_kwargs, "chat_template_kwargs"
        if not (isinstance(variables, Mapping) and all(isinstance(key, str) for key in variables)):
            raise RequestError(f"{name} is {quoted(variables)}; it must map names to values", name)
        if taken := _RESERVED & variables.keys():
            raise RequestError(f"{name} cannot set {min(taken)}", name)


@dataclass(frozen=True)
class ChatPlan:
    """How to generate a conversation's next message."""

    prompt: ChatText
    grammar: Grammar | None
    kept_tokens: Collection[int]  # special tokens that must stay in the text, for the reader
    reader: ChatReader
    reasoning: Reasoning | None
    pictures: list[Picture]  # in the order of their layouts in the prompt


class Chat:
    """A model's way of chatting: its template, and how it marks its tool calls and its reasoning."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, tool_format: str | None, vision: Vision | None = None
    ) -> None:
        self.template, self._tokenizer, self._style = template, tokenizer, PictureStyle(template, vision)
        self._format = TOOL_FORMATS[tool_format] if tool_format else detect_format(template.tool_source)
        self._channels, tags = self._format.syntax is Syntax.CHANNELS, detect_tags(template.source or "")
        self._tags = tags and with_own_spacing(tags, template)
        self._prompter = Prompter(template, self._format)
        # What a model writes inside its own turn. Channels' marks never reach a client, and can begin another's turn.
        call_marks = [] if self._channels else [*self._format.marks, *self._format.inner_marks]
        marks = [*call_marks, *((tags.opener, tags.closer) if tags else ())]
        self._own_marks = [text for text in template.controls.ids if text in marks or _OWN_MARK.search(text)]
        if tags and tags.switch in self._own_marks:
            self._own_marks.remove(tags.switch)

    @property
    def abilities(self) -> set[str]:
        if self.template.problem:
            return set()
        has = {"chat": True, "tools": "tools" in self.template.tool_source, "think": self._tags or self._channels}
        has["vision"] = not self._style.problem
        return {name for name, able in has.items() if able}

    def render(self, conversation: Conversation) -> ChatText:
        """The prompt's text. With `tool_choice` "none" it has no tools: a model that sees them tries to call them."""
        tools = read_tools(conversation.tools)
        return self._render(conversation, tools if conversation.tool_choice != "none" else [])[0]

    def plan(self, conversation: Conversation, grammar: Grammar | None) -> ChatPlan:
        choice, tools, tokenizer = conversation.tool_choice, read_tools(conversation.tools), self._tokenizer
        use = None
        if choice != "none" and (tools or choice != "auto"):
            use = ToolUse(tools, choice, conversation.parallel_tool_calls, self._format)
        if conversation.continue_final_message and (grammar or (use and use.forced)):
            param = grammar.param if grammar else "tool_choice"
            raise RequestError(f"{param} constrains a whole answer, so it cannot continue a message", param)
        constrained = grammar is not None
        if use and not (self._channels and conversation.continue_final_message):  # a final message has no calls
            grammar = use.grammar(tokenizer, grammar)
        elif grammar and self._channels:
            grammar = channel_grammar(tokenizer, {}, grammar, False, grammar.param)
        prompt, begun, pictures = self._render(conversation, tools if use else [])
        reasoning: Reasoning | None
        if self._channels:
            reasoning = plan_channels(prompt.removesuffix(begun or ""), calls=use is not None)
        else:
            call = (self._format.opener, self._format.closer) if use and self._format.closer else None
            reasoning, grammar = plan_tags(self._tags, prompt, begun, grammar, tokenizer, call)
            if wraps_answers(self.template.source or "") and not constrained:  # a constraint decides the whole answer
                switched_on = any(map(self._variables(conversation).get, THINKING_SWITCHES))
                reasoning = plan_wrapped(reasoning, switched_on and wraps_answers(prompt), begun)
        marks = [*(use.marks if use else ()), *(reasoning.marks if reasoning else ())]
        kept = [token for token in map(tokenizer.token_id, marks) if token is not None]
        return ChatPlan(prompt, grammar, kept, ChatReader(use.parser if use else None), reasoning, pictures)

    def _render(self, conversation: Conversation, tools: Sequence[Tool]) -> tuple[ChatText, str | None, list[Picture]]:
        """The prompt, the text of the message that it leaves open, and its pictures."""
        generating = conversation.add_generation_prompt and not conversation.continue_final_message
        variables = self._variables(conversation) | {"add_generation_prompt": generating}
        album = Album(self._style, conversation.scope)
        with blamed_on("messages"):
            try:
                messages = list(map(self._with_reasoning, normalised(conversation.messages, album)))
                begun = _leave_open(messages, album) if conversation.continue_final_message else None
                messages = list(map(self._with_own_marks, messages))
                prompt, pictures = album.laid_out(self._prompter.write(messages, tools, variables, album))
            except TypeError as error:  # only a Python caller can send such values
                raise RequestError(f"tools and tool calls must be JSON values: {error}", "messages") from None
        opener, text_head = self._format.opener, self._format.text_head
        if text_head and prompt.endswith(opener):  # it is left to the model if it may call
            prompt = prompt.ending_at(len(prompt) - len(opener)) if tools else prompt.ending_at(len(prompt), text_head)
        if begun is not None and _CONTINUE_HERE not in prompt:
            raise RequestError("the chat template changes the last message, so it cannot be continued", "messages")
        return prompt if begun is None else prompt.ending_at(prompt.rindex(_CONTINUE_HERE)), begun, pictures

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """For the effort, most templates have only a switch, under one of two names."""
        variables: dict[str, Any] = {}
        if (effort := conversation.reasoning_effort) is not None:
            variables = dict.fromkeys(THINKING_SWITCHES, effort != "none")
            variables["reasoning_effort"] = EFFORTS.get(effort, effort) if self._channels else effort
        return variables | dict(conversation.chat_template_kwargs)

    def _with_reasoning(self, message: Message) -> Message:
        if not (self._tags and self._tags.inline and "reasoning" in message):
            return message
        thought = self._tags.opener + message["reasoning"] + self._tags.closer
        return message | {"content": thought + message.get("content", "")}

    def _with_own_marks(self, message: Message) -> Message:
        """The marks of calls and thinking go back as the tokens that the model wrote. The marks of a turn never do."""
        keys = [key for key in ("content", *REASONING_KEYS) if key in message and message["role"] == "assistant"]
        return message | {key: self.template.controls.sign(message[key], self._own_marks) for key in keys}


def _leave_open(messages: list[Message], album: Album) -> str:
    """Marks where the last message ends, and returns its text."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or album.has_picture(last):
        raise RequestError(
            "only an assistant's last message with no tool calls or pictures can be continued", "messages"
        )
    messages[-1] = last | {"content": last["content"] + _CONTINUE_HERE}
    return str(last["content"])
