"""OpenAI's /v1/chat/completions."""

from typing import ClassVar, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from ....ops import MAX_LOGPROBS
from ...chat import events
from ...chat.events import ChatDelta
from ...engine.request import Request
from ...errors import RequestError
from ..encoding import SSE, lazy
from ..endpoint import Answer, Endpoint
from ..foreign_fields import CHATTING, Neutral
from ..generation import Generation, example, ranged
from ..served import Models, Served
from .logprobs import ChatToken, chat_token
from .messages import AllowedTools, Messages, Templating, Tool
from .replies import ChoicesAnswer, Envelope


class ChatRequest(Templating, Generation):
    model_config = example(
        messages=[{"role": "user", "content": "Why is the sky blue?"}], max_tokens=64, temperature=0.7
    )

    UNSUPPORTED: ClassVar[Neutral] = CHATTING

    messages: Messages
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: int | None = ranged("thinking_token_budget")
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """In a stream, only a call's first event has its id, type and name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str  # the same, under its other name
    tool_calls: list[ToolCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[AssistantMessage]  # in a whole response
    delta: NotRequired[AssistantMessage]  # in a stream
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


def create_chat_completion(models: Models, body: ChatRequest) -> Answer[ChatDelta]:
    """Write the next message of a conversation."""
    served = models.find(body.model, "chat")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    sampling = body.sampling(served.adapter) | {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    tool_use = body.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True)
    conversation = body.conversation(body.messages, **tool_use)
    request = served.prepare_chat(conversation, sampling, body.grammar())
    return ChatAnswer(served, body, request)


class ChatAnswer(ChoicesAnswer[ChatDelta]):
    ID, OBJECT, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, body: ChatRequest, request: Request[ChatDelta]) -> None:
        super().__init__(served, body, request)
        self._tokenizer, self._logprobs = served.engine.model.tokenizer, bool(body.logprobs)
        self._has_called: dict[int, bool] = {}  # for each choice that has begun

    def choice(self, event: ChatDelta, streamed: bool) -> ChatChoice:
        # The role travels with the first token: an event of its own would fake the time to first token.
        message: AssistantMessage = {} if event.index in self._has_called else {"role": "assistant"}
        called = self._has_called[event.index] = self._has_called.get(event.index) or bool(event.tool_calls)
        message["content"] = event.text or (None if called else "")
        if event.reasoning:
            message["reasoning"] = message["reasoning_content"] = event.reasoning
            if streamed and not event.text:  # some clients take any content for the end of the reasoning
                del message["content"]
        if event.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in event.tool_calls]
        choice: ChatChoice = {"index": event.index, "logprobs": None, "finish_reason": event.finish_reason}
        if streamed:
            choice["delta"] = message
        else:
            choice["message"] = message
        if self._logprobs:
            content = (chat_token(self._tokenizer, entry) for entry in event.logprobs)
            choice["logprobs"] = {"content": list(content) if streamed else lazy(content)}
        return choice


def _tool_call(call: events.ToolCall, streamed: bool) -> ToolCall:
    written: ToolCall = {"function": {"arguments": call.arguments}}
    if call.id is not None and call.name is not None:
        written["id"], written["type"], written["function"]["name"] = call.id, "function", call.name
    if streamed:
        written["index"] = call.index
    return written


ENDPOINTS = [Endpoint("POST", "/v1/chat/completions", create_chat_completion, ChatRequest, ChatCompletion, stream=SSE)]
