"""Structured output. llguidance says which tokens may come next, and the sampler gets that as a bit mask."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .errors import EngineError, RequestError
from .text import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_SCHEMA_DEPTH = 56

# One space after commas and colons and no other: given free whitespace, a small model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)  # verbose ones quote the answer so far, and would put it in the log


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the request's field, for errors

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any] | str, param: str) -> Self:
        return cls(f"start: {json_rule(schema, param)}", param)

    @classmethod
    def of_regex(cls, regex: str, param: str) -> Self:
        try:
            [compiled] = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
        except (UnicodeError, TypeError):
            raise RequestError(f"{param} is not a regular expression in valid Unicode", param) from None
        return cls(compiled["lark_grammar"], param)

    @classmethod
    def of_choices(cls, choices: Sequence[str], param: str) -> Self:
        if isinstance(choices, str) or not choices or not all(isinstance(choice, str) for choice in choices):
            raise RequestError(f"{param} must list at least one string", param)
        return cls("start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices)), param)


def only_one(grammars: Sequence[Grammar]) -> Grammar | None:
    if len(grammars) > 1:
        first, second = grammars[:2]
        raise RequestError(f"{first.param} and {second.param} each set the answer's form; give one", second.param)
    return grammars[0] if grammars else None


def literal(text: str) -> str:
    return json.dumps(text)


def json_rule(schema: Mapping[str, Any] | str, param: str) -> str:
    """The body of a Lark rule for the JSON that a schema allows."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if _depth(parsed) > MAX_SCHEMA_DEPTH:
            raise ValueError(f"it nests deeper than this server's limit of {MAX_SCHEMA_DEPTH} levels")
        return "%json " + json.dumps({**parsed, "x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not a usable JSON schema: {error}", param) from None


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


class Guide:
    """Follows one answer through its grammar. `mask` has a bit for each token that may come next."""

    def __init__(self, matcher: LLMatcher, mask: bytes) -> None:
        self._matcher, self.mask = matcher, mask

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self.mask)

    def advance(self, token: int) -> bool:
        """Take a token, and say whether the answer is now complete."""
        if self._matcher.consume_token(token) and not self._matcher.is_stopped():
            self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise EngineError(f"the grammar could not be followed ({self._matcher.stop_reason()}); simplify it")
        return self._matcher.is_stopped()


class Guides:
    """Compiles grammars for one model, on the caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._trie: LLTokenizer | None = None  # built on first use: it takes a while, and many servers never need it
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> Guide:
        param = grammar.param
        if len(grammar.lark) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"{param} has {len(grammar.lark)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}", param
            )
        try:
            matcher = LLMatcher(self._tokens(), LLMatcher.grammar_from_lark(grammar.lark), log_level=0, limits=_LIMITS)
        except ValueError as error:
            raise RequestError(f"{param} cannot be enforced: {error}", param) from None
        mask = matcher.compute_bitmask()
        if matcher.is_error():  # it does not raise, and would allow only the end of the text
            reason = " ".join(matcher.get_error().split())[:300]
            raise RequestError(f"{param} cannot be enforced: {reason}", param)
        return Guide(matcher, mask)

    def _tokens(self) -> LLTokenizer:
        with self._lock:
            if self._trie is None:
                ends = sorted(token for token in self._tokenizer.stop_ids if token < self._vocab)
                if not ends:
                    raise ValueError("this model names no end-of-text token")
                self._trie = LLTokenizer(self._tokenizer.json, max(self._vocab, self._tokenizer.size), ends)
            return self._trie
