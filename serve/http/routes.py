"""Makes a route of each endpoint that the protocols declare."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from ..protocols.endpoint import Answer, Endpoint
from ..protocols.failures import ErrorShape
from ..protocols.served import Loading, Models
from ..registry.registry import Registry
from ..tenant import ANYONE
from .access_log import CLIENT_LEFT, log_entry
from .transport import AnswerReply, JsonReply, until_hangup


class _Utf8Request(Request):
    async def json(self) -> Any:
        """Given bytes, the parser would guess their encoding, and could read what the limits on JSON did not see."""
        try:
            return json.loads((await self.body()).decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise HTTPException(400, f"the body is not valid UTF-8: {error.reason} at byte {error.start}") from None
        except json.JSONDecodeError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error.msg} at character {error.pos}") from None


class _Utf8Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_utf8(request: Request) -> Response:
            return await handle(_Utf8Request(request.scope, request.receive))

        return handle_utf8


class _AnyTypeRoute(_Utf8Route):
    """A web page can send such a body without asking first. It has no key, and origins.py refuses it otherwise."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        await super().handle(scope, receive, send)


def documented(errors: ErrorShape) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": errors.schema} for status in ("4XX", "5XX")}


def protocol_routes(endpoints: Iterable[Endpoint], registry: Registry) -> APIRouter:
    router = APIRouter(route_class=_Utf8Route)
    for endpoint in endpoints:
        responses = documented(endpoint.errors)
        if endpoint.stream:
            responses[200] = {"content": {endpoint.stream: {"schema": {"type": "string"}}}}
        router.add_api_route(
            endpoint.path,
            _function(endpoint, registry),
            methods=[endpoint.method],
            name=endpoint.handle.__name__,
            description=inspect.getdoc(endpoint.handle),
            response_model=endpoint.reply,
            responses=responses,
            route_class_override=_AnyTypeRoute if endpoint.any_type else None,
        )
    return router


def _function(endpoint: Endpoint, registry: Registry) -> Callable[..., Any]:
    async def visit(request: Request) -> AsyncIterator[Models]:
        """It ends once the reply has been sent."""
        tenant = request.scope.get("state", {}).get("tenant", ANYONE)
        with Models(registry, tenant, bool(endpoint.queues or endpoint.stream)) as models:
            try:
                yield models
            finally:
                log_entry(request.scope).model = models.lease.entry.name if models.lease else ""

    async def respond(request: Request, models: Models, **arguments: Any) -> Any:
        handle = partial(endpoint.handle, models, **arguments)
        while True:
            try:
                # What a path names may be kept in another process.
                reply = await run_in_threadpool(handle) if endpoint.body or request.path_params else handle()
                break
            except Loading as loading:  # the wait takes no thread, so any number of requests can do it
                if not await until_hangup(asyncio.wrap_future(loading.done), request.receive):
                    return Response(status_code=CLIENT_LEFT)
        if isinstance(reply, Answer):
            return AnswerReply(reply, endpoint.stream)
        return JsonReply(reply) if isinstance(reply, Iterator) else reply

    first, *rest = inspect.signature(endpoint.handle).parameters.values()
    ours = (
        first.replace(name="request", annotation=Request),
        first.replace(annotation=Annotated[Models, Depends(visit)]),
    )
    respond.__signature__ = inspect.Signature([*ours, *rest])  # type: ignore[attr-defined]  # tells FastAPI what to parse
    return respond
