"""Lark for the arguments of Gemma 4's calls. A value whose schema its syntax cannot be held to is written in JSON."""

import re
from collections.abc import Mapping
from typing import Any

from ...grammar.grammar import literal
from ...grammar.json_schema import json_rule
from ...grammar.schemas.walk import DEFINITIONS, Schema, Schemas, listed, named, type_of
from ...text.tokenizer import Tokenizer
from ..marks import either, mark
from .formats import BARE_KEY, QUOTE
from .gemma import AFTER_STRING
from .tool import Tool
from .xml_rules import only_pattern

_LINKS = {"$ref", "allOf", *DEFINITIONS}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems"}
_PLAIN = _OF_OBJECTS | _OF_NUMBERS | _COUNTS | {"items"}
_MOST_COUNTED, _DEEPEST = 100_000, 24


def shared_rules(tokenizer: Tokenizer) -> list[str]:
    """For values that no schema limits."""
    quote, spelled = mark(tokenizer, QUOTE), QUOTE.replace("|", r"\|")
    return [
        f"TEXT: /(?s:.+)/ & ~/(?s:.*){spelled}{AFTER_STRING}(?s:.*)/",
        f"string: {quote} TEXT? {quote}",
        f'key: (/{BARE_KEY}/ | string) ":"',
        'object: "{" (key value ("," key value)*)? "}"',
        'value: string | object | "[" (value ("," value)*)? "]" | scalar | "None"',
        f"scalar: {json_rule({'type': ['number', 'boolean', 'null']}, 'tools')}",
    ]


def argument_rules(name: str, tool: Tool, held: bool, tokenizer: Tokenizer) -> list[str] | None:
    """None if the arguments as a whole have to be JSON."""
    if tokenizer.token_id(QUOTE) is None:  # a spelled mark could not be told from a string's text
        return None
    if not (held or tool.strict):
        return [f"{name}: object"]
    return _Rules(name, tool, mark(tokenizer, QUOTE)).arguments()


class _Rules:
    """Follows one tool's schema. Each part gets a rule, so references may go in circles."""

    def __init__(self, name: str, tool: Tool, quote: str) -> None:
        self._name, self._quote, self._strict = name, quote, tool.strict
        self._root = tool.parameters or {"properties": {}}
        self._schemas = Schemas(self._root)
        self._definitions = {key: self._root[key] for key in DEFINITIONS if key in self._root}
        self._names: dict[int, str] = {}
        self._rules: list[str] = []

    def arguments(self) -> list[str] | None:
        root = self._followed(self._root)
        if root is None or not self._keywords(root) <= _OF_OBJECTS:
            return None
        if self._schemas.refers_outside_definitions(self._root):
            return None
        body = self._object(self._name, root, 0)
        return [f"{self._name}: {body}", *self._rules] if body else None

    def _keywords(self, schema: Schema) -> frozenset[str]:
        return self._schemas.keywords(schema) - _LINKS

    def _followed(self, schema: Schema) -> Mapping[str, Any] | None:
        """The one part that says something, behind any references. None if there are several."""
        parts = [part for part in self._schemas.parts(schema) if self._keywords(part)]
        return None if len(parts) > 1 else parts[0] if parts else {}

    def _value(self, schema: Schema, depth: int) -> str:
        """The name of its rule."""
        if (own := self._followed(schema)) == {}:
            return "value"
        if (key := id(own or schema)) not in self._names:
            name = self._names[key] = f"{self._name}_{len(self._names)}"
            options = self._options(name, own, depth + 1) if own and depth < _DEEPEST else None
            self._rules.append(f"{name}: {either(options) if options else self._json(schema)}")
        return self._names[key]

    def _json(self, *schemas: Schema) -> str:
        definitions = self._definitions if "$ref" in str(schemas) else {}  # or each number would have a copy
        return json_rule({"allOf": list(schemas), **definitions}, "tools", strict=self._strict)

    def _options(self, name: str, schema: Mapping[str, Any], depth: int) -> list[str] | None:
        keywords, types = self._keywords(schema), self._schemas.types(schema)
        if keywords == {"anyOf"}:
            return [self._value(branch, depth) for branch in listed(schema, "anyOf") if self._schemas.types(branch)]
        if keywords <= {"type", "enum", "const"} and (values := self._schemas.values(schema)):
            values = [each for each in values if type_of(each) in types]
            plain = all(each is None or (isinstance(each, str) and QUOTE not in each) for each in values)
            return ['"null"' if each is None else self._quoted(each) for each in values] if plain else None
        if pattern := only_pattern(self._schemas, schema):
            return [self._limited(name, pattern)]
        counts = [schema[keyword] for keyword in keywords & _COUNTS if schema[keyword] != 0 or "max" in keyword]
        if not keywords <= _PLAIN or not all(type(count) is int and 0 < count <= _MOST_COUNTED for count in counts):
            return None
        options = [
            *([self._string(name, schema)] if "string" in types else ()),
            *([self._array(schema, depth)] if "array" in types else ()),
            *([self._object(name, schema, depth)] if "object" in types else ()),
        ]
        if not (options and all(options)):
            return None
        if scalars := sorted(types - {"string", "array", "object"}):
            self._rules.append(f"{name}_scalar: {self._json(schema, {'type': scalars})}")
            options.append(f"{name}_scalar")
        return options

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {literal(text) if text else ''} {self._quote}"

    def _limited(self, name: str, expression: str) -> str:
        self._rules.append(f"{name.upper()}: {expression} & (TEXT?)")
        return f"{self._quote} {name.upper()} {self._quote}"

    def _string(self, name: str, schema: Mapping[str, Any]) -> str:
        """Like the two below, it is empty if it cannot say what the schema does."""
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if most and least > most:
            return ""
        return self._limited(name, f"/(?s:.{{{least},{most}}})/") if least or most else "string"

    def _array(self, schema: Mapping[str, Any], depth: int) -> str:
        items, least, most = schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(items, list | tuple) or not self._schemas.types(items) or (most and least > most):
            return ""
        item = self._value(items, depth)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, name: str, schema: Mapping[str, Any], depth: int) -> str:
        """Its keys are in alphabetical order, as the template writes them and the model has learned."""
        properties, required = named(schema, "properties"), listed(schema, "required")
        others = schema.get("additionalProperties", "properties" not in schema or (depth > 0 and not properties))
        if not all(isinstance(key, str) and key in properties for key in required):
            return ""
        if not all(QUOTE not in key and self._schemas.types(each) for key, each in properties.items()):
            return ""
        if others is not False:
            if properties or not self._schemas.types(others):
                return ""
            member = f"key {self._value(others, depth)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # Commas stand only between members. So any up to the first required one may come first, with the rest after it.
        firsts, begun = [], False
        self._rules.append(f'{name}_from_{len(properties)}: ""')
        for index, key in enumerate(sorted(properties, key=str.lower)):
            written = literal(f"{key}:") if re.fullmatch(BARE_KEY, key) else f'{self._quoted(key)} ":"'
            member, rest = f"{written} {self._value(properties[key], depth)}", f"{name}_from_{index + 1}"
            self._rules.append(f'{name}_from_{index}: ("," {member}){"" if key in required else "?"} {rest}')
            firsts += [] if begun else [f"{member} {rest}"]
            begun |= key in required
        return f'"{{" {either(firsts) + "?" * (not begun) if firsts else ""} "}}"'
