"""Tools in a chat request: what the model is shown, what it is held to, and how its calls are reported."""

import secrets
import string
from collections.abc import Sequence

from ..errors import RequestError
from ..grammar import Grammar
from ..text import Tokenizer
from ..tools import FORMATS, CallDelta, Tool, ToolFormat, ToolParser, auto_grammar, forced_grammar
from .replies import ToolCall
from .requests import ChatRequest, NamedTool


class ToolUse:
    """The tools of a request that may call them."""

    def __init__(self, body: ChatRequest, form: ToolFormat | None) -> None:
        functions = [tool.function for tool in body.tools or ()]
        choice = body.tool_choice or "auto"
        if len({function.name for function in functions}) < len(functions):
            raise RequestError("two tools have the same name", "tools")
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
        if choice == "auto" and form is None:
            raise RequestError(
                'this model\'s chat template has no known way to call tools; use tool_choice "required" or a named '
                f"function, or start the server with --tool-format {', '.join(FORMATS)}",
                "tool_choice",
            )
        self._tools = [Tool(function.name, function.parameters) for function in functions]
        self._form, self._auto = form, choice == "auto"
        self._strict = any(function.strict for function in functions)
        self._parallel = body.parallel_tool_calls is not False and not isinstance(choice, NamedTool)

    def grammar(self, tokenizer: Tokenizer, answer: Grammar | None) -> Grammar | None:
        if not (self._auto and self._form):
            return forced_grammar(self._tools, self._form, self._parallel)
        if self._strict or answer:
            return auto_grammar(self._tools, self._form, self._parallel, tokenizer, answer)
        return None

    def marks(self, tokenizer: Tokenizer) -> list[int]:
        """Special tokens that the parser has to see."""
        marks = self._form.marks if self._form else []
        return [token for token in map(tokenizer.token_id, marks) if token is not None]

    def parser(self) -> ToolParser:
        names = {tool.name for tool in self._tools}
        return ToolParser(self._form if self._auto else None, names, None if self._parallel else 1)


def tool_calls(deltas: Sequence[CallDelta], streamed: bool) -> list[ToolCall]:
    """One entry for each call that the deltas touch."""
    calls: dict[int, ToolCall] = {}
    for delta in deltas:
        call = calls.setdefault(delta.index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += delta.arguments
        if delta.name is not None:
            # Mistral's templates take only ids of nine letters and digits.
            call["id"] = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
            call["type"], call["function"]["name"] = "function", delta.name
        if streamed:
            call["index"] = delta.index
    return list(calls.values())
