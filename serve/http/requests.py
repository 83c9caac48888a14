"""Request bodies. Types are checked here; the ranges of sampling values in serve/sampling.py."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from ...ops import MAX_LOGPROBS
from ..errors import RequestError
from ..grammar import Grammar, only_one
from ..sampling import RANGES, Sampling

MAX_CHOICES_PER_REQUEST = 1024
MAX_TOOLS = 256
_OBJECT = {"type": "object"}
_UNSUPPORTED_TEMPLATING: dict[str, tuple[Any, ...]] = {
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
}


def _ranged(name: str) -> Any:
    """An optional field whose range, which Sampling checks, shows on the OpenAPI page."""
    _, least, most = RANGES[name]
    bounds: dict[str, Any] = {"minimum": least} | ({} if most == math.inf else {"maximum": most})
    return Field(None, json_schema_extra=bounds)


class Body(BaseModel):
    """Unknown fields are tolerated, and null means the default."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    # Fields of OpenAI's, vLLM's and llama-server's that would change the result, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    def check_supported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value is not None and value not in self.UNSUPPORTED[name]:
                raise RequestError(
                    f"{name} is not supported by this server; leave it out", name, "unsupported_parameter"
                )


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="End with an event that has `usage` and no choices.")
    continuous_usage_stats: bool | None = Field(None, description="Put `usage` in every event.")
    continuous_timings: bool | None = Field(None, description="Put the `timings` so far in each step's last event.")


class JsonSchema(Body):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="With json_object, as in llama-server.")

    def wanted(self) -> dict[str, Any] | None:
        """The schema that the answer must fit, if any."""
        if self.type == "json_object":
            return self.schema_ or _OBJECT
        if self.schema_ is not None:
            raise RequestError('response_format.schema needs the type "json_object"', "response_format")
        if self.type == "text":
            return None
        if self.json_schema is None:
            raise RequestError("response_format.json_schema is missing", "response_format")
        return self.json_schema.schema_


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = Field(None, description="Lark, as llguidance reads it.")


class Generation(Body):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = _UNSUPPORTED_TEMPLATING | {
        "allowed_token_ids": (),
        "audio": (),
        "bad_words": ([],),
        "cache_salt": (),
        "function_call": ("none",),
        "functions": ([],),
        "grammar": ("",),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "priority": (0,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "reasoning_effort": ("none",),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True,),
        "store": (False,),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),  # these three on /v1/completions
        "tools": ([],),
        "top_logprobs": (0,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = _ranged("n")
    best_of: int | None = Field(None, description="Only a value equal to `n`.")
    max_tokens: int | None = _ranged("max_tokens")
    max_completion_tokens: int | None = Field(None, description="Takes precedence over `max_tokens`.")
    min_tokens: int | None = _ranged("min_tokens")
    temperature: float | None = _ranged("temperature")
    top_p: float | None = _ranged("top_p")
    top_k: int | None = Field(None, description="0 and -1 switch it off.")
    min_p: float | None = _ranged("min_p")
    repetition_penalty: float | None = _ranged("repetition_penalty")
    presence_penalty: float | None = _ranged("presence_penalty")
    frequency_penalty: float | None = _ranged("frequency_penalty")
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: dict[str, Any] | None = Field(None, description="llama-server's name for structured_outputs.json.")
    guided_json: dict[str, Any] | str | None = Field(None, description="The older name of structured_outputs.json.")
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def grammar(self) -> Grammar | None:
        form, outputs = self.response_format, self.structured_outputs or StructuredOutputs.model_construct()
        forms: list[tuple[str, Callable[[Any, str], Grammar], Any]] = [
            ("response_format", Grammar.of_schema, form.wanted() if form else None),
            ("structured_outputs", Grammar.of_schema, _OBJECT if outputs.json_object else None),
            ("structured_outputs", Grammar.of_schema, outputs.json_),
            ("structured_outputs", Grammar.of_regex, outputs.regex),
            ("structured_outputs", Grammar.of_choices, outputs.choice),
            ("structured_outputs", Grammar.of_lark, outputs.grammar),
            ("json_schema", Grammar.of_schema, self.json_schema),
            ("guided_json", Grammar.of_schema, self.guided_json),
            ("guided_regex", Grammar.of_regex, self.guided_regex),
            ("guided_choice", Grammar.of_choices, self.guided_choice),
        ]
        return only_one([make(value, param) for param, make, value in forms if value is not None])

    def sampling(self, defaults: dict[str, Any], **own: Any) -> Sampling:
        self.check_supported()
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
        return Sampling(**defaults | {name: value for name, value in (fields | own).items() if value is not None})


class CompletionRequest(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool | None = None
    logprobs: int | None = _ranged("logprobs")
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


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self, index: int) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"messages[{index}] has no content", "messages")
        turn = self.model_dump(exclude_none=True)
        if self.role == "developer":  # OpenAI's newer name, which open models were not trained on
            turn["role"] = "system"
        for function in (call["function"] for call in turn.get("tool_calls", ())):
            if isinstance(arguments := function.setdefault("arguments", {}), str):
                try:
                    function["arguments"] = json.loads(arguments.strip() or "{}")
                except (ValueError, RecursionError):
                    raise RequestError(
                        f"messages[{index}] has a tool call whose arguments are not JSON", "messages"
                    ) from None
        return turn


class Function(Body):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Hold calls to the schema under tool_choice auto too.")

    @field_validator("parameters")
    @classmethod
    def _takes_an_object(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema and schema.get("type", "object") not in ("object", ["object"]):
            raise ValueError(f'its type is {schema["type"]!r:.40}; arguments have names, so it must be "object"')
        return schema


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: Function


class Templating(Body):
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = Field(None, description="By default only for a plain prompt: templates add BOS.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the chat template.")


class ChatRequest(Templating, Generation):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = Generation.UNSUPPORTED | {"echo": (False,)}

    messages: list[Message] = Field(min_length=1)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


class TokenizeRequest(Templating):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = _UNSUPPORTED_TEMPLATING

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[int] = Field(max_length=1 << 20)


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 12):
        raise RequestError(f"logit_bias has the key {key!r:.40}; its keys are token ids", "logit_bias")
    return int(key)
