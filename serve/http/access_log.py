"""One line for each request. It never holds a prompt, an answer, a header other than the id, or a query string."""

import json
import os
import re
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..results import Timings, Usage
from ..telemetry.timing import PARTS
from .errors import route_path

LOG_FORMATS = ("text", "json", "off")

_ID = re.compile(r"[!-~][ -~]{0,127}")
_PLAIN = re.compile(r"[\w./:+-]+", re.ASCII)
_POLLED = ("/health", "/metrics")
_TIMINGS = ("load_ms", "queue_ms", "ttft_ms", "e2e_ms", *(f"{part}_ms" for part in (*PARTS, "other")))
CLIENT_LEFT = 499  # as nginx logs it
_BACKLOG = 10_000  # lines


@dataclass
class LogEntry:
    """What a route adds to its line. It is in the ASGI scope's state, as "log"."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: int | None = None  # of a stream that failed after it had begun with 200, or of a request that timed out
    tenant: str = ""
    model: str = ""
    usage: Usage | None = None
    timings: Timings | None = None


def log_entry(scope: Scope) -> LogEntry:
    entry: LogEntry = scope.setdefault("state", {}).setdefault("log", LogEntry())
    return entry


class LogWriter:
    """Writes to stderr from a thread. If nobody reads that pipe, lines are dropped and the server goes on."""

    def __init__(self, log_format: str) -> None:
        self._format = log_format
        self._lines: Queue[bytes | None] = Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._run, name="ringmill-log", daemon=True)
        self._thread.start()

    def request(self, fields: dict[str, Any]) -> None:
        if self._format != "off":
            self._write(fields)

    def warn(self, message: str) -> None:
        self._write({"warning": message})

    def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
            self._thread.join(1)

    def _write(self, fields: dict[str, Any]) -> None:
        fields = {"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | fields
        if self._format == "json":
            line = json.dumps(fields)
        else:  # quoting keeps a client's text from forging a field or a line
            line = " ".join(f"{key}={v if _PLAIN.fullmatch(str(v)) else json.dumps(v)}" for key, v in fields.items())
        with suppress(Full):
            self._lines.put_nowait(f"{line}\n".encode())

    def _run(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                os.write(2, line)  # sys.stderr has a lock, which a blocked write would hold against everyone


class AccessLog:
    """Also gives each request its id: the client's X-Request-Id if that is short printable ASCII, or a new one."""

    def __init__(self, app: ASGIApp, writer: LogWriter) -> None:
        self._app, self._writer = app, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        entry = scope.setdefault("state", {})["log"] = LogEntry(given) if _ID.fullmatch(given) else LogEntry()
        request_id, began = entry.id, time.monotonic()
        route, status, complete = route_path(scope), CLIENT_LEFT, False

        async def watched(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            elif not message.get("more_body"):
                complete = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            if given or route not in _POLLED or status not in (200, 503):
                fields: dict[str, Any] = {"id": request_id, "method": scope["method"][:20], "route": route[:200]}
                fields["status"] = entry.status or (status if complete else CLIENT_LEFT)
                fields["duration_ms"] = round(1000 * (time.monotonic() - began), 1)
                fields |= {name: value for name in ("tenant", "model") if (value := getattr(entry, name))}
                timings = {name: getattr(entry.timings, name, None) for name in _TIMINGS}
                fields |= vars(entry.usage) if entry.usage else {}
                self._writer.request(fields | {name: round(ms, 3) for name, ms in timings.items() if ms is not None})
