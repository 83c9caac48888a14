"""vLLM's /v1/responses/render. vllm-router asks it for a prompt's tokens, to find the server that has their pages."""

from collections.abc import Iterator

from typing_extensions import TypedDict

from ..errors import RequestError
from .encoding import json_parts
from .endpoint import Endpoint
from .responses.items import as_messages
from .responses.request import ResponseRequest
from .served import Models
from .tokenizer import token_ids


class Rendered(TypedDict):
    token_ids: list[int]


def render_response(models: Models, body: ResponseRequest) -> Iterator[str]:
    """The token ids of the prompt that /v1/responses would make. It reads no stored response."""
    served = models.find(body.model, "chat")
    body.check_supported()
    if body.previous_response_id is not None:
        raise RequestError("previous_response_id is not read here; send the whole input", "previous_response_id")
    messages = as_messages(body.items(), lambda id: None)
    text = served.render(body.conversation(messages, body.toolbox(messages)))
    return json_parts({"token_ids": token_ids(served.engine.model.tokenizer, text, "input", special=False)})


ENDPOINTS = [Endpoint("POST", "/v1/responses/render", render_response, ResponseRequest, Rendered)]
