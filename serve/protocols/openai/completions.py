"""OpenAI's /v1/completions."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from ...engine.limits import SERVER_LIMITS
from ...engine.request import Request
from ...errors import RequestError
from ...results import Delta, Logprob
from ...text.infill import infill_of
from ..encoding import SSE
from ..endpoint import Answer, Endpoint
from ..generation import Generation, Ints, Strings, example, ranged
from ..served import Models, Served
from .logprobs import finite, token_text, top_by_text
from .replies import ChoicesAnswer, Envelope

MAX_CHOICES_PER_REQUEST = 1024
_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(Generation):
    model_config = example(prompt="The sky is", max_tokens=16, temperature=0.7)

    prompt: str | Ints | Strings | Annotated[list[Ints], Field(fail_fast=True)]
    suffix: str | None = Field(None, description="The text after the answer, for a model that fills in the middle.")
    echo: bool | None = None
    logprobs: int | None = ranged("logprobs")
    add_special_tokens: bool | None = Field(None, description="Add BOS to a text prompt, as the tokenizer would.")

    def prompts(self) -> list[Any]:
        if self.prompt == []:
            raise RequestError("prompt is an empty list; give at least one prompt", "prompt")
        batch = [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt
        if (count := len(batch) * (self.n or 1)) > MAX_CHOICES_PER_REQUEST and len(batch) > 1:
            raise RequestError(
                f"prompt and n make {count} choices; this server takes {MAX_CHOICES_PER_REQUEST}", "prompt"
            )
        return list(batch)

    def check_suffix(self) -> None:
        if len(prompts := self.prompts()) > 1 or not isinstance(prompts[0], str):
            raise RequestError("suffix goes with one prompt, given as text", "suffix")
        for name, refused in ("echo", True), ("add_special_tokens", False):
            if getattr(self, name) is refused:
                raise RequestError(f"{name} cannot be combined with suffix; leave it out", name)


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class Completion(Envelope):
    choices: list[CompletionChoice]


def create_completion(models: Models, body: CompletionRequest) -> Answer[Delta]:
    """Continue one prompt or a batch, given as text or as token ids."""
    served = models.find(body.model, "generate")
    logprobs = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    sampling = body.sampling(served.adapter) | logprobs | {"default_max_tokens": _DEFAULT_MAX_TOKENS}
    prompts, special, model = body.prompts(), body.add_special_tokens is not False, served.engine.decoder
    if body.suffix:
        body.check_suffix()
        infill = infill_of(model.tokenizer, "suffix")
        prompts, sampling = [infill.prompt(prompts[0], body.suffix, model.capacity.context)], infill.sampling(sampling)
    request = served.engine.prepare(prompts, sampling, body.grammar(), special, SERVER_LIMITS)
    return CompletionAnswer(served, body, request)


class CompletionAnswer(ChoicesAnswer[Delta]):
    ID, OBJECT, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: Served, body: CompletionRequest, request: Request[Delta]) -> None:
        super().__init__(served, body, request)
        self._tokenizer, self._sampling = served.engine.model.tokenizer, request.choices[0].sampling
        self._echoed = body.prompts() if body.echo else ()
        self._offsets: dict[int, int] = {}  # for each choice that has begun: where its next token's text starts

    def is_large(self, event: Delta) -> bool:
        return bool(self._echoed) and event.index not in self._offsets

    def choice(self, event: Delta, streamed: bool) -> CompletionChoice:
        text, first = event.text, event.index not in self._offsets
        logprobs: CompletionLogprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._offsets.setdefault(event.index, 0)
        if first and self._echoed:
            given = self._echoed[event.index // self._sampling.n]
            echo = given if isinstance(given, str) else self._tokenizer.decode(given, skip_special=False)
            text = echo + text
            if self._sampling.logprobs is not None:
                self._add_prompt(logprobs, event, echo)
            self._offsets[event.index] = len(echo)
        for entry in event.logprobs:
            self._add(logprobs, entry.token, entry, self._offsets[event.index])
            if not (self._sampling.skip_special_tokens and entry.token in self._tokenizer.special_ids):
                self._offsets[event.index] += _characters(self._tokenizer.token_bytes(entry.token))
        shown = None if self._sampling.logprobs is None else logprobs
        return {"index": event.index, "text": text, "logprobs": shown, "finish_reason": event.finish_reason}

    def _add_prompt(self, logprobs: CompletionLogprobs, event: Delta, echo: str) -> None:
        text, at, offset = echo.encode(), 0, 0
        for token, entry in zip(self.request.prompt_of(event.index), [None, *event.prompt_logprobs], strict=False):
            self._add(logprobs, token, entry, offset)
            # The tokenizer may have added what the text does not hold: BOS, or a leading space.
            data = self._tokenizer.token_bytes(token)
            data = next(each for each in (data, data.removeprefix(b" "), b"") if text.startswith(each, at))
            at, offset = at + len(data), offset + _characters(data)

    def _add(self, logprobs: CompletionLogprobs, token: int, entry: Logprob | None, offset: int) -> None:
        logprobs["tokens"].append(token_text(self._tokenizer, token))
        logprobs["token_logprobs"].append(finite(entry.logprob) if entry else None)
        logprobs["top_logprobs"].append(top_by_text(self._tokenizer, entry) if entry else None)
        logprobs["text_offset"].append(offset)


def _characters(data: bytes) -> int:
    """How many UTF-8 characters begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


ENDPOINTS = [Endpoint("POST", "/v1/completions", create_completion, CompletionRequest, Completion, stream=SSE)]
