"""What OpenAI's two generating routes wrap around their choices.

Bodies are plain dictionaries, because one is built for every token. The types feed the OpenAPI page.
"""

import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NotRequired

from typing_extensions import TypedDict

from ...engine.request import Request
from ...results import Timings
from ..encoding import lazy, sse
from ..endpoint import Event, StreamableAnswer
from ..failures import Failure, error_body
from ..generation import Generation, StreamOptions
from ..served import Served


class PromptDetails(TypedDict):
    cached_tokens: int
    image_tokens: NotRequired[int]


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    timings: Timings


class ChoicesAnswer(StreamableAnswer[Event]):
    ID: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, served: Served, body: Generation, request: Request[Event]) -> None:
        super().__init__(served, request, body.stream)
        self._options = body.stream_options or StreamOptions.model_construct()
        self._head = {
            "id": f"{self.ID}-{uuid.uuid4().hex}",
            "object": self.CHUNK if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": served.name,
        }
        if self._options.continuous_timings:
            request.time_every_step()

    @abstractmethod
    def choice(self, event: Event, streamed: bool) -> Mapping[str, Any]:
        """Called for each event of a stream in order, or once with each whole answer."""

    def whole(self, results: list[Event]) -> Mapping[str, Any]:
        choices = lazy(self.choice(result, streamed=False) for result in results)
        return self._head | {"choices": choices, "usage": self._usage()} | self._timings()

    def events(self, event: Event) -> list[bytes]:
        options, write = self._options, partial(sse, large=self.is_large(event))
        chunk: dict[str, Any] = self._head | {"choices": [self.choice(event, streamed=True)]}
        if options.continuous_usage_stats or options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        if not self.request.finished:
            return [write(chunk | self._timings() if event.timings and options.continuous_timings else chunk)]
        chunks = [chunk, self._head | {"choices": [], "usage": self._usage()}] if options.include_usage else [chunk]
        chunks[-1] |= self._timings()
        return [*map(write, chunks), b"data: [DONE]\n\n"]

    def failure(self, failure: Failure) -> bytes:
        return sse(error_body(failure))  # no [DONE] follows, so that a cut stream never looks complete

    def _timings(self) -> dict[str, Any]:
        return {"timings": vars(self.request.timings)}

    def _usage(self) -> Usage:
        usage = self.request.usage
        details: PromptDetails = {"cached_tokens": usage.cached_tokens}
        if usage.picture_tokens:
            details["image_tokens"] = usage.picture_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": details,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
