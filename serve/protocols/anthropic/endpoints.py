"""Creates a message, and counts a prompt's tokens."""

from typing_extensions import TypedDict

from ..encoding import SSE
from ..endpoint import Endpoint
from ..failures import ErrorShape
from ..served import Models
from ..tokenizer import token_ids
from .answer import MessageAnswer, error_body
from .request import MessageRequest


class TokenCount(TypedDict):
    input_tokens: int


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: str
    error: AnthropicErrorDetail


def create_message(models: Models, body: MessageRequest) -> MessageAnswer:
    """Write the next message, or go on with the assistant's last one."""
    served = models.find(body.model, "chat")
    sampling = body.sampling(served.adapter)
    request = served.prepare_chat(body.conversation(), sampling, body.grammar())
    return MessageAnswer(served, body, request)


def count_tokens(models: Models, body: MessageRequest) -> TokenCount:
    """The length of the prompt that /v1/messages would make, even if it is longer than the context."""
    served = models.find(body.model, "chat")
    body.check_supported()
    text = served.render(body.conversation())
    return {"input_tokens": len(token_ids(served.engine.model.tokenizer, text, "messages", special=False))}


_ERRORS = ErrorShape(error_body, AnthropicError)
ENDPOINTS = [
    Endpoint("POST", "/v1/messages", create_message, MessageRequest, stream=SSE, errors=_ERRORS),
    Endpoint("POST", "/v1/messages/count_tokens", count_tokens, MessageRequest, TokenCount, errors=_ERRORS),
]
