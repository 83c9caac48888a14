"""llama-server's /infill, which llama.vim and llama.vscode use."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from typing_extensions import TypedDict

from ..engine.limits import SERVER_LIMITS
from ..engine.request import Request
from ..errors import RequestError, quoted
from ..results import Delta, Timings
from ..text.infill import File, infill_of
from .body import Body
from .encoding import SSE, sse
from .endpoint import Endpoint, StreamableAnswer
from .failures import Failure, error_body
from .foreign_fields import GENERATING, asks_for_nothing
from .generation import Generation, Strings, example, ranged
from .served import Models, Served

_ANSWER_ROOM = 256  # tokens. It does not follow n_predict, or a request that warms the cache would cut other text
_PLUGIN_SAMPLERS = ["top_k", "top_p", "infill"]


class Chunk(Body):
    text: str
    filename: str | None = Field(None, max_length=4096)


class InfillRequest(Generation):
    model_config = example(input_prefix="def add(a, b):\n", input_suffix="\n", n_predict=16)

    input_prefix: str
    input_suffix: str
    prompt: str | None = Field(None, description="The current line up to the cursor. It follows `input_prefix`.")
    input_extra: list[Chunk] | None = Field(None, fail_fast=True, description="Other code, the oldest first.")
    n: int | None = Field(None, ge=1, le=1)
    n_indent: int | None = ranged("n_indent")
    t_max_predict_ms: float | None = ranged("t_max_predict_ms")
    samplers: Strings | str | None = Field(None, description="With `infill`, the default temperature is 0.")
    response_fields: Strings | None = Field(None, max_length=64, description="Such as `timings/prompt_n`.")

    def sampling(self, adapter: str | None) -> dict[str, Any]:
        fields = super().sampling(adapter)
        if self.samplers == _PLUGIN_SAMPLERS:  # llama-server's infill sampler keeps only the few likeliest tokens
            fields["temperature"] = fields["temperature"] or 0
        elif not asks_for_nothing(self.samplers, GENERATING["samplers"]):
            problem = f"samplers is {quoted(self.samplers)}; give {_PLUGIN_SAMPLERS}, or leave it out"
            raise RequestError(problem, "samplers", "unsupported_parameter")
        return fields


class InfillReply(TypedDict):
    index: int
    content: str
    stop: bool
    model: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool
    stop_type: str
    stopping_word: str
    timings: dict[str, float]


def infill(models: Models, body: InfillRequest) -> "InfillAnswer":
    """Write the code between a prefix and a suffix."""
    served = models.find(body.model, "infill")
    model = served.engine.decoder
    writer, context = infill_of(model.tokenizer, "model"), model.capacity.context
    sampling = writer.sampling(body.sampling(served.adapter))
    files = [File(chunk.filename or "snippet", chunk.text) for chunk in body.input_extra or ()]
    prefix, room = body.input_prefix + (body.prompt or ""), context - min(_ANSWER_ROOM, context // 4)
    prompt, truncated = writer.fitted(prefix, body.input_suffix, files, room)
    request = served.engine.prepare([prompt], sampling, body.grammar(), limits=SERVER_LIMITS)
    return InfillAnswer(served, body, request, truncated)


class InfillAnswer(StreamableAnswer[Delta]):
    def __init__(self, served: Served, body: InfillRequest, request: Request[Delta], truncated: bool) -> None:
        super().__init__(served, request, body.stream)
        self._model, self._truncated, self._wanted = served.name, truncated, body.response_fields

    def whole(self, results: list[Delta]) -> Mapping[str, Any]:
        return self._last(results[0], results[0].text)

    def events(self, event: Delta) -> list[bytes]:
        parts = [sse({"index": 0, "content": event.text, "stop": False})] if event.text else []
        return [*parts, sse(self._last(event, ""))] if event.finish_reason else parts

    def failure(self, failure: Failure) -> bytes:
        return sse(error_body(failure))

    def _last(self, event: Delta, content: str) -> Mapping[str, Any]:
        usage, times = self.request.usage, self.request.timings or Timings()
        word = event.stop_string if event.stop_string in self.request.choices[0].sampling.stop_strings else None
        ended = event.finish_reason == "stop" and not event.stop_string
        prompt_ms = times.ttft_ms - (times.queue_ms or 0) if times.ttft_ms else 0.0
        timings = {
            "cache_n": usage.cached_tokens,
            **_rates("prompt", usage.prompt_tokens - usage.cached_tokens, prompt_ms),
            **_rates("predicted", usage.completion_tokens, (times.e2e_ms or 0.0) * usage.completion_tokens),
        }
        reply: InfillReply = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self._model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.prompt_tokens + usage.completion_tokens,  # what the context holds now
            "truncated": self._truncated,
            "stop_type": "word" if word else "eos" if ended else "limit",
            "stopping_word": word or "",
            "timings": timings,
        }
        paths = {**reply, **{f"timings/{name}": value for name, value in timings.items()}}
        return {path: paths[path] for path in self._wanted if path in paths} if self._wanted else reply


def _rates(name: str, tokens: int, ms: float) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": ms,
        f"{name}_per_token_ms": ms / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / ms if ms else 0.0,
    }


ENDPOINTS = [Endpoint("POST", "/infill", infill, InfillRequest, InfillReply, stream=SSE)]
