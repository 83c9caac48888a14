"""What a request's `tool_choice` means: which tools may be called, under what grammar, and how calls are read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import RequestError, quoted
from ...grammar.grammar import Grammar
from ...text.tokenizer import Tokenizer
from ..reasoning.channels import channel_grammar
from .formats import Syntax, ToolFormat
from .gemma import GemmaParser
from .grammar import CallGrammar, arguments_rule
from .parser import ToolParser
from .pythonic import PythonicParser
from .sections import SectionParser
from .tool import Tool
from .xml import PairParser, XmlParser

_PARSERS = {Syntax.PYTHON: PythonicParser, Syntax.SECTION: SectionParser, Syntax.GEMMA: GemmaParser}


class ToolUse:
    """The tools of a request that may call them."""

    def __init__(self, tools: Sequence[Tool], choice: Any, parallel: bool, call_format: ToolFormat) -> None:
        if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise RequestError(f"two tools have the same name, {quoted(twice[0])}", "tools")
        self._some = False  # the model sees tools that it may not call
        match choice:
            case {"function": {"name": name}}:
                tools, parallel = [tool for tool in tools if tool.name == name], False
            case {"allowed_tools": {"mode": "auto" | "required" as choice, "tools": list(allowed)}}:
                names = [each.get("function") for each in allowed if isinstance(each, Mapping)]
                names = [each.get("name") for each in names if isinstance(each, Mapping)]
                tools, self._some = [tool for tool in tools if tool.name in names], True
            case "auto" | "required":
                pass
            case _:
                options = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
                raise RequestError(f"tool_choice is {quoted(choice)}; give {options}", "tool_choice")
        if not tools:
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
        self._tools, self._format, self.forced, self._parallel = tools, call_format, choice != "auto", parallel

    def grammar(self, tokenizer: Tokenizer, answer: Grammar | None) -> Grammar | None:
        """`answer` is the request's own constraint, which applies if the model calls no tool."""
        if not (self.forced or self._some or answer or any(tool.strict for tool in self._tools)):
            return None
        if self._format.syntax is Syntax.CHANNELS:
            arguments = {tool.name: arguments_rule(tool, self.forced or bool(answer)) for tool in self._tools}
            return channel_grammar(tokenizer, arguments, None if self.forced else answer, self.forced, "tools")
        calls = CallGrammar(self._tools, self._format, self._parallel, tokenizer)
        return calls.forced() if self.forced else calls.auto(answer)

    @property
    def marks(self) -> list[str]:
        """What the parser has to see, even if it is a special token."""
        return [*self._format.marks, *self._format.inner_marks]

    def parser(self) -> ToolParser:
        most = None if self._parallel else 1
        if self._format.syntax is Syntax.XML:
            return XmlParser(self._format, self._tools, most, self.forced)
        if self._format.syntax is Syntax.PAIRS:
            return PairParser(self._format, self._tools, most, self.forced)
        kind = _PARSERS.get(self._format.syntax, ToolParser)
        return kind(self._format, {tool.name for tool in self._tools}, most, self.forced)
