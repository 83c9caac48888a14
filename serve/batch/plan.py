"""A job's lines, in the order in which to run them. They wait in a temporary database, so memory stays flat."""

import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from ...device import RingmillError
from ..errors import quoted
from .lines import Line, Problem, parse, read_lines

_PROMPT_FIELDS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "prompt", "input", "query")
_CHUNK, _MOST_CHUNKS = 64, 4096  # characters; half a KV page of English


class Plan:
    def __init__(self, database: sqlite3.Connection, path: Path, models: Sequence[Sequence[str]]) -> None:
        """`models` has all the names of each model. The first model is the default."""
        self._database, self.total = database, 0
        self._models = {name: index for index, names in enumerate(models) for name in names}
        database.executescript(
            """PRAGMA journal_mode = OFF;
            CREATE TABLE lines (number INTEGER PRIMARY KEY, text BLOB, problem TEXT);
            CREATE TABLE ids (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
            CREATE TABLE pending (number INTEGER PRIMARY KEY, place BLOB);"""
        )
        first, has_object = None, False
        for line in read_lines(path):
            problem = self._repeat(line) or line.problem
            model = self._model(line._replace(problem=problem))
            place = None if model is None else model.to_bytes(4) + _place(line.body or {})  # bad lines sort first
            database.execute("INSERT INTO lines VALUES (?, ?, ?)", (line.number, line.text, json.dumps(problem)))
            database.execute("INSERT INTO pending VALUES (?, ?)", (line.number, place))
            self.total, first = self.total + 1, first or line
            has_object = has_object or not problem or problem.code != "invalid_json"
        if not has_object:
            why = f"; in line {first.number}, {first.problem.message}" if first and first.problem else ""
            raise RingmillError(f"{path} has no requests, each of which is a JSON object on a line of its own{why}")
        self.left = self.total

    def texts(self) -> Iterator[tuple[int, bytes]]:
        """With their numbers, in the file's order."""
        return self._database.execute("SELECT number, text FROM lines ORDER BY number")

    def look_up(self, number: int) -> tuple[bytes | None, Problem | None]:
        """A line's text, if there is such a line, and what is wrong with it."""
        found = self._database.execute("SELECT text, problem FROM lines WHERE number = ?", (number,)).fetchone()
        problem = found and json.loads(found[1])
        return found and found[0], problem and Problem(*problem)

    def mark_done(self, number: int) -> None:
        self.left -= self._database.execute("DELETE FROM pending WHERE number = ?", (number,)).rowcount

    def __iter__(self) -> Iterator[Line]:
        for (number,) in self._database.execute("SELECT number FROM pending ORDER BY place, number"):
            text, problem = self.look_up(number)
            yield parse(number, text or b"")._replace(problem=problem)

    def by_model(self) -> Iterator[tuple[int | None, Iterator[Line]]]:
        """Each model comes once, by its index. None has the lines that no model can answer."""
        return groupby(self, self._model)

    def _model(self, line: Line) -> int | None:
        name = (line.body or {}).get("model")
        if line.problem or not isinstance(name, str | None):
            return None
        return self._models.get(name) if name else 0

    def _repeat(self, line: Line) -> Problem | None:
        id = json.dumps(line.custom_id)
        if line.custom_id is None or (
            self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (id, line.number)).rowcount
        ):
            return None
        [first] = self._database.execute("SELECT number FROM ids WHERE id = ?", (id,)).fetchone()
        return Problem("duplicate_custom_id", f"custom_id {quoted(line.custom_id, 200)} is also in line {first}")


@contextmanager
def open_plan(path: Path, models: Sequence[Sequence[str]] = ()) -> Iterator[Plan]:
    database = sqlite3.connect("")  # an unnamed file, which no kill leaves behind
    try:
        yield Plan(database, path, models)
    except sqlite3.OperationalError as error:
        raise RingmillError(f"cannot keep a copy of {path} in the temporary folder ({error}); set TMPDIR") from None
    finally:
        database.close()


def _place(body: dict[str, Any]) -> bytes:
    """Sorted by this, prompts that begin alike are neighbours, however far in they part."""
    text = json.dumps([body[name] for name in _PROMPT_FIELDS if body.get(name)], sort_keys=True).encode()
    ends = range(_CHUNK, min(len(text), _CHUNK * _MOST_CHUNKS) + 1, _CHUNK)
    return b"".join(zlib.crc32(text[end - _CHUNK : end]).to_bytes(4) for end in ends)
