"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import Sequence

from ..choice import Choice
from ..core import Core
from ..errors import RequestError, blamed_on
from ..results import Piece
from ..text import Tokenizer
from ..tools import ToolFormat, ToolParser, spell_out
from .answer import Format
from .logprobs import chat_token
from .replies import AssistantMessage, ChatChoice
from .requests import ChatRequest, Message, Templating
from .tool_use import ToolUse, tool_calls

_RESERVED = {"self", "messages", "tools", "add_generation_prompt"}


def plan(core: Core, body: ChatRequest, tool_format: ToolFormat | None) -> tuple[list[Choice], Format]:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    sampling = body.sampling(core.defaults, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
    may_call = body.tool_choice != "none" if body.tools else body.tool_choice not in (None, "none", "auto")
    tools, grammar = ToolUse(body, tool_format) if may_call else None, body.grammar()
    if tools:
        grammar = tools.grammar(core.tokenizer, grammar)
    # A model that is shown tools which it may not call tries to all the same.
    shown = body if tools else body.model_copy(update={"tools": None})
    prompt = core.encode(render(core, body.messages, shown, tool_format), "messages", bool(body.add_special_tokens))
    choices = core.choices([prompt], sampling, "messages", grammar, tools.marks(core.tokenizer) if tools else ())
    return choices, ChatFormat(core.tokenizer, bool(body.logprobs), tools)


def render(core: Core, messages: Sequence[Message], body: Templating, tool_format: ToolFormat | None) -> str:
    variables = body.chat_template_kwargs or {}
    if taken := _RESERVED & variables.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
    turns = [message.for_template(index) for index, message in enumerate(messages)]
    tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools or ()]
    turns = spell_out(turns, tools, tool_format, core.template.tool_source if tools else core.template.source or "")
    with blamed_on("messages"):
        generating = body.add_generation_prompt is not False
        return core.template.render(turns, tools=tools, add_generation_prompt=generating, **variables)


class ChatFormat(Format):
    ID, OBJECT, EVENT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, logprobs: bool, tools: ToolUse | None) -> None:
        self._tokenizer, self._logprobs = tokenizer, logprobs
        self._parsers: dict[int, ToolParser] | None = defaultdict(tools.parser) if tools else None
        self._begun: set[int] = set()

    def choice(self, piece: Piece, streamed: bool) -> ChatChoice:
        # The role travels with the first token: an event of its own would fake the time to first token.
        message: AssistantMessage = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        message["content"] = piece.text
        choice: ChatChoice = {"index": piece.index, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._parsers is not None:
            parser = self._parsers[piece.index]
            content, deltas = parser.push(piece.text, last=piece.finish_reason is not None)
            message["content"] = content or (None if parser.calls else "")
            if deltas:
                message["tool_calls"] = tool_calls(deltas, streamed)
            if piece.finish_reason and parser.cut:  # clients run the calls of any answer but one that ends like this
                choice["finish_reason"] = "length"
            elif parser.calls and piece.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        if streamed:
            choice["delta"] = message
        else:
            choice["message"] = message
        if self._logprobs:
            choice["logprobs"] = {"content": [chat_token(self._tokenizer, entry) for entry in piece.logprobs]}
        return choice
