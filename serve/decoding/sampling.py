"""A request's sampling parameters, and their limits."""

import hashlib
import math
import secrets
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from ...ops import MAX_LOGPROBS
from ..errors import RequestError, quoted

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_BIASES = 1024
MAX_SALT_LENGTH = 4096

# name: (whole numbers only, least, most)
RANGES: dict[str, tuple[bool, float, float]] = {
    "n": (True, 1, MAX_CHOICES),
    "max_tokens": (True, 0, math.inf),
    "default_max_tokens": (True, 1, math.inf),
    "thinking_token_budget": (True, 0, math.inf),
    "min_tokens": (True, 0, math.inf),
    "n_indent": (True, 0, math.inf),
    "t_max_predict_ms": (False, -1, math.inf),
    "temperature": (False, 0, 1000),
    "top_p": (False, 0, 1),
    "top_k": (True, -1, math.inf),
    "min_p": (False, 0, 1),
    "repetition_penalty": (False, 0.01, 100),
    "presence_penalty": (False, -2, 2),
    "frequency_penalty": (False, -2, 2),
    "seed": (True, -(2**63), 2**64 - 1),
    "priority": (True, -(2**63), 2**63 - 1),
    "logprobs": (True, 0, MAX_LOGPROBS),
    "prompt_logprobs": (True, 0, MAX_LOGPROBS),
}
_OPTIONAL = ("max_tokens", "default_max_tokens", "thinking_token_budget", "seed", "logprobs", "prompt_logprobs")


@dataclass(frozen=True)
class SamplingParams:
    n: int = 1
    max_tokens: int | None = None  # defaults.py decides the length where this is None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # -1 also means random, as in llama.cpp and vLLM
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    n_indent: int = 0  # the answer ends at a line that is indented less
    t_max_predict_ms: float = 0  # if positive, it ends at the first line break this long after its first token
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    prompt_logprobs: int | None = None
    model: str | None = None  # the name of a LoRA adapter
    priority: int = 0  # lower runs sooner
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    thinking_token_budget: int | None = None  # a chat answer's reasoning is closed after this many tokens
    default_max_tokens: int | None = None  # a route's or a command's own default, which the model's overrules

    def __post_init__(self) -> None:
        for name, limits in RANGES.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                _check_number(name, getattr(self, name), *limits)
        for name in ("ignore_eos", "skip_special_tokens"):
            if not isinstance(value := getattr(self, name), Hashable) or value not in (True, False):
                raise RequestError(f"{name} is {quoted(value)}; it must be true or false", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}, above max_tokens {self.max_tokens}", "min_tokens")
        _check_count("stop", self.stop_strings, MAX_STOPS, Sequence)
        _check_count("stop_token_ids", self.stop_token_ids, MAX_STOPS, Sequence)
        _check_count("logit_bias", self.logit_bias, MAX_BIASES, Mapping)
        if not all(isinstance(string, str) and len(string) <= MAX_STOP_LENGTH for string in self.stop_strings):
            raise RequestError(f"each stop must be a string of at most {MAX_STOP_LENGTH} characters", "stop")
        if self.cache_salt is not None and not (
            isinstance(self.cache_salt, str) and 0 < len(self.cache_salt) <= MAX_SALT_LENGTH
        ):
            raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters", "cache_salt")
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, False, -100, 100)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    def random_key(self, index: int) -> int:
        """Seeds the choice with this index. It ignores which prompt of a batch that is, so a prompt gets the same
        answers alone."""
        seed = secrets.randbits(64) if self.seed in (None, -1) else self.seed
        return int.from_bytes(hashlib.blake2b(f"{seed} {index % self.n}".encode(), digest_size=8).digest(), "little")


def _check_number(name: str, value: Any, whole: bool, least: float, most: float) -> None:
    number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (number and least <= value <= most):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise RequestError(f"{name} is {quoted(value)}; it must be a {'whole ' if whole else ''}number {span}", name)


def _check_count(name: str, values: Any, most: int, kind: Any) -> None:
    if not isinstance(values, kind):
        raise RequestError(f"{name} is {quoted(values)}; it must be a {kind.__name__.lower()}", name)
    if len(values) > most:
        raise RequestError(f"{name} has {len(values)} entries; this server takes {most}", name)
