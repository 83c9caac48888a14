"""The app that clients reach. It has a server's guards, and hands each request that passes them to a replica."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST
from ray import serve
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from .. import protocols
from ..http import errors
from ..http.access_log import log_entry
from ..http.app import Options, guard
from ..http.guards import LimitBody
from ..http.transport import until_hangup
from ..protocols.failures import Failure
from ..protocols.responses.answer import renumbered
from ..tenant import ANYONE
from .conversations import conversation_key
from .exchange import DIED, Part
from .replica import Refusal
from .shared import LOST, PATIENCE_SECONDS, meet

log = logging.getLogger("ringmill")

_ATTEMPTS = 3  # so that a request which kills its replica cannot kill them all, again and again
_ASKING_SECONDS, _SENDING_SECONDS = 3, 1
_UNANSWERED = (*LOST, TimeoutError, RuntimeError)
_SMALL_BYTES = 64 << 10
_OF_THE_SCOPE = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "server")
_SECRET_HEADERS = (b"authorization", b"proxy-authorization", b"x-api-key", b"cookie")


class Front:
    def __init__(self, replicas: Any, shared: Any, options: Options) -> None:
        """`replicas` and `shared` are Serve's handles to those deployments."""
        self.log: Callable[[dict[str, Any]], None] = lambda fields: None
        self._replicas, self._shared = replicas, shared
        self._relays: set[asyncio.Task[None]] = set()
        self._closed = ""
        self.app = FastAPI(openapi_url=None, exception_handlers=errors.HANDLERS)
        self.app.state.error_shapes = {endpoint.path: endpoint.errors for endpoint in protocols.endpoints()}
        self.app.add_api_route("/health", self._health, methods=["GET", "HEAD"])
        self.app.add_api_route("/metrics", self._metrics)
        self.app.router.default = self._forward
        self.app.add_middleware(LimitBody)
        guard(self.app, options)

    def close(self, reason: str) -> None:
        """End every open request with an error. Any thread may call it."""
        self._closed = reason
        for relay in self._relays.copy():
            relay.get_loop().call_soon_threadsafe(relay.cancel)

    async def _health(self) -> dict[str, str]:
        try:
            answers = await self._ask_all("stopped")
            ready, problem = None in answers, next((each for each in answers if isinstance(each, str)), None)
        except _UNANSWERED:  # the others may be well
            ready, problem = await run_in_threadpool(self._any_running), None
        if not ready:
            raise HTTPException(503, problem or "no replica is ready")
        return {"status": "ok"}

    async def _metrics(self) -> Response:
        began = time.monotonic()
        with suppress(*_UNANSWERED):
            await self._ask_all("report")
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                text = await self._shared.metrics.remote(time.monotonic() - began + _SENDING_SECONDS)
        except _UNANSWERED:
            raise HTTPException(503, "the metrics' totals cannot be reached; try again") from None
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _ask_all(self, method: str) -> Any:
        return await self._replicas.broadcast(method).results_async(timeout_s=_ASKING_SECONDS, return_exceptions=True)

    def _any_running(self) -> bool:
        with suppress(*LOST, KeyError):
            application = serve.status().applications[self._replicas.app_name]
            return bool(application.deployments[self._replicas.deployment_name].replica_states["RUNNING"])
        return False

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, reply = (await receive())["body"], _Reply(scope, receive, send)  # LimitBody has read all of it
        request = scope["state"].get("tenant", ANYONE), errors.route_path(scope), body
        small = len(body) <= _SMALL_BYTES
        key = conversation_key(*request) if small else await run_in_threadpool(conversation_key, *request)
        relay = asyncio.create_task(self._relay(scope, body, key, reply))
        self._relays.add(relay)
        try:
            await until_hangup(relay, receive)
        except asyncio.CancelledError:
            if not self._closed:
                raise
            await reply.fail(Failure(503, self._closed))
        finally:
            self._relays.discard(relay)

    async def _relay(self, scope: Scope, body: bytes, key: str, reply: "_Reply") -> None:
        sent = {name: scope[name] for name in _OF_THE_SCOPE if name in scope}
        sent["headers"] = [header for header in scope["headers"] if header[0] not in _SECRET_HEADERS]
        sent["state"] = {"log": log_entry(scope), "tenant": scope["state"].get("tenant", ANYONE)}
        session, failure = key, DIED
        for left in reversed(range(_ATTEMPTS)):
            parts = self._replicas.options(method_name="answer", stream=True, session_id=session).remote(
                sent, body, key, not left
            )
            meeting = None
            try:
                async for part in parts:
                    if isinstance(part, Refusal):
                        session, failure = f"{session},{part.replica}", Failure(503, part.reason)
                        continue
                    for event in part.events:
                        self.log(event)
                    await reply.write(part)
                    if part.log:
                        return
                    if part.meeting:
                        meeting = asyncio.create_task(meet(self._shared, part.meeting))
            except LOST as error:
                log.warning("a replica was lost during request %s: %s", log_entry(scope).id, type(error).__name__)
            finally:
                if not reply.ended:
                    parts.cancel()
                if meeting:
                    meeting.cancel()
            if reply.begun:
                break
        await reply.fail(failure)


class _Reply:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.begun = self.ended = False
        self._ending, self._events = b"", 0

    async def write(self, part: Part) -> None:
        if part.crash:
            log.error("request %s failed on its replica\n%s", log_entry(self._scope).id, part.crash)
        if part.log:
            vars(log_entry(self._scope)).update(vars(part.log))
        if part.crash and self.begun:
            return await self.fail(DIED)
        if part.start:
            self.begun, self._ending = True, part.ending
            await self._send(part.start)
        self._events += part.body.count(b"\n\n")
        await self._body(bytes(part.body), last=bool(part.log))

    async def fail(self, failure: Failure) -> None:
        if not self.begun:
            return await errors.error_response(self._scope, failure)(self._scope, self._receive, self._send)
        log_entry(self._scope).status = failure.status
        if self._ending and not self.ended:  # a body that is not a stream is left cut off, which no client mistakes
            ending = self._ending.replace(DIED.message.encode(), failure.message.encode())
            await self._body(renumbered(ending, self._events), last=True)

    async def _body(self, body: bytes, last: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        self.ended = last
