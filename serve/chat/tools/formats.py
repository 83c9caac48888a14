"""How each model family writes a tool call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..reasoning.channels import CALL, CHANNEL, MESSAGE, uses_channels

KEYWORD = r"[\w.-]{1,128}"  # the name of an argument in a Python-style call
ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END = _PAIR_MARKS = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
CALL_HEAD, QUOTE = "call:", '<|"|>'  # Gemma 4's, before a call's name and around a string
BARE_KEY = r"[\w$@.-]+(?: [\w$@.-]+)*"  # one that its calls do not quote


class Syntax(Enum):
    JSON = auto()  # {"name": "f", "arguments": {...}}
    NAMED = auto()  # f[ARGS]{...}
    XML = auto()  # <function=f><parameter=a>...</parameter></function>, or JSON in place of the parameters
    PAIRS = auto()  # f<arg_key>a</arg_key><arg_value>...</arg_value>, or JSON in place of the pairs
    SECTION = auto()  # the calls share an opener, and each is three marks around its name and its JSON
    PYTHON = auto()  # f(a='...')
    GEMMA = auto()  # call:f{a:<|"|>...<|"|>}
    CHANNELS = auto()  # a message to the function; the reasoning splitter passes it on as a NAMED call


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str = ""
    syntax: Syntax = Syntax.JSON
    arguments_key: str = "arguments"
    listed: bool = False  # several calls share one opener, as a list
    bare: bool = False  # an answer that begins with a call may leave the opener out
    other_opener: str = ""  # what a model may write instead of the one that its template names
    inner_marks: tuple[str, ...] = ()  # between a name and its arguments, or around them
    numbered: bool = False  # a call has its id, functions.NAME:NUMBER, in place of its name
    text_head: str = ""  # after an opener, says that text follows. Such a template's prompt ends with the opener

    @property
    def openers(self) -> list[str]:
        return [opener for opener in (self.opener, self.other_opener) if opener]

    @property
    def marks(self) -> list[str]:
        return [*self.openers, self.closer] if self.closer else self.openers

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        if self.syntax is Syntax.JSON:
            objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
            bodies = [json_text(objects)[self.opener.endswith("[") :]] if self.listed else list(map(json_text, objects))
            return "\n".join(self.opener + body + self.closer for body in bodies)
        if self.syntax is Syntax.PYTHON:
            listing = ", ".join(f"{name}({_keywords(arguments)})" for name, arguments in calls)
            return f"{self.opener}[{listing}]{self.closer}"
        if self.syntax is Syntax.SECTION:
            begin, middle, end = self.inner_marks
            bodies = [
                f"{begin}{numbered_id(name, number) if self.numbered else name}{middle}{json_text(arguments)}{end}"
                for number, (name, arguments) in enumerate(calls)
            ]
            return self.opener + "".join(bodies) + self.closer
        if self.syntax is Syntax.GEMMA:
            bodies = [CALL_HEAD + name + _gemma_value(arguments, *self.inner_marks) for name, arguments in calls]
            return "".join(self.opener + body + self.closer for body in bodies)
        return ("\n" if self.closer else "").join(self._write_one(*call) for call in calls)

    def _write_one(self, name: str, arguments: dict[str, Any]) -> str:
        if self.syntax is Syntax.CHANNELS:
            return f"{CHANNEL}commentary to=functions.{name}{MESSAGE}{json_text(arguments)}"
        if self.syntax is Syntax.NAMED:
            return f"{self.opener}{name}{self.inner_marks[-1]}{json_text(arguments)}{self.closer}"
        texts = {key: value if isinstance(value, str) else json_text(value) for key, value in arguments.items()}
        if self.syntax is Syntax.PAIRS:
            pair = "{}{{}}{}{}{{}}{}".format(*self.inner_marks)
            return self.opener + name + "".join(pair.format(*each) for each in texts.items()) + self.closer
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        return f"{self.opener}\n<function={name}>\n{parameters}</function>\n{self.closer}"


def _deepseek(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


GENERIC = ToolFormat("<tool_call>", "</tool_call>", bare=True)  # which the prompt explains
TOOL_FORMATS = {
    "generic": GENERIC,
    "hermes": ToolFormat("<tool_call>", "</tool_call>"),
    "qwen3_coder": ToolFormat("<tool_call>", "</tool_call>", Syntax.XML, other_opener="<function="),
    "glm": ToolFormat("<tool_call>", "</tool_call>", Syntax.PAIRS, inner_marks=_PAIR_MARKS),
    "llama3": ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True),
    "functionary": ToolFormat("<function=", "</function>", Syntax.NAMED, inner_marks=(">",)),
    "functionary_3.2": ToolFormat(">>>", syntax=Syntax.NAMED, inner_marks=("\n",), text_head="all\n"),
    "firefunction": ToolFormat("functools[", listed=True),
    "mistral": ToolFormat("[TOOL_CALLS]", listed=True),
    "mistral3": ToolFormat("[TOOL_CALLS]", syntax=Syntax.NAMED, inner_marks=("[CALL_ID]", "[ARGS]")),
    "granite": ToolFormat("<|tool_call|>", listed=True, other_opener="<tool_call>"),  # Granite 3.1 writes the second
    "phi4": ToolFormat("<|tool_call|>", "<|/tool_call|>", listed=True, other_opener="functools["),
    "lfm2": ToolFormat("<|tool_call_start|>", "<|tool_call_end|>", Syntax.PYTHON, listed=True),
    "kimi_k2": ToolFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        Syntax.SECTION,
        inner_marks=("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        numbered=True,
    ),
    "deepseek_v31": ToolFormat(
        _deepseek("tool calls begin"),
        _deepseek("tool calls end"),
        Syntax.SECTION,
        inner_marks=(_deepseek("tool call begin"), _deepseek("tool sep"), _deepseek("tool call end")),
    ),
    "gemma4": ToolFormat("<|tool_call>", "<tool_call|>", Syntax.GEMMA, inner_marks=(QUOTE,)),
    "gpt_oss": ToolFormat(CALL, syntax=Syntax.CHANNELS, inner_marks=(MESSAGE,)),
}
# The first format whose signs are all in a template is that template's.
_SIGNS = [
    ("qwen3_coder", "<function=", "<parameter="),
    ("glm", "<tool_call>", ARG_KEY, ARG_VALUE),
    ("gemma4", "<|tool_call>", QUOTE),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("deepseek_v31", f"['name'] + '{_deepseek('tool sep')}"),  # V3 and R1 have the same marks, and the name after this
    ("functionary", "<function=", "</function>"),
    ("functionary_3.2", ">>>all"),
    ("mistral3", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral", "[TOOL_CALLS]"),
    ("phi4", "<|/tool|>"),
    ("granite", "<|tool_call|>"),
    ("hermes", "<tool_call>"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "List of tools: ", "<|im_start|>"),  # the first of its templates list the tools, but write no calls
    ("firefunction", "functools["),
    ("llama3", "<|python_tag|>"),
    ("llama3", "ipython", "tools"),  # Llama 3.2 has no opener, but keeps the family's name for a result's role
]


def detect_format(template: str) -> ToolFormat:
    if uses_channels(template):
        return TOOL_FORMATS["gpt_oss"]
    return next((TOOL_FORMATS[name] for name, *signs in _SIGNS if all(sign in template for sign in signs)), GENERIC)


def numbered_id(name: str, number: int | str) -> str:
    return f"functions.{name}:{number}"


def _keywords(arguments: dict[str, Any]) -> str:
    if not all(re.fullmatch(KEYWORD, key) for key in arguments):
        return f"**{json_text(arguments)}"
    texts = {
        key: str(value) if isinstance(value, bool | None) else json_text(value) for key, value in arguments.items()
    }
    return ", ".join(f"{key}={text}" for key, text in texts.items())


def _gemma_value(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        keys = {key: key if re.fullmatch(BARE_KEY, key) else quote + key + quote for key in map(str, value)}
        members = (f"{keys[str(key)]}:{_gemma_value(each, quote)}" for key, each in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_gemma_value(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else json_text(value)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
