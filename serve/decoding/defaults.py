"""What applies where a request is silent: the values in the model's generation_config.json, and an answer's length."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models.sources.source import Source, open_source
from ..errors import RequestError
from .sampling import SamplingParams

_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]  # keywords for SamplingParams
    max_tokens: int | None

    def apply(self, given: Mapping[str, Any]) -> SamplingParams:
        """A value of None asks for the default."""
        return SamplingParams(**self.sampling | {name: value for name, value in given.items() if value is not None})

    def answer_length(self, sampling: SamplingParams, room: int) -> int:
        """The most tokens that an answer may have, when the context has `room` for that many after the prompt.

        It is more than `room` only if the request cannot do with less.
        """
        if sampling.max_tokens == 0:
            return 0
        wanted = sampling.max_tokens or self.max_tokens or sampling.default_max_tokens or room
        return max(min(wanted, room), sampling.min_tokens, 1)


def read_defaults(model: Path | Source) -> Defaults:
    fields = open_source(model).document("generation_config.json")
    sampling: dict[str, Any] = {}
    for key in filter(fields.given, _KEYS):
        value = fields.values[key]
        sampling[key] = int(value) if isinstance(value, float) and value.is_integer() else value
        try:
            SamplingParams(**{key: sampling[key]})
        except RequestError as error:
            fields.refuse(key, str(error).rpartition("; ")[2])
    if fields.given("do_sample") and not fields.flag("do_sample"):
        sampling["temperature"] = 0
    return Defaults(sampling, fields.count("max_new_tokens") if fields.given("max_new_tokens") else None)
