"""Structured output: each kind of constraint, written as a Lark grammar for llguidance."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..errors import RequestError, quoted
from .json_schema import MAX_GRAMMAR_CHARACTERS, as_json, json_rule, too_long

# The first rule, after any comments.
_GBNF_START = re.compile(r"(?:\s++|#[^\r\n]*+)*+[\w-]++[ \t]*+::=")


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the request's field, for errors
    verbatim: bool = False  # the request wrote this Lark, so line numbers mean something to its sender

    @classmethod
    def of_gbnf(cls, gbnf: str, param: str) -> Self:
        from .gbnf import to_lark

        return cls(to_lark(gbnf, param), param)

    @classmethod
    def of_text(cls, text: str, param: str) -> Self:
        """GBNF if it begins as GBNF does, and otherwise Lark."""
        if not isinstance(text, str):
            raise RequestError(f"{param} is {quoted(text)}; give a grammar's text, in GBNF or Lark", param)
        is_gbnf = _GBNF_START.match(text, 0, MAX_GRAMMAR_CHARACTERS)
        return cls.of_gbnf(text, param) if is_gbnf else cls(text, param, verbatim=True)

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any] | str, param: str) -> Self:
        return cls(f"start: {json_rule(schema, param)}", param)

    @classmethod
    def of_regex(cls, regex: str, param: str) -> Self:
        from llguidance import LLMatcher

        if isinstance(regex, str) and len(regex) > MAX_GRAMMAR_CHARACTERS:
            raise too_long(param, len(regex))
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
        if (characters := sum(map(len, choices))) > MAX_GRAMMAR_CHARACTERS:
            raise too_long(param, characters)
        return cls("start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices)), param)


def only_one(grammars: Sequence[Grammar]) -> Grammar | None:
    if len(grammars) > 1:
        first, second = grammars[:2]
        raise RequestError(f"{first.param} and {second.param} each constrain the answer; give one", second.param)
    return grammars[0] if grammars else None


def literal(text: str) -> str:
    return as_json(text)
