"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from typing_extensions import TypedDict

from ....device.arrays import Array
from ...engine.limits import SERVER_LIMITS
from ...engine.request import Request
from ...errors import RequestError
from ...results import Delta, Timings
from ..body import Body
from ..encoding import lazy
from ..endpoint import Answer, Endpoint
from ..foreign_fields import EMBEDDING, Neutral
from ..generation import Ints, Strings, example
from ..served import Models, Served

MAX_INPUTS = 2048

Truncation = Annotated[int | None, Field(description="Cut each input to this many tokens, or with -1 to what fits.")]


class EmbeddingRequest(Body):
    model_config = example(input=["The sky is blue."])

    UNSUPPORTED: ClassVar[Neutral] = EMBEDDING

    model: str | None = None
    input: str | Ints | Strings | Annotated[list[Ints], Field(fail_fast=True)]
    dimensions: int | None = Field(None, description="Keep the first ones, and normalise those.")
    encoding_format: Literal["float", "base64"] | None = None
    truncate_prompt_tokens: Truncation = None
    prompt_name: str | None = Field(None, description="One of the model's own prompts, such as query or document.")
    input_type: str | None = Field(None, description="Another name for prompt_name.")
    priority: int | None = None
    cache_salt: str | None = None

    def inputs(self) -> list[Any]:
        one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        if not 0 < len(batch := [self.input] if one else list(self.input)) <= MAX_INPUTS:
            raise RequestError(f"input has {len(batch)} entries; give 1 to {MAX_INPUTS}", "input")
        return batch

    def prompt(self) -> str | None:
        if self.prompt_name and self.input_type and self.prompt_name != self.input_type:
            raise RequestError("prompt_name and input_type are two names for one field; give one", "input_type")
        return self.prompt_name or self.input_type or None


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage
    timings: Timings


def create_embeddings(models: Models, body: EmbeddingRequest) -> Answer[Delta]:
    """A vector of length 1 for each input, given as text or as token ids."""
    served = models.find(body.model, "embed")
    body.check_supported()
    scheduling = {"model": served.adapter, "priority": body.priority, "cache_salt": body.cache_salt}
    options = SERVER_LIMITS, body.truncate_prompt_tokens, body.prompt()
    request = served.engine.prepare_embedding(body.inputs(), body.dimensions, scheduling, *options)
    return EmbeddingAnswer(served, body, request)


class EmbeddingAnswer(Answer[Delta]):
    def __init__(self, served: Served, body: EmbeddingRequest, request: Request[Delta]) -> None:
        super().__init__(served, request)
        self._model, self._as_base64 = served.name, body.encoding_format == "base64"

    def whole(self, results: list[Delta]) -> Mapping[str, Any]:
        tokens = self.request.usage.prompt_tokens
        return {
            "object": "list",
            "model": self._model,
            "data": lazy(self._entry(*each) for each in enumerate(self.request.embeddings())),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "timings": vars(self.request.timings),
        }

    def _entry(self, index: int, vector: Array) -> Embedding:
        written = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": written}


ENDPOINTS = [Endpoint("POST", "/v1/embeddings", create_embeddings, EmbeddingRequest, EmbeddingList, queues=True)]
