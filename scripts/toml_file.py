"""A TOML file whose errors name a line. None quotes the line, which may hold a key."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..device import RingmillError

_PLACE = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
_NAME = r"""\s*("[^"]*"|[\w.-]+)\s*"""
_HINTS = {  # by what the line looks like; the first that fits
    r".*[\u2018\u2019\u201c-\u201e\u00ab\u00bb]": 'it has curly quotes; use straight ones, as in "text"',
    r".*[\u00a0\u200b\u202f\u3000\ufeff]": "it has a no-break or invisible space; type the line again",
    r"\s*```": "remove the ``` lines, which belong to Markdown",
    r'[^=]*=.*"[^"]*\\': "a backslash between double quotes starts an escape; write a path with /",
    r"\s*\[[^\"\]]*[/: ]": 'put such a name in quotes, as in ["owner/name"]',
    rf"{_NAME}=\s*(True|False|yes|no)\s*$": "write true or false",
    rf"{_NAME}=\s*[^\s\"'\[{{]": 'text needs quotes, as in memory = "8GiB"',
    rf"{_NAME}(:|\s[^=]*$)": 'write each line as name = "value"',
}


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise RingmillError(f"{path} cannot be read ({error.strerror})") from None
        except UnicodeDecodeError as error:
            raise self._error(error.object[: error.start].count(b"\n") + 1, "it is not UTF-8; save it so") from None
        self._lines = text.split("\n")
        try:
            self.values: dict[str, Any] = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise self._explain(str(error)) from None

    @contextmanager
    def at(self, *keys: str) -> Iterator[None]:
        """An error from inside gets the line of that key."""
        try:
            yield
        except RingmillError as error:
            raise self._error(self._line(keys), str(error)) from None

    def _line(self, keys: tuple[str, ...]) -> int:
        """tomllib keeps no places, so find the longest start of the file that parses and does not have the key."""
        without = 0
        for count in range(1, len(self._lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                found: Any = tomllib.loads("\n".join(self._lines[:count]))
                for key in keys:
                    found = None if found is None else found.get(key)
                if found is not None:
                    break
                without = count
        return without + 1

    def _explain(self, message: str) -> RingmillError:
        place = _PLACE.fullmatch(message)
        number = int(place[2]) if place and place[2] else self._line(("\0",))  # where what never ends begins
        line, reason = self._lines[number - 1], place[1] if place else message
        if re.match("Cannot (overwrite|declare|redefine|mutate)|Duplicate", reason):
            name = re.match(rf"\s*\[*{_NAME}", line)
            return self._error(number, f"{name[1] if name else 'a name'} is given twice; remove or rename one")
        hint = next((hint for pattern, hint in _HINTS.items() if re.match(pattern, line)), None)
        return self._error(number, f"it is not TOML: {hint or reason[0].lower() + reason[1:]}")

    def _error(self, line: int, message: str) -> RingmillError:
        return RingmillError(f"{self.path}, line {line}: {message}")
