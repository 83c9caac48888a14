"""The output file. It is also the job's only record of progress: each row's id names its job and its line."""

import fcntl
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ...device import RingmillError
from .lines import Line, Problem
from .plan import Plan

FORMAT_VERSION = 1
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=list).encode  # replies have lazy lists


class Results:
    def __init__(self, path: Path, file: BinaryIO, job: str) -> None:
        self._path, self._file, self._prefix = path, file, f"batch_req_{job}_"
        self.rows = self.errors = 0  # those of earlier runs included
        self.first_error: str | None = None

    def resume(self, plan: Plan) -> None:
        """Take in the rows that are there, and cut off one that a kill left unfinished."""
        opening, size = f'{{"id":"{self._prefix}'.encode(), 0
        text, unfinished, foreign = b"\n", False, None
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if unfinished := not text.endswith(b"\n") and opening.startswith(text.rstrip(b"\0")[: len(opening)]):
                    break
                size += len(text)
                if text.strip() and not self._take(text, plan):
                    foreign = foreign or number
        if foreign and self.rows:
            raise RingmillError(f"line {foreign} of {self._path} is not a row of this job; delete that line to go on")
        if foreign:
            raise RingmillError(
                f"{self._path} is not this job's output: it comes from another input, model or settings, or is some "
                "other file. Delete it, or choose another --output"
            )
        if unfinished:
            self._file.truncate(size)
        elif not text.endswith(b"\n"):  # as an editor may leave it
            self._append("")

    def write(self, line: Line, status: int, body: Mapping[str, Any] | None, problem: Problem | None = None) -> None:
        """A line that never became a request has no `body`."""
        response = body and {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
        error = problem and {"code": problem.code, "message": f"line {line.number}: {problem.message}"}
        row = {"id": f"{self._prefix}{line.number}", "custom_id": line.custom_id, "response": response, "error": error}
        self._append(_encode(row | {"line": line.number, "format_version": FORMAT_VERSION}))
        self._count(error)

    def _append(self, row: str) -> None:
        text = memoryview(f"{row}\n".encode())
        try:
            while text:
                text = text[self._file.write(text) :]
        except BrokenPipeError:
            raise
        except OSError as failure:
            raise RingmillError(
                f"cannot write to {self._path} ({failure.strerror}); the same command goes on from here"
            ) from None

    def _take(self, text: bytes, plan: Plan) -> bool:
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            row = json.loads(text)
            if row["id"] == f"{self._prefix}{row['line']:d}" and row["format_version"] == FORMAT_VERSION:
                self._count(row["error"])
                plan.mark_done(row["line"])
                return True
        return False

    def _count(self, error: Mapping[str, str] | None) -> None:
        self.rows += 1
        if error:
            self.errors, self.first_error = self.errors + 1, self.first_error or error["message"]


@contextmanager
def open_results(path: Path, plan: Plan) -> Iterator[Results]:
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise RingmillError(f"cannot write to {path} ({error.strerror})") from None
    with file:
        results = Results(path, file, plan.job)
        if path.is_file():  # and not a pipe
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RingmillError(f"another run is writing to {path}; wait for it, or stop it") from None
            results.resume(plan)
        yield results
