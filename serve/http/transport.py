"""Carries a request's events from the engine thread to the client, as one JSON body or as a stream."""

import asyncio
import io
import time
from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from functools import partial
from typing import Generic

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ..errors import EngineError, RequestError
from ..protocols.encoding import json_parts
from ..protocols.endpoint import Answer, Event, StreamableAnswer
from ..protocols.failures import classify
from .access_log import LogEntry, log_entry

_EVENTS_PER_WRITE = 64
_BYTES_PER_WRITE = 1 << 20
KEEP_ALIVE_SECONDS = 5  # far less than proxies and clients wait for a stream's next event


class Waker:
    """Wakes tasks from the engine thread, with one system call for a whole step instead of one for each user."""

    def __init__(self) -> None:
        self._events: deque[asyncio.Event] = deque()
        self._scheduled = False

    def wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._scheduled and not loop.is_closed():
            self._scheduled = True
            loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._scheduled = False
        while self._events:
            self._events.popleft().set()


class JsonReply(Response):
    """Makes a body off the event loop, as fast as the client reads it. A small one is sent whole, with its length."""

    def __init__(self, parts: Iterator[str]) -> None:
        super().__init__()
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_hangup(self.send(send), receive)

    async def send(self, send: Send) -> None:
        def block() -> bytes:
            text = io.StringIO()
            for part in self._parts:
                text.write(part)
                if text.tell() >= _BYTES_PER_WRITE:
                    break
            return text.getvalue().encode()

        body = await run_in_threadpool(block)
        length = {b"content-length": b"%d" % len(body)} if len(body) < _BYTES_PER_WRITE else {}
        await _start(send, {b"content-type": b"application/json"} | length)
        while len(body) >= _BYTES_PER_WRITE:
            await _write(send, body)
            body = await run_in_threadpool(block)
        await _write(send, body, last=True)


class AnswerReply(Response, Generic[Event]):
    """Submits its request when it is sent, and cancels it as soon as the client hangs up."""

    def __init__(self, answer: Answer[Event], stream_type: str) -> None:
        super().__init__()
        self._answer, self._stream_type = answer, stream_type
        self._ready = asyncio.Event()
        self._spoke_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = log_entry(scope)
        engine, request, streamed = self._answer.engine, self._answer.request, self._answer.streamed
        try:
            compiling = engine.compile(request)
            if compiling and not await until_hangup(asyncio.wrap_future(compiling), receive):
                return
            if streamed and isinstance(self._answer, StreamableAnswer):
                scope["state"]["failure"] = self._answer.failure  # a replica sends it ahead, in case it dies
            notify = partial(scope["app"].state.waker.wake, asyncio.get_running_loop(), self._ready)
            engine.submit(request, notify, streamed)
            await until_hangup(self._stream(send, entry) if streamed else self._whole(send), receive)
        finally:
            engine.cancel(request)
            entry.usage, entry.timings = request.usage, request.timings

    async def _whole(self, send: Send) -> None:
        def parts() -> Iterator[str]:  # a generator, so that `whole` too runs off the event loop
            yield from json_parts(self._answer.whole(self._answer.request.results()))

        await self._ready.wait()
        await JsonReply(parts()).send(send)

    async def _stream(self, send: Send, entry: LogEntry) -> None:
        unbuffered = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
        await _start(send, {b"content-type": self._stream_type.encode()} | unbuffered)
        answer, request, unsent = self._answer, self._answer.request, []
        assert isinstance(answer, StreamableAnswer)
        self._spoke_at = time.monotonic()
        try:
            while not request.finished:
                await self._wait(send, answer)
                for event in iter(request.take, None):
                    large = answer.is_large(event)
                    unsent += await run_in_threadpool(answer.events, event) if large else answer.events(event)
                    if large or not request.outbox or len(unsent) >= _EVENTS_PER_WRITE:
                        await self._say(send, b"".join(unsent))
                        unsent.clear()
                        if request.outbox:  # a write need not wait, and other clients' events must get their turn
                            await asyncio.sleep(0)
        except (RequestError, EngineError) as error:
            failure = classify(error)
            entry.status = failure.status
            unsent.append(answer.failure(failure))
        await _write(send, b"".join(unsent), last=True)

    async def _wait(self, send: Send, answer: StreamableAnswer[Event]) -> None:
        """For the next event. Silence counts from the last bytes sent, since an answer may hold many events back."""
        while True:
            if (left := self._spoke_at + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await self._ready.wait()
                    return self._ready.clear()
            await self._say(send, await run_in_threadpool(answer.keep_alive))

    async def _say(self, send: Send, body: bytes) -> None:
        if body:
            await _write(send, body)
            self._spoke_at = time.monotonic()


async def until_hangup(work: Awaitable[object], receive: Receive) -> bool:
    """Whether the work ended first."""
    reply, hangup = asyncio.ensure_future(work), asyncio.create_task(_hangup(receive))
    try:
        await asyncio.wait((reply, hangup), return_when=asyncio.FIRST_COMPLETED)
        if reply.done():
            reply.result()
        return reply.done()
    finally:
        reply.cancel()
        hangup.cancel()


async def _write(send: Send, body: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _hangup(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _start(send: Send, headers: dict[bytes, bytes]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
