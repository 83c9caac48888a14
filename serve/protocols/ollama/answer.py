"""Writes an answer as one object, or as a stream with an object on each line. And Ollama's errors."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from typing_extensions import TypedDict

from ...chat.events import ChatDelta
from ...chat.messages import decoded_arguments
from ...engine.request import Request
from ...results import Delta, Timings
from ..blocks import Blocks
from ..encoding import Json, json_parts, lazy
from ..endpoint import Event, StreamableAnswer
from ..failures import ErrorShape, Failure
from ..openai.logprobs import chat_token
from ..served import Served
from .context import AFTER_PICTURES, packed
from .request import GeneratingRequest, OllamaGenerateRequest

NDJSON = "application/x-ndjson"


class OllamaError(TypedDict):
    error: str


ERRORS = ErrorShape(lambda failure: {"error": failure.message}, OllamaError)


def heading(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}


def figures(request: Request[Delta]) -> Json:
    """Durations are in nanoseconds. The first token ends the prompt's time, and begins the answer's."""
    timings, usage = request.timings or Timings(), request.usage
    first, rest = timings.ttft_ms or 0, (timings.e2e_ms or 0) * max(usage.completion_tokens - 1, 0)
    prompt = max(first - (timings.queue_ms or 0), 0)
    spans = {"total": first + rest, "load": timings.load_ms, "prompt_eval": prompt, "eval": rest}
    durations = {f"{name}_duration": round(ms * 1e6) for name, ms in spans.items()}
    counts = {"prompt_eval_count": usage.prompt_tokens, "eval_count": usage.completion_tokens}
    return {**durations, **counts, "timings": vars(timings)}


class _Answer(StreamableAnswer[Event]):
    NOTHING: ClassVar[Json]  # the part of a line that adds nothing to the answer

    def __init__(self, served: Served, body: GeneratingRequest, request: Request[Event]) -> None:
        super().__init__(served, request, body.stream is not False)
        self._model, self._tokenizer = body.model or served.name, served.engine.model.tokenizer

    @abstractmethod
    def said(self, event: Event) -> Json:
        """What an event adds to the answer. It is called once for each."""

    def ending(self, last: Event) -> Json:
        reason = "length" if last.finish_reason == "length" else "stop"
        return {"done": True, "done_reason": reason} | figures(self.request)

    def whole(self, results: list[Event]) -> Mapping[str, Any]:
        return heading(self._model) | self._part(results[0]) | self.ending(results[0])

    def events(self, event: Event) -> list[bytes]:
        """The last line has no text, because some clients read none from it."""
        lines = [] if (part := self._part(event)) == self.NOTHING else [self._line(part | {"done": False})]
        return [*lines, self._line(self.NOTHING | self.ending(event))] if event.finish_reason else lines

    def keep_alive(self) -> bytes:
        """Clients parse every line, even a blank one."""
        return self._line(self.NOTHING | {"done": False})

    def failure(self, failure: Failure) -> bytes:
        return _encoded(ERRORS.write(failure))

    def _part(self, event: Event) -> Json:
        tokens = lazy(chat_token(self._tokenizer, entry) for entry in event.logprobs)
        return self.said(event) | ({"logprobs": tokens} if event.logprobs else {})

    def _line(self, fields: Json) -> bytes:
        return _encoded(heading(self._model) | fields)


class ChatAnswer(_Answer[ChatDelta]):
    NOTHING: ClassVar[Json] = {"message": {"role": "assistant", "content": ""}}

    def __init__(self, served: Served, body: GeneratingRequest, request: Request[ChatDelta]) -> None:
        super().__init__(served, body, request)
        self._blocks, self._calls = Blocks(), 0

    def said(self, event: ChatDelta) -> Json:
        """A call is sent whole. One that the token limit cut short is left out, since clients run all that they get."""
        message: Json = {"role": "assistant", "content": event.text} | _thinking(event)
        for edge, block in self._blocks.take(event):
            if edge == "close" and block.kind == "call" and not block.cut:
                function = {"index": self._calls, "name": block.name, "arguments": decoded_arguments(block.text)}
                message.setdefault("tool_calls", []).append({"id": block.call_id, "function": function})
                self._calls += 1
        return {"message": message}


class GenerateAnswer(_Answer[Delta]):
    NOTHING: ClassVar[Json] = {"response": ""}

    def __init__(
        self, served: Served, body: OllamaGenerateRequest, request: Request[Delta], texts: Sequence[str]
    ) -> None:
        """`texts` are the conversation so far, if the prompt is one."""
        super().__init__(served, body, request)
        self._texts, self._has_pictures = texts, bool(body.images)
        self._parts: list[str] = []

    def said(self, event: Delta) -> Json:
        self._parts.append(event.text)
        return {"response": event.text} | _thinking(event)

    def ending(self, last: Delta) -> Json:
        if not self._texts:
            return super().ending(last)
        context = AFTER_PICTURES if self._has_pictures else packed([*self._texts, "".join(self._parts)])
        return super().ending(last) | {"context": context}

    def is_large(self, event: Delta) -> bool:
        return bool(self._texts and event.finish_reason)


def _thinking(event: Delta) -> Json:
    return {"thinking": event.reasoning} if event.reasoning else {}


def _encoded(line: Mapping[str, Any]) -> bytes:
    return "".join([*json_parts(line), "\n"]).encode()
