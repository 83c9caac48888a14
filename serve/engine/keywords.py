"""Reads the arguments of `Engine`'s methods, as Python callers write them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from ..chat.conversation import Conversation
from ..decoding.sampling import SamplingParams
from ..errors import RequestError
from ..grammar.grammar import Grammar, only_one
from .admission import is_list

GRAMMARS: dict[str, Callable[[Any, str], Grammar]] = {
    "json_schema": Grammar.of_schema,
    "regex": Grammar.of_regex,
    "choice": Grammar.of_choices,
    "grammar": Grammar.of_text,
}
SAMPLING = [each.name for each in fields(SamplingParams)]
CONVERSATION = [each.name for each in fields(Conversation) if each.name not in ("messages", "scope")]


def as_batch(prompts: Any) -> list[Any]:
    """Of one prompt or of several."""
    batch = list(prompts) if is_list(prompts) or isinstance(prompts, Iterator) else [prompts]
    return [batch] if batch and batch[0] is not prompts and isinstance(batch[0], int | np.integer) else batch


def constrained(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Grammar | None]:
    """Split a call's keywords into sampling parameters and a grammar."""
    given = known_keywords(keywords, [*SAMPLING, *GRAMMARS])
    return given, only_one([make(given.pop(name), name) for name, make in GRAMMARS.items() if name in given])


def known_keywords(keywords: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """Without those that are None, which means the default."""
    for name in keywords:
        if name not in known:
            raise RequestError(f"{name} is not a keyword here; choose from {', '.join(known)}", name)
    return {name: value for name, value in keywords.items() if value is not None}
