"""What a request's `tool_choice` means: which tools may be called, under what grammar, and how calls are read."""

from collections.abc import Sequence
from typing import Any

from ...decoding.grammar import Grammar
from ...errors import RequestError, quoted
from ...text.tokenizer import Tokenizer
from .formats import TOOL_FORMATS, ToolFormat
from .grammar import auto_grammar, forced_grammar
from .parser import ToolParser
from .tool import Tool


class ToolUse:
    """The tools of a request that may call them."""

    def __init__(self, tools: Sequence[Tool], choice: Any, parallel: bool, call_format: ToolFormat | None) -> None:
        if len({tool.name for tool in tools}) < len(tools):
            raise RequestError("two tools have the same name", "tools")
        match choice:
            case {"function": {"name": name}}:
                tools, parallel = [tool for tool in tools if tool.name == name], False
            case "auto" | "required":
                pass
            case _:
                options = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
                raise RequestError(f"tool_choice is {quoted(choice)}; give {options}", "tool_choice")
        if not tools:
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
        if choice == "auto" and call_format is None:
            raise RequestError(
                'this model\'s chat template has no known way to call tools; use tool_choice "required" or a named '
                f"function, or start the server with --tool-format {', '.join(TOOL_FORMATS)}",
                "tool_choice",
            )
        self._tools, self._format, self._auto, self._parallel = tools, call_format, choice == "auto", parallel

    def grammar(self, tokenizer: Tokenizer, answer: Grammar | None) -> Grammar | None:
        """`answer` is the request's own constraint, which applies if the model calls no tool."""
        if not (self._auto and self._format):
            return forced_grammar(self._tools, self._format, self._parallel)
        if answer or any(tool.strict for tool in self._tools):
            return auto_grammar(self._tools, self._format, self._parallel, tokenizer, answer)
        return None

    def marks(self, tokenizer: Tokenizer) -> list[int]:
        """Special tokens that the parser has to see."""
        marks = self._format.marks if self._format else []
        return [token for token in map(tokenizer.token_id, marks) if token is not None]

    def parser(self) -> ToolParser:
        names = {tool.name for tool in self._tools}
        return ToolParser(self._format if self._auto else None, names, None if self._parallel else 1)
