"""Request bodies. Types are checked here; the ranges of sampling values in serve/sampling.py."""

import dataclasses
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..errors import RequestError
from ..sampling import Sampling

MAX_CHOICES_PER_REQUEST = 1024


class Body(BaseModel):
    """Unknown fields are tolerated, and null means the default."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="End with an event that has `usage` and no choices.")
    continuous_usage_stats: bool | None = Field(None, description="Put `usage` in every event.")


class Generation(Body):
    # Fields of OpenAI's and vLLM's that would change the answer, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "allowed_token_ids": (),
        "audio": (),
        "bad_words": ([],),
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "reasoning_effort": ("none",),
        "response_format": ({"type": "text"},),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "store": (False,),
        "suffix": ("",),
        "tools": ([],),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = Field(None, description="Only a value equal to `n`.")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, description="Takes precedence over `max_tokens`.")
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, description="0 and -1 switch it off.")
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    def sampling(self, **own: Any) -> Sampling:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value is not None and value not in self.UNSUPPORTED[name]:
                raise RequestError(
                    f"{name} is not supported by this server; leave it out", name, "unsupported_parameter"
                )
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is only supported where it equals n; leave it out", "best_of")
        fields = {
            f.name: getattr(self, f.name) for f in dataclasses.fields(Sampling) if f.name in Generation.model_fields
        }
        if self.max_completion_tokens is not None:
            if self.max_completion_tokens < 0:
                raise RequestError("max_completion_tokens cannot be negative", "max_completion_tokens")
            fields["max_tokens"] = self.max_completion_tokens
        fields["logit_bias"] = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        return Sampling(**{name: value for name, value in (fields | own).items() if value is not None})


class CompletionRequest(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool | None = None
    logprobs: int | None = None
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


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | list[TextPart] | None = None


class Conversation(Body):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the chat template.")


class ChatRequest(Conversation, Generation):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = Generation.UNSUPPORTED | {
        "continue_final_message": (False,),
        "echo": (False,),
    }

    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 12):
        raise RequestError(f"logit_bias has the key {key!r:.40}; its keys are token ids", "logit_bias")
    return int(key)
