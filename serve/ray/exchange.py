"""Runs the app for one request, and gathers its reply into the parts that a replica sends to the front."""

import asyncio
import math
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp, Message, Scope

from ..http.access_log import LogEntry, log_entry
from ..protocols.failures import Failure

DIED = Failure(503, "the replica that was answering has stopped; send the request again")
WINDOW_BYTES = 1 << 20  # after this much, a reply waits until its client has taken it. Ray would buffer without end


@dataclass
class Part:
    """All that the app has sent since the part before."""

    start: Message | None = None  # held until there is a body, so that until then another replica can take over
    ending: bytes = b""  # with a stream's start: its error event, for the front to send if this replica dies
    body: bytearray = field(default_factory=bytearray)
    meeting: str = ""  # nothing more comes until the front has gone to it
    log: LogEntry | None = None  # only the last part has it
    events: list[dict[str, Any]] = field(default_factory=list)  # the registry's lines for the log
    crash: str = ""  # the traceback of what the app raised


class Exchange:
    def __init__(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        self._scope, self._part, self._taken_at = scope, Part(), -math.inf
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._some, self._urgent, self._room, self._gone = (asyncio.Event() for _ in range(4))
        self._task = asyncio.create_task(self._run(app))

    async def take(self, gap: float) -> Part:
        """At least `gap` seconds after the part before, unless the reply has ended or is large."""
        clock = asyncio.get_running_loop().time
        await self._some.wait()
        if clock() < self._taken_at + gap:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._taken_at + gap):
                    await self._urgent.wait()
        part, self._part, self._taken_at = self._part, Part(), clock()
        self._some.clear()
        self._urgent.clear()
        self._room.set()
        return part

    def hang_up(self) -> None:
        self._gone.set()
        self._room.set()

    async def _run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        except Exception:
            self._part.crash = traceback.format_exc()
        self._part.log = log_entry(self._scope)
        self._some.set()
        self._urgent.set()

    async def _receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._gone.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            failure = self._scope["state"].get("failure")
            self._part.start, self._part.ending = message, failure(DIED) if failure else b""
            return
        self._part.body += message.get("body", b"")
        if message.get("more_body") and not self._gone.is_set():
            self._some.set()
            if len(self._part.body) >= WINDOW_BYTES:
                self._urgent.set()
                self._room.clear()
                await self._room.wait()
