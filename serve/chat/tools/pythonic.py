"""LFM2's calls, which are a Python list: [weather(city='Paris', days=3), clock()]

Arguments that keywords cannot express are written as Python would take them: weather(**{"the city": "Paris"}).
"""

import json
import re
from collections.abc import Collection

from ...grammar.grammar import literal
from .formats import KEYWORD, ToolFormat, json_text
from .json_reader import PYTHONS, JsonReader
from .parameters import Parameter, flat_parameters
from .parser import ToolParser
from .tool import Tool

_NAME = re.compile(r"([\w.:-]{1,128})\(")
_KEY, _KEY_SO_FAR = re.compile(rf"({KEYWORD})\s*="), re.compile(rf"(?:{KEYWORD}\s*)?|\*\*?")
# Some templates do not escape quotes, so a quote ends an argument only before the next one or the call's end.
_AFTER_STRING = re.compile(rf"\s*(?:,\s*(?:{KEYWORD}\s*=|\))|\)\s*[\],<])")
_AFTER_STRING_SO_FAR = re.compile(rf"\s*(?:,\s*(?:{KEYWORD}\s*)?|\)\s*)?")
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)"
_ESCAPE_SO_FAR = re.compile(r"\\(?:x[0-9a-fA-F]?|u[0-9a-fA-F]{0,3}|U[0-9a-fA-F]{0,7})?")
_IN_STRING = re.compile(rf"""{_ESCAPE}|[^\\'"]+|.""", re.DOTALL)
_STRING = r"""'(?:\\.|[^\\'])*+'|"(?:\\.|[^\\"])*+\""""
_NOT_JSON = re.compile(rf"{_STRING}|[A-Z][a-z]+|,\s*(?=[\])}}])|[()]", re.DOTALL)
_AS_JSON = PYTHONS | {"(": "[", ")": "]"}
_LISTING = {"type", "enum", "const", "anyOf", "allOf", "$ref"}  # the keywords of a schema that only lists its values

SHARED_RULES = [
    r"""QUOTED: /'([^'\\]|\\['"\\nrt]|\\u[0-9a-fA-F]{4})*'/""",
    r"""TEXT: QUOTED | /"([^"\\]|\\['"\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/""",
    r"keyword: /[\w.-]{1,128}=/ value",
    r'value: TEXT | /[\w.+-]+/ | "[" (value (", " value)*)? "]" | "{" (TEXT ": " value (", " TEXT ": " value)*)? "}"',
]


def keyword_rules(name: str, tool: Tool, held: bool) -> list[str] | None:
    """Rules for a tool's arguments. None if keywords cannot be held to its schema, which then gets JSON."""
    if not (held or tool.strict):
        return [f'{name}: (keyword (", " keyword)*)?']
    parameters = flat_parameters(tool)
    if parameters is None or not all(re.fullmatch(KEYWORD, each.key) for each in parameters):
        return None
    # Commas stand only between arguments. So any up to the first required one may come first, with the rest after it.
    rules, firsts, required = [f'{name}_from_{len(parameters)}: ""'], [], False
    for index, each in enumerate(parameters):
        own, rest = f"{name}_{index}", f"{name}_from_{index + 1}"
        rules += [
            f"{own}: {literal(each.key + '=')} ({' | '.join([f'{own}_json', *_python_spellings(each)])})",
            f"{own}_json: {each.json_rule()}",
            f'{name}_from_{index}: (", " {own}){"" if each.required else "?"} {rest}',
        ]
        firsts += [] if required else [f"{own} {rest}"]
        required |= each.required
    return [f"{name}: " + " | ".join(firsts if required else [*firsts, '""']), *rules]


def _python_spellings(parameter: Parameter) -> list[str]:
    """What a value may be besides JSON. A string with a pattern or a length has JSON's double quotes."""
    schemas, schema, words = parameter.schemas, parameter.schema, parameter.python_words()
    if "string" not in schemas.types(schema):
        return words
    if schemas.takes_any_string(schema):
        return [*words, "QUOTED"]
    choices = [each for each in schemas.values(schema) or () if isinstance(each, str) and each.isprintable()]
    listed_only = all(schemas.keywords(part) <= _LISTING for part in schemas.parts(schema, ("anyOf",)))
    return words + [literal(repr(each)) for each in choices if listed_only]


def _in_json(piece: str) -> str:
    """A piece of a Python string, as it is written in a JSON string. An unknown escape keeps its backslash."""
    if piece[0] != "\\" or len(piece) == 1:
        return json_text(piece)[1:-1]
    if piece[1] in '"\\/bfnrt' or (piece[1] == "u" and len(piece) > 2):
        return piece
    return json_text(chr(int(piece[2:], 16)) if len(piece) > 2 else "'" if piece[1] == "'" else piece)[1:-1]


def literal_as_json(source: str) -> str:
    """A literal of Python's or JSON's, or a mix of the two. Anything else is taken for a string."""

    def mended(found: re.Match[str]) -> str:
        if found[0][0] in "'\"":
            return '"' + "".join(map(_in_json, _IN_STRING.findall(found[0][1:-1]))) + '"'
        return "" if found[0][0] == "," else _AS_JSON.get(found[0], found[0])

    try:
        json.dumps(json.loads(text := _NOT_JSON.sub(mended, source)), allow_nan=False)
    except (ValueError, RecursionError):
        return json_text(source)
    return text


class PythonicParser(ToolParser):
    """Turns the arguments into JSON as they arrive. A string streams, and any other value comes when it is whole."""

    def __init__(self, call_format: ToolFormat, names: Collection[str], most: int | None, forced: bool) -> None:
        super().__init__(call_format, names, most, forced)
        self._separator, self._quote = "{", ""
        self._depth = self._position = 0

    def _head(self) -> bool:
        """After an opener, an unknown name still counts as a call, for the client to refuse."""
        if not ((head := _NAME.match(self._pending)) and (self._in_list or head[1] in self._names)):
            return False
        self._take(head.end())
        self._open(head[1], "")
        self._separator, self._position, self._state = "{", 0, self._argument
        return True

    def _argument(self) -> bool:
        """An argument with no keyword is named by its position, so that the client's error shows it."""
        pending = self._pending = self._pending.lstrip(", \t\r\n")
        if _KEY_SO_FAR.fullmatch(pending):
            return False
        if pending.startswith("**{") and self._separator == "{":
            self._take(2)
            self._separator, self._json, self._state = "", JsonReader(), self._unpacked
        elif pending[0] in ")]}<":
            self._take(pending[0] == ")")
            self._write({"{": "{}", "": ""}.get(self._separator, "}"))
            self._state, self._inside = self._between, False
        elif not self._separator:  # nothing can follow an object that is already closed
            self._take(1)
        else:
            key = _KEY.match(pending)
            self._take(key.end() if key else 0)
            self._write(f"{self._separator}{json_text(key[1] if key else str(self._position))}: ")
            self._separator, self._position, self._state = ", ", self._position + 1, self._value
        return True

    def _unpacked(self) -> bool:
        arguments, end = self._json.read(self._pending)
        self._write(arguments)
        self._take(len(self._pending) if end is None else end)
        if end is not None:
            self._state = self._argument
        return True

    def _value(self) -> bool:
        pending = self._pending = self._pending.lstrip()
        if "'''".startswith(pending) or '"""'.startswith(pending):
            return False
        if pending[0] in "'\"":
            self._quote, self._state = self._take(3 if pending.startswith(pending[0] * 3) else 1), self._string
            self._write('"')
        else:
            self._quote, self._depth, self._scanned, self._state = "", 0, 0, self._other_value
        return True

    def _string(self) -> bool:
        pending, quote, at, pieces, ended = self._pending, self._quote, 0, [], False
        for piece in _IN_STRING.finditer(pending):
            if pending.startswith(quote, at):
                ended = bool(_AFTER_STRING.match(pending, at + len(quote)))
                if ended or _AFTER_STRING_SO_FAR.fullmatch(pending, at + len(quote)):
                    break
            elif _ESCAPE_SO_FAR.fullmatch(pending, at) or quote.startswith(pending[at : at + 3]):
                break
            pieces.append(_in_json(piece[0]))
            at = piece.end()
        self._write("".join(pieces) + '"' * ended)
        self._take(at + len(quote) * ended)
        if ended:
            self._state = self._argument
        return ended

    def _other_value(self) -> bool:
        """It ends at a comma or a closer that is outside its brackets and strings."""
        while self._scanned < len(self._pending):
            char = self._pending[self._scanned]
            if self._quote:
                self._scanned += char == "\\"
                self._quote = "" if char == self._quote else self._quote
            elif char == "<" or (char in ",)]}" and not self._depth):
                self._write(literal_as_json(self._take(self._scanned).rstrip()))
                self._state = self._argument
                return True
            else:
                self._quote = char if char in "'\"" else ""
                self._depth += (char in "([{") - (char in ")]}")
            self._scanned += 1
        return False
