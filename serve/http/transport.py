"""Carries a request's events from the engine thread to the client, as one JSON body or as server-sent events."""

import asyncio
from collections import deque
from functools import partial
from typing import Generic

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ..engine.engine import Engine
from ..engine.request import Request
from ..errors import EngineError, RequestError
from .protocol import Event, Failure, Writer, json_bytes

_EVENTS_PER_WRITE = 64
STALL_SECONDS = 300  # a client that reads nothing for this long is taken to be gone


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


class Answer(Response, Generic[Event]):
    """Submits its request when it is sent, and cancels it as soon as the client hangs up."""

    def __init__(self, engine: Engine, request: Request[Event], writer: Writer[Event], streamed: bool) -> None:
        super().__init__()
        self._engine, self._request, self._writer, self._streamed = engine, request, writer, streamed
        self._ready = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notify = partial(scope["app"].state.waker.wake, asyncio.get_running_loop(), self._ready)
        self._engine.submit(self._request, notify, self._streamed)
        reply = asyncio.create_task(self._stream(send) if self._streamed else self._whole(send))
        hangup = asyncio.create_task(_hangup(receive))
        try:
            await asyncio.wait((reply, hangup), return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                reply.result()
        finally:
            self._engine.cancel(self._request)
            reply.cancel()
            hangup.cancel()

    async def _whole(self, send: Send) -> None:
        await self._ready.wait()
        # Off the event loop, because with logprobs it can be megabytes.
        body = await run_in_threadpool(lambda: json_bytes(self._writer.whole(self._request.results())))
        await _start(send, {b"content-type": b"application/json", b"content-length": b"%d" % len(body)})
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, send: Send) -> None:
        await _start(
            send, {b"content-type": b"text/event-stream", b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
        )
        request, unsent = self._request, []
        try:
            while not request.finished:
                await self._ready.wait()
                self._ready.clear()
                for event in iter(request.take, None):
                    unsent += self._writer.events(event)
                    if not request.outbox or len(unsent) >= _EVENTS_PER_WRITE:
                        async with asyncio.timeout(STALL_SECONDS):
                            await send({"type": "http.response.body", "body": b"".join(unsent), "more_body": True})
                        unsent.clear()
        except TimeoutError:
            return
        except RequestError as error:
            unsent.append(self._writer.failure(Failure(400, str(error), error.param, error.code)))
        except EngineError as error:
            unsent.append(self._writer.failure(Failure(500, str(error))))
        await send({"type": "http.response.body", "body": b"".join(unsent)})


async def _hangup(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _start(send: Send, headers: dict[bytes, bytes]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
