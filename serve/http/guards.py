"""What a request must pass before any route sees it: the API key, and limits on its body."""

import asyncio
import hashlib
import hmac
from collections.abc import Mapping
from contextlib import AsyncExitStack

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import Overloaded
from ..json_limits import MAX_BODY_BYTES, excess
from ..protocols.failures import Failure, classify
from ..tenant import Tenant
from .access_log import log_entry
from .errors import error_response, route_path

MAX_HELD_BYTES = 128 << 20
_LARGE_BYTES, _LARGE_BODIES_AT_ONCE = 64 << 10, 2
STATIC = "/static"

_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
_TOO_LARGE = Failure(413, f"the body is larger than this server's limit of {MAX_BODY_BYTES} bytes")
_NO_ROOM = classify(Overloaded("this server is holding as many large bodies as it can"))


class RequireKey:
    """Puts the key's tenant in the ASGI scope's state, as "tenant"."""

    def __init__(self, app: ASGIApp, keys: Mapping[str, str]) -> None:
        # Digests are compared because they all have one length, so the time taken does not reveal a key's length.
        self._app = app
        self._tenants = {hashlib.sha256(key.encode()).digest(): Tenant.of(name, key) for name, key in keys.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = route_path(scope)
        if tenant := self._tenant(scope):
            log_entry(scope).tenant, scope["state"]["tenant"] = tenant.name, tenant
        if tenant or path in _OPEN_PATHS or path.startswith(f"{STATIC}/"):
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key: KEY"
        failure = Failure(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
        await error_response(scope, failure)(scope, receive, send)

    def _tenant(self, scope: Scope) -> Tenant | None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
        digests = (hashlib.sha256(key.strip().encode("latin-1")).digest() for key in keys)
        found = [self._tenants[known] for own in digests for known in self._tenants if hmac.compare_digest(own, known)]
        return found[0] if found else None


class LimitBody:
    """Reads the whole body before the route does. Large bodies share a budget, so small ones never wait for them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0  # bytes of large bodies, from their arrival until their replies have been sent
        self._preparing = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = Headers(scope=scope).get("content-length", "")
        size, more, parts = int(declared) if declared.isdigit() else 0, True, []
        received = counted = 0
        try:
            while more and size <= MAX_BODY_BYTES and (not counted or self._held <= MAX_HELD_BYTES):
                message = await receive()
                if message["type"] == "http.disconnect":
                    return
                parts.append(message.get("body", b""))
                received, more = received + len(parts[-1]), message.get("more_body", False)
                size = max(size, received)
                if received > _LARGE_BYTES:
                    self._held, counted = self._held + received - counted, received
            if not more and size <= MAX_BODY_BYTES:
                parts[:] = [b"".join(parts)]
                return await self._pass_on(scope, parts[0], receive, send)
        finally:
            self._held -= counted
        parts.clear()
        await error_response(scope, _TOO_LARGE if size > MAX_BODY_BYTES else _NO_ROOM)(scope, receive, send)

    async def _pass_on(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as preparing:
            if len(body) > _LARGE_BYTES:
                await preparing.enter_async_context(self._preparing)
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                if unread:
                    return unread.pop()
                await preparing.aclose()  # a route listens for a hang-up once its request is prepared
                return await receive()

            problem = await run_in_threadpool(excess, body) if len(body) > _LARGE_BYTES else body and excess(body)
            app = error_response(scope, Failure(400, f"the body {problem}")) if problem else self._app
            await app(scope, replay, send)
