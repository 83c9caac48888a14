"""The output file. It is also the only record of progress: each row names its job, its line and that line's text."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...device import RingmillError
from .job import Job, joint_id
from .lines import Line, Problem
from .plan import Plan

FORMAT_VERSION = 1
_OPENING = b'{"id":"batch_req_'
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=list).encode  # replies have lazy lists


class _Row(NamedTuple):
    job: str
    line: int
    line_digest: str | None  # the first rows that ringmill wrote have none
    status: int | None  # None if the line was not a request
    error: str | None


class Results:
    def __init__(self, path: Path, jobs: Sequence[Job], opened: ExitStack) -> None:
        self._path, self._jobs, self._id, self._opened = path, jobs, joint_id(jobs), opened
        try:
            self._file: BinaryIO = opened.enter_context(path.open("ab", buffering=0))
        except OSError as error:
            raise RingmillError(f"cannot write to {path} ({error.strerror})") from None
        self._named_job: str | None = None  # the id of the rows that have no `line_digest`
        self.rows = self.errors = self.faults = 0  # those of earlier runs included; a fault is an error of ringmill's
        self.unchecked = 0  # earlier rows that do not say what the model's files held
        self.retried = 0
        self.first_error: str | None = None

    def resume(self, plan: Plan) -> None:
        """Take in the rows that are there. Remove those to try again, and one that a kill left unfinished."""
        self._lock()
        size, ended, stray, retried = 0, True, None, set()
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                row = _parse(text)
                if not (row or text.endswith(b"\n")) and _OPENING.startswith(text.rstrip(b"\0")[: len(_OPENING)]):
                    break
                size, ended = size + len(text), text.endswith(b"\n")
                if not row:
                    stray = stray or (number if text.strip() else None)
                elif not self._take(row, number, plan):
                    retried.add(number)
        if stray and (self.rows or retried):
            raise RingmillError(f"line {stray} of {self._path} is not a row of this job; delete that line to go on")
        if stray:
            raise self._foreign("it is some other file")
        if size < self._path.stat().st_size:
            self._file.truncate(size)
        if not ended:  # as an editor may leave it
            self._append("")
        if retried:
            self._remove(retried)

    def write(self, line: Line, status: int, body: Mapping[str, Any] | None, problem: Problem | None = None) -> None:
        """A line that never became a request has no `body`."""
        response = body and {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
        message = problem and f"line {line.number}: {problem.message}"
        row = {
            "id": f"batch_req_{self._id}_{line.number}",
            "custom_id": line.custom_id,
            "response": response,
            "error": problem and {"code": problem.code, "message": message},
            "line": line.number,
            "line_digest": _digest(line.text),
            "format_version": FORMAT_VERSION,
        }
        self._append(_encode(row))
        self._count(message)
        self.faults += status >= 500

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

    def _lock(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):  # no run has replaced it meanwhile
                return
        raise RingmillError(f"another run is writing to {self._path}; wait for it, or stop it")

    def _take(self, row: _Row, number: int, plan: Plan) -> bool:
        """False if the row is an error that need not happen again."""
        if row.line_digest is None:
            if row.job != self._named_job and not self._jobs[0].had_id(row.job, plan.texts()):
                raise self._foreign("its rows come from another input, model or settings")
            self._named_job = row.job
        elif row.job != self._id:
            raise self._foreign("the model's files, the adapters, the template or the settings are not the same")
        text, problem = plan.look_up(row.line)
        unchanged = text is not None and row.line_digest in (None, _digest(text))
        if row.error is None and not unchanged:
            raise RingmillError(
                f"{self._path} is not this job's output: line {row.line} of the input is not the one that was "
                f"answered. Put it back, delete line {number} of the output, or choose another --output"
            )
        if not unchanged or (row.status or 0) >= 500 or (row.status is None and not problem):
            return False
        plan.mark_done(row.line)
        self._count(row.error)
        self.unchecked += row.line_digest is None
        return True

    def _remove(self, numbers: Collection[int]) -> None:
        """A copy without those lines takes the file's place, so that a kill leaves the one or the other."""
        path = self._path.resolve()
        try:
            with (
                path.open("rb") as old,
                tempfile.TemporaryDirectory(prefix=".ringmill-", dir=path.parent) as folder,
                open(copy := Path(folder, path.name), "wb") as new,
            ):
                new.writelines(text for number, text in enumerate(old, 1) if number not in numbers)
                new.flush()
                os.fsync(new.fileno())
                shutil.copymode(path, copy)
                self._file = self._opened.enter_context(copy.open("ab", buffering=0))
                fcntl.flock(self._file, fcntl.LOCK_EX)
                copy.replace(path)
        except OSError as error:
            raise RingmillError(
                f"cannot replace {self._path} ({error.strerror}) to try its failed lines again; make its folder "
                f"writable, with room for a copy, or delete their rows yourself, such as line {min(numbers)}"
            ) from None
        self.retried = len(numbers)

    def _count(self, error: str | None) -> None:
        self.rows += 1
        if error:
            self.errors, self.first_error = self.errors + 1, self.first_error or error

    def _foreign(self, reason: str) -> RingmillError:
        return RingmillError(f"{self._path} is not this job's output: {reason}. Delete it, or choose another --output")


@contextmanager
def open_results(path: Path, plan: Plan, *jobs: Job) -> Iterator[Results]:
    with ExitStack() as opened:
        results = Results(path, jobs, opened)
        if path.is_file():  # and not a pipe
            results.resume(plan)
        yield results


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=8).hexdigest()


def _parse(text: bytes) -> _Row | None:
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        row = json.loads(text)
        id = re.fullmatch(r"batch_req_([0-9a-f]{16})_([0-9]{1,18})", row["id"])
        if id and int(id[2]) == row["line"] and row["format_version"] == FORMAT_VERSION:
            status = int(row["response"]["status_code"]) if row["response"] else None
            error = str(row["error"]["message"]) if row["error"] else None
            return _Row(id[1], int(id[2]), row.get("line_digest"), status, error)
    return None
