"""Reads Gemma 4's calls: call:NAME{city:<|"|>Paris<|"|>,days:[1,2]}

That is JSON in which keys are bare, and a string stands unescaped between two marks. Any part may also be plain JSON.
"""

import re
from collections.abc import Callable, Collection

from ..reasoning.splitter import held_back
from .formats import CALL_HEAD, QUOTE, ToolFormat, json_text
from .json_reader import JsonReader
from .parser import ToolParser
from .pythonic import literal_as_json

# A model that copies a text may spell the mark inside a string. So the mark ends one only before one of these.
AFTER_STRING = r"[ \n]*(?:[,:}\]]|<tool_call\|>)"
_AFTER_STRING = re.compile(AFTER_STRING)
_HEAD = re.compile(rf"{CALL_HEAD}([\w.:-]{{1,128}}) ?\{{")
_HEAD_SO_FAR = re.compile(rf"{CALL_HEAD}[\w.:-]{{1,128}} ?")
_CLOSERS = {"{": "}", "[": "]"}


class GemmaParser(ToolParser):
    """Turns the arguments into JSON as they arrive. Strings stream, however deep they lie."""

    def __init__(self, call_format: ToolFormat, names: Collection[str], most: int | None, forced: bool) -> None:
        super().__init__(call_format, names, most, forced)
        self._due: list[str] = []  # closers, innermost last
        self._separator, self._in_key = "", False
        self._word_end = re.compile(rf"[,}}\]]|{re.escape(call_format.closer)}")
        self._key_end = re.compile(f":|{self._word_end.pattern}")

    def _head(self) -> bool:
        if not (self._format.opener in self._marks and (head := _HEAD.match(self._pending))):
            return False
        self._take(head.end())
        self._open(head[1], "{")
        self._due, self._separator, self._state = ["}"], "", self._item
        return True

    def _head_may_follow(self) -> bool:
        return CALL_HEAD.startswith(self._pending) or bool(_HEAD_SO_FAR.fullmatch(self._pending))

    def _item(self) -> bool:
        """Before a member of an object or an array, or its end. The call's closer ends all that are open."""
        pending = self._pending = self._pending.lstrip(", \t\r\n")
        if pending.startswith(self._format.closer):
            self._close(0)
        elif self._format.closer.startswith(pending):
            return False
        elif pending[0] in "}]":
            self._take(1)
            self._close(len(self._due) - 1)
        else:
            self._write(self._separator)
            self._separator, self._in_key, self._state = ", ", self._due[-1] == "}", self._value
        return True

    def _close(self, depth: int) -> None:
        self._write("".join(reversed(self._due[depth:])))
        self._due, self._separator = self._due[:depth], ", "
        if not depth:
            self._state, self._inside = self._between, False

    def _value(self) -> bool:
        """Or a key."""
        pending = self._pending = self._pending.lstrip()
        if pending.startswith(QUOTE):
            self._begin_string(QUOTE, self._string)
        elif QUOTE.startswith(pending):
            return False
        elif pending[0] == '"':
            self._json = JsonReader()
            self._begin_string('"', self._json_string)
        elif pending[0] in _CLOSERS and not self._in_key:
            self._write(self._take(1))
            self._due.append(_CLOSERS[pending[0]])
            self._separator, self._state = "", self._item
        else:
            self._scanned, self._state = 0, self._word
        return True

    def _begin_string(self, quote: str, state: Callable[[], bool]) -> None:
        self._take(len(quote))
        self._write('"')
        self._state = state

    def _string(self) -> bool:
        self._write(json_text(self._take(held_back(self._pending, [QUOTE])))[1:-1])
        if not self._pending.startswith(QUOTE):
            return False
        if _AFTER_STRING.match(self._pending, len(QUOTE)):
            self._take(len(QUOTE))
            self._end_value('"')
        elif self._format.closer.startswith(self._pending[len(QUOTE) :].lstrip(" \n")):
            return False
        else:
            self._write(json_text(self._take(len(QUOTE)))[1:-1])
        return True

    def _json_string(self) -> bool:
        text, end = self._json.read_string(self._pending)
        self._take(len(self._pending) if end is None else end)
        self._write(text)
        if end is not None:
            self._end_value("")
        return True

    def _word(self) -> bool:
        """A bare key, or a value such as a number. One that is no JSON is taken for a string."""
        if not (end := (self._key_end if self._in_key else self._word_end).search(self._pending, self._scanned)):
            self._scanned = max(len(self._pending) - len(self._format.closer), 0)
            return False
        word = self._take(end.start()).rstrip()
        self._end_value(json_text(word) if self._in_key else literal_as_json(word))
        return True

    def _end_value(self, text: str) -> None:
        self._write(text + ": " * self._in_key)
        self._state, self._in_key = self._colon if self._in_key else self._item, False

    def _colon(self) -> bool:
        if not (pending := self._pending.lstrip()):
            return False
        self._pending, self._state = pending.removeprefix(":"), self._value
        return True
