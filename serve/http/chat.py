"""/v1/chat/completions."""

from ..choice import Choice
from ..core import Core
from ..errors import RequestError, blamed_on
from ..results import Piece
from ..text import Tokenizer
from .answer import Format
from .logprobs import chat_token
from .replies import AssistantMessage, ChatChoice
from .requests import ChatRequest, Conversation

_RESERVED = {"self", "messages", "tools", "add_generation_prompt"}


def plan(core: Core, body: ChatRequest) -> tuple[list[Choice], Format]:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    sampling = body.sampling(logprobs=(body.top_logprobs or 0) if body.logprobs else None)
    return core.choices([encode(core, body)], sampling, "messages"), ChatFormat(core.tokenizer, bool(body.logprobs))


def encode(core: Core, body: Conversation) -> list[int]:
    variables = body.chat_template_kwargs or {}
    if taken := _RESERVED & variables.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    for index, message in enumerate(messages):
        if "content" not in message and message["role"] != "assistant":
            raise RequestError(f"messages[{index}] has no content", "messages")
        if message["role"] == "developer":  # OpenAI's newer name, which no open model was trained on
            message["role"] = "system"
    with blamed_on("messages"):
        text = core.template.render(
            messages, add_generation_prompt=body.add_generation_prompt is not False, **variables
        )
        return core.tokenizer.encode(text, special=False)


class ChatFormat(Format):
    ID, OBJECT, EVENT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, logprobs: bool) -> None:
        self._tokenizer, self._logprobs = tokenizer, logprobs
        self._begun: set[int] = set()

    def choice(self, piece: Piece, streamed: bool) -> ChatChoice:
        # The role travels with the first token: an event of its own would fake the time to first token.
        message: AssistantMessage = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        message["content"] = piece.text
        choice: ChatChoice = {"index": piece.index, "logprobs": None, "finish_reason": piece.finish_reason}
        if streamed:
            choice["delta"] = message
        else:
            choice["message"] = message
        if self._logprobs:
            choice["logprobs"] = {"content": [chat_token(self._tokenizer, entry) for entry in piece.logprobs]}
        return choice
