"""The listening socket and the uvicorn server around the app."""

import asyncio
import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, Protocol, Self

import uvicorn
from fastapi import FastAPI
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ...device import RingmillError
from ..housekeeping import TIDY_SECONDS, release_memory
from ..protocols.failures import Failure, error_body
from .access_log import AccessLog, LogWriter
from .connections import Connection, Connections, Listener, room_for_connections
from .errors import route_path

_ERROR_DELIVERY_SECONDS = 2  # for errors to reach clients once the engine has stopped


@dataclass(frozen=True)
class ServerOptions:
    drain_seconds: float = 120
    max_connections: int = 2048
    request_seconds: float = 60
    root_path: str = ""  # the prefix that a proxy serves it under, as in /llm
    log_format: str = "off"
    spare_descriptors: int = 256  # for everything but connections


class Backend(Protocol):
    """What does an app's work: a registry, or the front of some replicas."""

    log: Callable[[dict[str, Any]], None]

    def close(self, reason: str) -> None: ...


class Server(uvicorn.Server):
    """Runs on a thread of its own from before the model loads. Until `open`, /health is a 503 and other requests wait.

    SIGTERM lets open requests finish, for up to `drain_seconds`. Ctrl-C ends them at once, each with an error.
    """

    def __init__(self, listener: Listener, options: ServerOptions) -> None:
        self._log = LogWriter(options.log_format)
        self._root, self._drain_seconds = options.root_path, options.drain_seconds
        most = room_for_connections(options.max_connections, options.spare_descriptors)
        listener.connections = Connections(most, options.request_seconds, self._log.warn)
        self._logged = AccessLog(self._dispatch, self._log)
        # The limits hook into h11 and asyncio, so uvicorn may not pick httptools or uvloop where they are installed.
        # Keep-alive is long because clients pool their connections, and one that the server closes can lose a request.
        config = uvicorn.Config(
            self._enter,
            interface="asgi3",
            loop="asyncio",
            http=partial(Connection, listener.connections),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_level="error",
            timeout_keep_alive=75,
        )
        super().__init__(config)
        self._app: FastAPI | None = None
        self._backend: Backend | None = None
        self._thread = threading.Thread(target=self.run, args=([listener],), name="ringmill-http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.should_exit, self._drain_seconds = True, 0
        self.wait()
        self._log.close()

    def open(self, app: FastAPI, backend: Backend) -> None:
        backend.log = self._log.request
        self._backend, self._app = backend, app

    def wait(self) -> None:
        """Until a signal has stopped the server."""
        tidied = time.monotonic()
        while self._thread.is_alive():
            self._thread.join(0.1)  # a handler runs only when this thread wakes
            if time.monotonic() - tidied > TIDY_SECONDS:
                release_memory()
                tidied = time.monotonic()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        clock = asyncio.get_running_loop().time
        began = clock()
        while not draining.done() and clock() - began < self._drain_seconds:
            await asyncio.wait([draining], timeout=0.1)
        if self._backend:
            await asyncio.to_thread(self._backend.close, "the server is shutting down")
        await asyncio.wait([draining], timeout=_ERROR_DELIVERY_SECONDS)
        for connection in list(self.server_state.connections):  # clients that neither send nor read
            connection.transport.abort()
        await draining

    async def _enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A proxy may strip the root path or leave it on. ASGI wants it on."""
        if root := self._root:
            kept = scope["path"] == root or scope["path"].startswith(f"{root}/")
            scope["root_path"], scope["path"] = root, scope["path"] if kept else root + scope["path"]
        await self._logged(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        while not (self._app or self.should_exit or route_path(scope) == "/health"):
            await asyncio.sleep(0.05)
        if not route_path(scope):  # the page's links are relative to its folder
            app: ASGIApp = RedirectResponse(f"{self._root}/")
        else:
            message = "the server is shutting down" if self.should_exit else "the model is loading"
            app = self._app or JSONResponse(error_body(Failure(503, message)), 503, {"Retry-After": "1"})
        await app(scope, receive, send)


def bind(host: str, port: int) -> Listener:
    """Take the port before the model loads, so that a clash is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = Listener(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(2048)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise RingmillError(f"cannot listen on {host}:{port} ({reason}); choose another --host or --port") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
