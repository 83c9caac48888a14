"""The request fields that the generating routes share. Types are checked here, and ranges by the engine."""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from ..decoding.sampling import MAX_BIASES, RANGES, SamplingParams
from ..errors import RequestError, quoted
from ..grammar.grammar import Grammar, only_one
from .body import Body
from .foreign_fields import GENERATING, SYNONYMS, Neutral, asks_for_nothing

# Validation stops at a list's first fault. Describing a million of them would take half a minute.
Ints = Annotated[list[int], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]

_OBJECT = {"type": "object"}
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def ranged(name: str) -> Any:
    """An optional field whose range, which SamplingParams checks, shows on the OpenAPI page."""
    _, least, most = RANGES[name]
    bounds: dict[str, Any] = {"minimum": least} | ({} if most == math.inf else {"maximum": most})
    return Field(None, json_schema_extra=bounds)


def example(**body: Any) -> ConfigDict:
    """The body that the OpenAPI page offers to send. It must work on any model."""
    return ConfigDict(json_schema_extra={"examples": [body]})


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="End with an event that has `usage` and no choices.")
    continuous_usage_stats: bool | None = Field(None, description="Put `usage` in every event.")
    continuous_timings: bool | None = Field(None, description="Put the `timings` so far in each step's last event.")


class JsonSchema(Body):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    UNSUPPORTED: ClassVar[Neutral] = {"value": ()}  # where TGI has the schema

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
    CLOSED = True  # or a constraint of an unknown kind would be dropped
    UNSUPPORTED: ClassVar[Neutral] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False, True),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = Field(None, description="Lark, as llguidance reads it, or GBNF.")


class Generation(Body):
    UNSUPPORTED: ClassVar[Neutral] = GENERATING
    OTHER_NAMES = tuple(SYNONYMS)

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = ranged("n")
    best_of: int | None = Field(None, description="Only a value equal to `n`.")
    max_tokens: int | None = ranged("max_tokens")
    max_completion_tokens: int | None = Field(None, description="Takes precedence over `max_tokens`.")
    min_tokens: int | None = ranged("min_tokens")
    temperature: float | None = ranged("temperature")
    top_p: float | None = ranged("top_p")
    top_k: int | None = Field(None, description="0 and -1 switch it off.")
    min_p: float | None = ranged("min_p")
    repetition_penalty: float | None = ranged("repetition_penalty")
    presence_penalty: float | None = ranged("presence_penalty")
    frequency_penalty: float | None = ranged("frequency_penalty")
    repeat_last_n: int | None = Field(None, description="0 switches the penalties off. They have no other window.")
    do_sample: bool | None = Field(None, description="false is greedy, as in transformers.")
    logit_bias: dict[str, float] | None = None
    seed: int | None = Field(None, description="-1 is random, as no seed is.")
    priority: int | None = Field(None, description="Lower runs sooner. The default is 0.")
    cache_salt: str | None = Field(None, description="Only requests with the same salt share cached prefixes.")
    stop: str | Strings | None = None
    stop_token_ids: Ints | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: dict[str, Any] | None = Field(None, description="llama-server's name for structured_outputs.json.")
    gbnf: str | None = Field(None, alias="grammar", description="GBNF, as in llama-server.")
    guided_json: dict[str, Any] | str | None = Field(None, description="The older name of structured_outputs.json.")
    guided_regex: str | None = None
    guided_choice: Strings | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > MAX_BIASES:
            raise ValueError(f"it has {len(given)} entries; this server takes {MAX_BIASES}")
        return None if given == [] else given  # llama-server's default

    def grammar(self) -> Grammar | None:
        asked, outputs = self.response_format, self.structured_outputs or StructuredOutputs.model_construct()
        constraints: list[tuple[str, Callable[[Any, str], Grammar], Any]] = [
            ("response_format", Grammar.of_schema, asked.wanted() if asked else None),
            ("structured_outputs", Grammar.of_schema, _OBJECT if outputs.json_object else None),
            ("structured_outputs", Grammar.of_schema, outputs.json_),
            ("structured_outputs", Grammar.of_regex, outputs.regex),
            ("structured_outputs", Grammar.of_choices, outputs.choice),
            ("structured_outputs", Grammar.of_text, outputs.grammar),
            ("grammar", Grammar.of_gbnf, self.gbnf or None),
            ("json_schema", Grammar.of_schema, self.json_schema),
            ("guided_json", Grammar.of_schema, self.guided_json),
            ("guided_regex", Grammar.of_regex, self.guided_regex),
            ("guided_choice", Grammar.of_choices, self.guided_choice),
        ]
        return only_one([make(value, param) for param, make, value in constraints if value is not None])

    def sampling(self, adapter: str | None) -> dict[str, Any]:
        """Keywords for SamplingParams."""
        self.check_supported()
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is only supported where it equals n; leave it out", "best_of")
        fields = {
            f.name: getattr(self, f.name)
            for f in dataclasses.fields(SamplingParams)
            if f.name in type(self).model_fields and f.name != "logprobs"
        }
        if self.max_completion_tokens is not None:
            if self.max_completion_tokens < 0:
                raise RequestError("max_completion_tokens cannot be negative", "max_completion_tokens")
            fields["max_tokens"] = self.max_completion_tokens
        fields["model"] = adapter
        fields["logit_bias"] = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        for other, (own, neutral) in SYNONYMS.items():
            fields[own] = _either(own, fields[own], other, getattr(self, other, None), neutral)
        if self.do_sample is False:
            fields["temperature"] = 0
        if self.repeat_last_n == 0:
            fields |= _NO_PENALTIES
        elif self._has_penalty_window(fields):
            problem = f"repeat_last_n is {self.repeat_last_n}, but penalties here have no window; leave it out"
            raise RequestError(problem, "repeat_last_n", "unsupported_parameter")
        return fields

    def _has_penalty_window(self, fields: dict[str, Any]) -> bool:
        """The model may have a penalty of its own. Even so llama-server's default, 64, asks for nothing by itself."""
        asked = any(fields[name] not in (None, none) for name, none in _NO_PENALTIES.items())
        unsure = fields["repetition_penalty"] is None and self.repeat_last_n != 64
        return self.repeat_last_n not in (None, -1) and (asked or unsure)


class OneAnswer(Generation):
    """For protocols that have no choices. They take vLLM's sampling fields too."""

    n: Literal[1] | None = None
    thinking_token_budget: int | None = ranged("thinking_token_budget")
    chat_template_kwargs: dict[str, Any] | None = None


def _either(name: str, value: Any, other_name: str, other: Any, neutral: tuple[Any, ...]) -> Any:
    """The value of a sampling parameter that may also have come under another server's name."""
    if value not in (None, []):
        if other != value and not asks_for_nothing(other, neutral):
            problem = f"{other_name} is {quoted(other)}, but {name} is {quoted(value)}; give only one of them"
            raise RequestError(problem, other_name)
        return value
    if name == "max_tokens" and other in neutral:
        return sys.maxsize
    try:
        return None if other is None else getattr(SamplingParams(**{name: other}), name)
    except RequestError as error:
        raise RequestError(str(error).replace(name, other_name, 1), other_name) from None


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 12):
        raise RequestError(f"logit_bias has the key {quoted(key)}; its keys are token ids", "logit_bias")
    return int(key)
