"""Splits an answer into content and tool calls as it streams. Whatever turns out not to be a call stays content."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from .formats import ToolFormat

# A call that begins like this is announced at once, and its arguments stream. Any other is read when it is whole.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAMED_HEAD = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?=\{)")  # newer Mistral models: name[ARGS]{...}
_NAMED_HEAD_SO_FAR = re.compile(r"[\w.\[\]-]{1,128}")
_SEPARATORS = " \t\r\n[],;"


@dataclass(frozen=True)
class CallDelta:
    index: int
    name: str | None  # in a call's first delta
    arguments: str


class _Braces:
    """Finds where a JSON object ends, looking at each character once."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def end(self, text: str, start: int = 0) -> int | None:
        for at in range(start, len(text)):
            char = text[at]
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None


class ToolParser:
    """A state machine over `_pending`. Each state consumes what it can, and returns False when it needs more text.

    With no format, the answer is known to be calls from its first character. Calls past `most` are dropped.
    """

    def __init__(self, call_format: ToolFormat | None, names: Collection[str], most: int | None = None) -> None:
        self.calls = 0
        self._format, self._names, self._most = call_format or ToolFormat(""), names, most
        self._state: Callable[[], bool] = (
            self._between if call_format is None else self._start if call_format.bare else self._text
        )
        self._pending = ""
        self._marks = ""  # what was skipped in the belief that a call follows; content again if none does
        self._after_call = self._in_list = self._wrapped = False
        self._braces, self._scanned = _Braces(), 0
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []

    def push(self, text: str, last: bool = False) -> tuple[str, list[CallDelta]]:
        self._pending += text
        while self._pending and self._state():
            pass
        if last and (not self.calls or (self._marks + self._pending).strip(_SEPARATORS)):
            self._content += self._marks, self._pending
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, [delta for delta in deltas if self._most is None or delta.index < self._most]

    @property
    def cut(self) -> bool:
        """Whether the text so far ends inside a call, or before one that must come."""
        if not self.calls:
            return not self._format.opener
        if self._state == self._arguments:
            return self._most is None or self.calls <= self._most
        return self._state == self._object

    def _take(self, count: int) -> str:
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def _start(self) -> bool:
        if self._pending.isspace():
            return False
        self._state = self._between if self._pending.lstrip().startswith("{") else self._text
        return True

    def _text(self) -> bool:
        openers, pending = self._format.openers, self._pending
        whole = [pending.find(opener) for opener in openers if opener in pending]
        begun = [len(pending) - n for opener in openers for n in range(len(opener)) if pending.endswith(opener[:n])]
        # Space before an opener is not content, so it waits too.
        self._content.append(self._take(len(pending[: min(whole or begun, default=None)].rstrip())))
        if whole:
            self._state = self._between
        return bool(whole)

    def _between(self) -> bool:
        marks, pending = self._format.marks, self._pending
        mark = next((mark for mark in marks if pending.startswith(mark)), "")
        if not mark and any(mark.startswith(pending) for mark in marks):
            return False
        if mark or pending[0] in _SEPARATORS:
            self._skip(mark or pending[0])
        elif pending[0] == "{":
            self._state, self._braces, self._scanned = self._object, _Braces(), 0
        elif (head := _NAMED_HEAD.match(pending)) and head[1] in self._names:
            self._announce(head, wrapped=False)
        elif _NAMED_HEAD_SO_FAR.fullmatch(pending):
            return False
        else:
            self._give_back(0)
        return True

    def _skip(self, mark: str) -> None:
        self._marks += self._take(len(mark))
        if mark in self._format.openers:
            self._after_call = self._in_list = False
        elif not self._after_call:
            self._in_list |= mark == "["
        elif mark == (self._format.closer or ("]" if self._in_list else "")):  # these calls are over
            self._marks, self._state = "", self._text

    def _give_back(self, count: int) -> None:
        self._content += self._marks, self._take(count)
        self._marks, self._state = "", self._text

    def _object(self) -> bool:
        if (head := _HEAD.match(self._pending)) and self._is_tool(head[1]):
            self._announce(head, wrapped=True)
            return True
        end, self._scanned = self._braces.end(self._pending, self._scanned), len(self._pending)
        if end is None:
            return False
        try:
            call = json.loads(self._pending[:end])
        except (ValueError, RecursionError):
            call = {}
        name, arguments = (
            call.get("name"),
            call.get("arguments", call.get("parameters", None if self._format.bare else {})),
        )
        if isinstance(name, str) and self._is_tool(name) and isinstance(arguments, dict | str):
            self._take(end)
            self._open(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
            self._state = self._between
        else:
            self._give_back(end)
        return True

    def _is_tool(self, name: str) -> bool:
        """After an opener, an unknown name still counts as a call, for the client to refuse. Otherwise it is text."""
        return name in self._names or not self._format.bare or self._format.opener in self._marks

    def _announce(self, head: re.Match[str], wrapped: bool) -> None:
        self._take(head.end())
        self._open(head[1], "")
        self._state, self._braces, self._wrapped = self._arguments, _Braces(), wrapped

    def _open(self, name: str, arguments: str) -> None:
        self._deltas.append(CallDelta(self.calls, name, arguments))
        self.calls += 1
        self._marks, self._after_call = "", True

    def _arguments(self) -> bool:
        end = self._braces.end(self._pending)
        self._deltas.append(CallDelta(self.calls - 1, None, self._take(end or len(self._pending))))
        if end:
            self._state, self._braces = self._rest if self._wrapped else self._between, _Braces(depth=1)
        return True

    def _rest(self) -> bool:
        """Whatever follows the arguments inside the call, such as an id."""
        end = self._braces.end(self._pending)
        self._take(end or len(self._pending))
        if end:
            self._state = self._between
        return True
