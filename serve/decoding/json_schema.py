"""Prepares a JSON schema for llguidance."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ..errors import RequestError

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_SCHEMA_DEPTH = 56

# Only one space after commas and colons. If any whitespace is allowed, a small model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance reads a schema's numbers as doubles, and an integer's bounds must then fit int64.
_EXACT, _WIDEST = 2**53, 2**63 - 1
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def too_long(param: str, characters: int) -> RequestError:
    return RequestError(f"{param} has {characters} characters; the limit is {MAX_GRAMMAR_CHARACTERS}", param)


def json_rule(schema: Mapping[str, Any] | str, param: str) -> str:
    """The body of a Lark rule for the JSON that a schema allows."""
    if isinstance(schema, str) and len(schema) > MAX_GRAMMAR_CHARACTERS:
        raise too_long(param, len(schema))
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if _depth(parsed) > MAX_SCHEMA_DEPTH:
            raise ValueError(f"it nests deeper than this server's limit of {MAX_SCHEMA_DEPTH} levels")
        if (characters := _characters(parsed)) <= MAX_GRAMMAR_CHARACTERS:
            rule = "%json " + as_json({**_safe_for_doubles(parsed), "x-guidance": _JSON_STYLE})
            if (characters := len(rule)) <= MAX_GRAMMAR_CHARACTERS:
                return rule
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not a usable JSON schema: {error}", param) from None
    raise too_long(param, characters)


def as_json(value: Any) -> str:
    """Lark's strings are JSON's, except that DEL has to be escaped."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).replace("\x7f", "\\u007f")


def _characters(value: Any) -> int:
    """Of all its strings. Escapes can make their JSON six times as long."""
    if isinstance(value, Mapping):
        return sum(map(_characters, value)) + sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 1


def _safe_for_doubles(schema: Any) -> Any:
    """The schema, changed so that rounding its integers to doubles lets no wrong answer through."""
    if isinstance(schema, list | tuple):
        return [_safe_for_doubles(part) for part in schema]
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
            safe[key] = {name: _safe_for_doubles(part) for name, part in value.items()}
        elif key not in ("default", "examples"):
            safe[key] = _safe_for_doubles(value)
    return safe


def _check_exact(key: str, value: Any) -> None:
    if isinstance(value, int) and abs(value) > _EXACT:
        raise ValueError(f"{key} holds {value}, and integers beyond 2^53 would be rounded; write it as a string")
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _check_exact(key, part)


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)
