"""Carries a request's pieces from the engine thread to the client, as one JSON body or as server-sent events."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, ClassVar

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ..choice import Choice
from ..errors import EngineError, RequestError
from ..loop import Loop, Request
from ..results import Piece, join
from .errors import error_body
from .replies import Usage
from .requests import Generation, StreamOptions

_EVENTS_PER_WRITE = 64
STALL_SECONDS = 300  # a client that reads nothing for this long is taken to be gone


class Format(ABC):
    """How one route spells its choices."""

    ID: ClassVar[str]
    OBJECT: ClassVar[str]
    EVENT: ClassVar[str]

    @abstractmethod
    def choice(self, piece: Piece, streamed: bool) -> Mapping[str, Any]:
        """Called for each piece of a stream in order, or once with a whole answer."""


class Doorbell:
    """Wakes tasks from the engine thread, with one system call for a whole step instead of one for each user."""

    def __init__(self) -> None:
        self._events: deque[asyncio.Event] = deque()
        self._rung = False

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._rung and not loop.is_closed():
            self._rung = True
            loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False
        while self._events:
            self._events.popleft().set()


class Answer(Response):
    """Submits its choices when it is sent, and cancels them as soon as the client hangs up."""

    def __init__(
        self, loop: Loop, doorbell: Doorbell, body: Generation, choices: Sequence[Choice], form: Format
    ) -> None:
        super().__init__()
        self._loop, self._doorbell, self._choices, self._form = loop, doorbell, choices, form
        self._streamed, self._options = bool(body.stream), body.stream_options or StreamOptions.model_construct()
        self._head = {
            "id": f"{form.ID}-{uuid.uuid4().hex}",
            "object": form.EVENT if body.stream else form.OBJECT,
            "created": int(time.time()),
            "model": loop.core.name,
        }
        self._prompts = choices[:: choices[0].sampling.n]  # a prompt is counted once, however many choices it has
        self._prompt_tokens = sum(choice.prompt_length for choice in self._prompts)
        self._tokens = 0
        for choice in choices:
            choice.timed_throughout = bool(self._options.continuous_timings)
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = asyncio.get_running_loop()
        request = self._loop.submit(self._choices, lambda: self._doorbell.ring(events, self._news), self._streamed)
        reply = asyncio.create_task(self._stream(request, send) if self._streamed else self._whole(request, send))
        hangup = asyncio.create_task(_hangup(receive))
        try:
            await asyncio.wait((reply, hangup), return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                reply.result()
        finally:
            self._loop.cancel(request)
            reply.cancel()
            hangup.cancel()

    async def _pieces(self, request: Request) -> AsyncIterator[Piece]:
        while not request.finished:
            await self._news.wait()
            self._news.clear()
            while piece := request.take():
                self._tokens += len(piece.token_ids)
                yield piece

    async def _whole(self, request: Request, send: Send) -> None:
        pieces = [piece async for piece in self._pieces(request)]

        def render() -> bytes:
            choices = [self._form.choice(result, streamed=False) for result in join(pieces)]
            return _json(self._head | {"choices": choices, "usage": self._usage()} | _timings(pieces[-1]))

        body = await run_in_threadpool(render)  # with logprobs it can be megabytes
        await _start(send, {b"content-type": b"application/json", b"content-length": b"%d" % len(body)})
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, request: Request, send: Send) -> None:
        await _start(
            send, {b"content-type": b"text/event-stream", b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
        )
        events: list[bytes] = []
        try:
            async for piece in self._pieces(request):
                events += self._events(piece, request.finished)
                if not request.outbox or len(events) >= _EVENTS_PER_WRITE:
                    async with asyncio.timeout(STALL_SECONDS):
                        await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
                    events.clear()
            events.append(b"data: [DONE]\n\n")
        except TimeoutError:
            return
        except RequestError as error:  # no [DONE] after an error, so that a cut stream never looks complete
            events.append(_event(error_body(400, str(error), error.param, error.code)))
        except EngineError as error:
            events.append(_event(error_body(500, str(error))))
        await send({"type": "http.response.body", "body": b"".join(events)})

    def _events(self, piece: Piece, last: bool) -> list[bytes]:
        event: dict[str, Any] = self._head | {"choices": [self._form.choice(piece, streamed=True)]}
        if self._options.continuous_usage_stats:
            event["usage"] = self._usage()
        if not last:
            return [_event(event | _timings(piece) if piece.timings and self._options.continuous_timings else event)]
        if not self._options.include_usage:
            return [_event(event | _timings(piece))]
        return [_event(event), _event(self._head | {"choices": [], "usage": self._usage()} | _timings(piece))]

    def _usage(self) -> Usage:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cache_hits or 0 for choice in self._prompts)},
        }


async def _hangup(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _start(send: Send, headers: dict[bytes, bytes]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})


def _timings(last: Piece) -> dict[str, Any]:
    return {"timings": vars(last.timings)}


def _json(body: Mapping[str, Any]) -> bytes:
    # ASCII, because some clients split events at Unicode line separators too.
    return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()


def _event(body: Mapping[str, Any]) -> bytes:
    return b"data: " + _json(body) + b"\n\n"
