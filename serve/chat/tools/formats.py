"""How each model family writes a tool call. All write a name and arguments as JSON, between different marks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    listed: bool = True  # several calls share one opener, as a JSON list
    bare: bool = False  # an answer that begins with a call may leave the opener out
    other_opener: str = ""  # what a model may write instead of the one that its template names

    @property
    def openers(self) -> list[str]:
        return [opener for opener in (self.opener, self.other_opener) if opener]

    @property
    def marks(self) -> list[str]:
        return [*self.openers, self.closer] if self.closer else self.openers

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        bodies = [objects] if self.listed else objects
        return "\n".join(self.opener + json.dumps(body, ensure_ascii=False) + self.closer for body in bodies)


TOOL_FORMATS = {
    "mistral": ToolFormat("[TOOL_CALLS]"),
    "granite": ToolFormat("<|tool_call|>", other_opener="<tool_call>"),  # Granite 3.1 writes the second
    "hermes": ToolFormat("<tool_call>", "</tool_call>", listed=False),
    "llama3": ToolFormat("<|python_tag|>", arguments_key="parameters", listed=False, bare=True),
}


def detect_format(template: str) -> ToolFormat | None:
    """The format whose marks a chat template contains, if any."""
    if "<function=" in template:  # Qwen3-Coder has hermes' marks around XML
        return None
    for call_format in TOOL_FORMATS.values():
        if call_format.opener in template:
            return call_format
    # Llama 3.2's template has no opener, but keeps the family's name for the role of a tool's result.
    return TOOL_FORMATS["llama3"] if "ipython" in template and "tools" in template else None
