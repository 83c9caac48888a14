"""Lark for the parameters of a call that has each in tags: Qwen3-Coder's and GLM's."""

from dataclasses import dataclass
from typing import Any

from ...grammar.grammar import literal
from ...grammar.schemas.walk import Schemas
from ...text.tokenizer import Tokenizer
from ..marks import mark, text_until
from .formats import ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END
from .parameters import flat_parameters
from .patterns import as_lark
from .tool import Tool
from .xml import PARAMETER, PARAMETER_END


@dataclass(frozen=True)
class XmlRules:
    """How one format spells a parameter. `closer` and `not_in_keys` are plain text, and the others are Lark."""

    closer: str
    not_in_keys: str
    before_key: str
    after_key: str
    end: str  # of a value, with its closer
    spelled_end: str  # the same in ordinary tokens
    after_end: str
    shared: list[str]  # the rules for `value`: any text, and the closer

    def parameters(self, name: str, tool: Tool, held: bool) -> list[str] | None:
        """Rules for a tool's parameters. None if unquoted text cannot be held to its schema, which then gets JSON."""
        if not (held or tool.strict):
            any_key = rf"/[^{self.not_in_keys}\n]+/"
            return [f"{name}: {self._parameter(any_key, 'value')}*"]
        parameters = flat_parameters(tool)
        if parameters is None or any(not each.key or {self.not_in_keys, "\n"} & set(each.key) for each in parameters):
            return None
        rules, parts = [], []
        for index, each in enumerate(parameters):
            schemas, schema = each.schemas, each.schema
            if "string" not in schemas.types(schema):
                rules.append(f"{name}_{index}: {each.json_rule()}")
                value = f"({' | '.join([f'{name}_{index}', *each.python_words()])}) {self.end}"
            elif (choices := schemas.values(schema)) and all(map(self._is_plain, choices)):
                value = f"({' | '.join(literal(choice or 'null') for choice in choices)}) {self.end}"
            elif schemas.takes_any_string(schema) and schemas.types(schema) <= {"string", "null"}:
                value = "value"
            elif pattern := only_pattern(schemas, schema):
                value, text, closer = f"{name}_{index}", f"{name}_{index}".upper(), self.closer.replace("/", r"\/")
                rules += [f"{value}[lazy]: {text} {self.spelled_end}", f"{text}: {pattern} & ~/(?s:.*){closer}(?s:.*)/"]
                if self.end != self.spelled_end:
                    value = f"({value} | {text} {self.end})"
            else:
                return None
            parts.append(self._parameter(literal(each.key), value) + ("" if each.required else "?"))
        return [f"{name}: {' '.join(parts)}", *rules]

    def _parameter(self, key: str, value: str) -> str:
        return f"({self.before_key} {key} {self.after_key} {value} {self.after_end})"

    def _is_plain(self, choice: Any) -> bool:
        return choice is None or (isinstance(choice, str) and choice not in ("", "null") and self.closer not in choice)


def function_rules() -> XmlRules:
    end, value = literal(f"\n{PARAMETER_END}"), f"value[lazy]: /(?s:.*)/ {literal(PARAMETER_END)}"
    return XmlRules(PARAMETER_END, ">", literal(PARAMETER), r'">" "\n"', end, end, r'"\n"', [value])


def pair_rules(tokenizer: Tokenizer) -> XmlRules:
    """GLM-4.5 and 4.6 put a line break after each closer, and GLM-4.7 does not."""
    key, key_end, value, end = (mark(tokenizer, each) for each in (ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END))
    shared = text_until(tokenizer, "value", ARG_VALUE_END)
    return XmlRules(ARG_VALUE_END, "<", key, rf'{key_end} "\n"? {value}', end, literal(ARG_VALUE_END), r'"\n"?', shared)


def only_pattern(schemas: Schemas, schema: Any) -> str | None:
    """The expression of a string that has no other limit, if Lark can say the same."""
    plain = schemas.keywords(schema) == {"type", "pattern"} and schema["type"] == "string"
    return as_lark(str(schema["pattern"])) if plain else None
