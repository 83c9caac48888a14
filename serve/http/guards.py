"""What a request must pass before any route sees it: the API key, and limits on its body."""

import hashlib
import hmac
import re

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import error_response
from .protocol import Failure

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
STATIC = "/static"

_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        # Digests are compared because they all have one length, so the time taken does not reveal the key's length.
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith(f"{STATIC}/") or self._has_key(scope):
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        failure = Failure(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
        await error_response(scope, failure)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"


class LimitBody:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = Headers(scope=scope).get("content-length", "")
        size, more, body = int(declared) if declared.isdigit() else 0, True, bytearray()
        while more and size <= MAX_BODY_BYTES:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            size, more = max(size, len(body)), message.get("more_body", False)

        app = self._app
        if size > MAX_BODY_BYTES:
            app = error_response(
                scope, Failure(413, f"the body is larger than this server's limit of {MAX_BODY_BYTES} bytes")
            )
        elif (
            body.count(b"[") + body.count(b"{") > MAX_NESTING and await run_in_threadpool(_nesting, body) > MAX_NESTING
        ):
            app = error_response(
                scope, Failure(400, f"the body nests deeper than this server's limit of {MAX_NESTING} levels")
            )
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]
        del body

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await app(scope, replay, send)


def _nesting(body: bytearray) -> int:
    """How deep the JSON goes, found without recursion: the parsers behind this would overflow their stacks."""
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int((2 * opens.astype(np.int8) - 1).cumsum(dtype=np.int32).max(initial=0))
