"""Follows a JSON object as a model writes it, and mends the slips that models make when no grammar holds them."""

import json

PYTHONS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]"}


class JsonReader:
    """Looks at each character once. `inside` starts it within an object whose first brace has been read."""

    def __init__(self, inside: bool = False) -> None:
        self._open = ["}"] * inside  # the closers that are due, innermost last
        self._in_string = self._escaped = False
        self._word = ""

    def read(self, text: str, start: int = 0) -> tuple[str, int | None]:
        """The mended text, and where the object ends if it does. A tag ends it too, and stays unread."""
        mended = []
        for at in range(start, len(text)):
            char = text[at]
            if self._in_string:
                mended.append(self._in_a_string(char))
            elif char.isalpha():
                self._word += char
            else:
                mended.append(PYTHONS.get(self._word, self._word))
                self._word = ""
                if char == "<":
                    return "".join([*mended, *reversed(self._open)]), at
                mended.append(self._structure(char))
                if not self._open:
                    return "".join(mended), at + 1
        return "".join(mended), None

    def read_string(self, text: str) -> tuple[str, int | None]:
        """The same for a string on its own, whose first quote has been read."""
        mended, self._in_string = [], True
        for at, char in enumerate(text):
            mended.append(self._in_a_string(char))
            if not self._in_string:
                return "".join(mended), at + 1
        return "".join(mended), None

    def _in_a_string(self, char: str) -> str:
        """A backslash waits for the character after it, which says whether it is an escape."""
        escaped, self._escaped = self._escaped, char == "\\" and not self._escaped
        if self._escaped:
            return ""
        if escaped and char in '"\\/bfnrtu':
            return f"\\{char}"
        self._in_string = char != '"'
        return "\\\\" * (escaped and char != "'") + (json.dumps(char)[1:-1] if char < " " else char)

    def _structure(self, char: str) -> str:
        self._in_string = char == '"'
        if char in _CLOSERS:
            self._open.append(_CLOSERS[char])
        elif char in "}]":
            closed = ""
            while char in self._open and not closed.endswith(char):
                closed += self._open.pop()
            return closed
        return char
