"""Structured output. llguidance says which tokens may come next, and the sampler gets that as a bit mask."""

import json
import math
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from .errors import RequestError
from .text import Tokenizer

if TYPE_CHECKING:  # an engine that is given no grammar runs without the library
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_SCHEMA_DEPTH = 56

# One space after commas and colons and no other: given free whitespace, a small model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance reads a schema's numbers as doubles, and an integer's bounds must then fit int64.
_EXACT, _WIDEST = 2**53, 2**63 - 1
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the request's field, for errors
    verbatim: bool = False  # the request wrote this Lark, so line numbers mean something to its sender

    @classmethod
    def of_lark(cls, lark: str, param: str) -> Self:
        return cls(lark, param, verbatim=True)

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any] | str, param: str) -> Self:
        return cls(f"start: {json_rule(schema, param)}", param)

    @classmethod
    def of_regex(cls, regex: str, param: str) -> Self:
        from llguidance import LLMatcher

        try:
            [compiled] = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
        except (UnicodeError, TypeError):
            raise RequestError(f"{param} is not a regular expression in valid Unicode", param) from None
        return cls(compiled["lark_grammar"], param)

    @classmethod
    def of_choices(cls, choices: Sequence[str], param: str) -> Self:
        listed = isinstance(choices, Collection) and not isinstance(choices, str)
        if not (listed and choices and all(isinstance(choice, str) for choice in choices)):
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
        return "%json " + json.dumps({**_unrounded(parsed), "x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not a usable JSON schema: {error}", param) from None


def _unrounded(schema: Any) -> Any:
    """The schema, changed so that rounding its integers to doubles lets no wrong answer through."""
    if isinstance(schema, list | tuple):
        return [_unrounded(part) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    safe = dict(schema)
    for key, value in schema.items():
        if key in ("enum", "const"):
            _check_exact(key, value)
        elif key in _INWARDS and isinstance(value, int) and abs(value) >= _EXACT:
            if value * _INWARDS[key] > _WIDEST:
                raise ValueError(f"{key} is {value}, which leaves no 64-bit integer")
            safe[key] = int(math.nextafter(max(-_WIDEST, min(value, _WIDEST)), _INWARDS[key] * math.inf))
        elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            safe[key] = {name: _unrounded(part) for name, part in value.items()}
        elif key not in ("default", "examples"):
            safe[key] = _unrounded(value)
    return safe


def _check_exact(key: str, value: Any) -> None:
    if isinstance(value, int) and abs(value) > _EXACT:
        raise ValueError(f"{key} holds {value}, and integers beyond 2^53 would be rounded; write it as a string")
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _check_exact(key, part)


def _refusal(grammar: Grammar, error: str) -> RequestError:
    """llguidance's error in the request's terms, without its listing of the Lark."""
    reason = " ".join(re.split(r"\n *\d+ \| |<non-verbose/>", error)[0].split())
    if reason.startswith("NoExtension"):
        reason = "no text matches it"
    elif "ff_tokens" in reason:
        reason = "the text that it forces is too long or endless; give each recursion a way to end"
    elif not grammar.verbatim:
        reason = re.sub(r"^(at )?\d+\(\d+\): ", "", reason)
    elif re.search(r"^[ \t]*[\w-]+[ \t]*::=", grammar.lark, re.MULTILINE):
        reason = 'it looks like GBNF, and this server reads Lark: write start: "a" for root ::= "a"'
    return RequestError(f"{grammar.param} cannot be enforced: {reason[:300]}", grammar.param)


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


class Guide:
    """Follows one answer through its grammar. `mask` has a bit for each token that may come next."""

    def __init__(self, grammar: Grammar, matcher: "LLMatcher", mask: bytes) -> None:
        self._grammar, self._matcher, self.mask = grammar, matcher, mask

    def copy(self) -> "Guide":
        return Guide(self._grammar, self._matcher.deep_copy(), self.mask)

    def masks_along(self, draft: Sequence[int]) -> list[bytes]:
        """The mask now, and after each token of a draft. Past one that cannot come next, the masks mean nothing."""
        masks, matcher = [self.mask], self._matcher.deep_copy() if draft else self._matcher
        for token in draft:
            followed = matcher.consume_token(token) and not matcher.is_stopped()
            masks.append(matcher.compute_bitmask() if followed else masks[-1])
        return masks

    def advance(self, token: int) -> bool:
        """Take a token, and say whether the answer is now complete."""
        if self._matcher.consume_token(token) and not self._matcher.is_stopped():
            self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _refusal(self._grammar, self._matcher.get_error())
        return self._matcher.is_stopped()


class Guides:
    """Compiles grammars for one model, on the caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._trie: LLTokenizer | None = None  # built on first use: it takes a while, and many servers never need it
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> Guide:
        from llguidance import LLMatcher, LLParserLimits

        param, limits = grammar.param, LLParserLimits(verbose_errors=False)  # verbose ones quote the answer so far
        if len(grammar.lark) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"{param} has {len(grammar.lark)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}", param
            )
        try:
            matcher = LLMatcher(self._tokens(), LLMatcher.grammar_from_lark(grammar.lark), log_level=0, limits=limits)
        except ValueError as error:
            raise _refusal(grammar, str(error)) from None
        mask = matcher.compute_bitmask()
        if matcher.is_error():  # it does not raise, and would allow only the end of the text
            raise _refusal(grammar, matcher.get_error())
        return Guide(grammar, matcher, mask)

    def _tokens(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._trie is None:
                ends = sorted(token for token in self._tokenizer.stop_ids if token < self._vocab)
                if not ends:
                    raise ValueError("this model names no end-of-text token")
                self._trie = LLTokenizer(self._tokenizer.json, max(self._vocab, self._tokenizer.size), ends)
            return self._trie
