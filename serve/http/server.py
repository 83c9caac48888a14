"""The listening socket and the uvicorn server around the app."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from ...device import RingmillError
from ..engine.engine import Engine

_ERROR_DELIVERY_SECONDS = 2  # for errors to reach clients once the engine has stopped


class Server(uvicorn.Server):
    """SIGTERM lets open requests finish, for up to `drain_seconds`. Ctrl-C ends them at once, each with an error."""

    def __init__(self, app: FastAPI, engine: Engine, drain_seconds: float) -> None:
        # Clients pool their connections, and one that the server closes first can lose a request.
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=75))
        self._engine, self._drain_seconds = engine, drain_seconds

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
        await asyncio.to_thread(self._engine.close, "the server is shutting down")
        await asyncio.wait([draining], timeout=_ERROR_DELIVERY_SECONDS)
        for connection in list(self.server_state.connections):  # clients that neither send nor read
            connection.transport.abort()
        await draining


def bind(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, so that a clash is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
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
