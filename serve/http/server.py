"""The listening socket and the uvicorn server around the app."""

import socket

import uvicorn
from fastapi import FastAPI

from ...device import RingmillError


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


def make_server(app: FastAPI) -> uvicorn.Server:
    # Clients pool their connections, and one that the server closes first can lose a request.
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_keep_alive=75))
