"""Turns exceptions into error responses. Bad input is a 400 and never a 422 or a 5xx, which clients would retry."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...device import RingmillError
from ..errors import EngineError, Overloaded, RequestError, Stopped
from .protocol import Failure

_UNION_MEMBER = re.compile(r"^(str|bool|[A-Z]\w+)$|\[")

ErrorBody = Callable[[Failure], Mapping[str, Any]]


def route_path(scope: Scope) -> str:
    """The path without the prefix that a proxy serves it under."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def install(app: FastAPI, by_path: Mapping[str, ErrorBody], default: ErrorBody) -> None:
    """An error has the shape of the protocol that owns its path."""
    app.state.error_body = lambda path: by_path.get(path, default)
    for kind in (RingmillError, EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)


def error_response(scope: Scope, failure: Failure) -> Response:
    body = scope["app"].state.error_body(route_path(scope))(failure)
    # ASCII, because a message may quote a lone surrogate.
    return Response(json.dumps(body), failure.status, failure.headers, "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    return error_response(request.scope, classify(error))


def classify(error: Exception) -> Failure:
    if isinstance(error, RequestError):
        message = str(error) if (error.param or "") in str(error) else f"{error.param}: {error}"
        return Failure(404 if error.code == "model_not_found" else 400, message, error.param, error.code)
    if isinstance(error, RingmillError):
        return Failure(400, str(error))
    if isinstance(error, Overloaded):
        return Failure(429, str(error), code="queue_full", headers={"Retry-After": "1"})
    if isinstance(error, Stopped):
        return Failure(503, str(error))
    if isinstance(error, RequestValidationError):
        return Failure(400, *_explain(error.errors()))
    if isinstance(error, HTTPException):
        if isinstance(cause := error.__cause__, UnicodeDecodeError):
            return Failure(400, f"the body is not valid UTF-8: {cause.reason} at byte {cause.start}")
        return Failure(error.status_code, error.detail, headers=error.headers)
    return Failure(500, str(error) if isinstance(error, EngineError) else "internal error; see the server's log")


def _explain(problems: Sequence[Any]) -> tuple[str, str | None]:
    """A message and a field name for the first thing that is wrong."""
    first = problems[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}", None
    if len(first["loc"]) < 2 and first["type"] == "value_error":
        return f"the body: {first['msg'].removeprefix('Value error, ')}", None
    if len(first["loc"]) < 2:
        return "the body must be a JSON object, sent with Content-Type: application/json", None
    # A union has a problem for each of its members. The deepest ones belong to the member that the client meant.
    own = [
        (_path(problem["loc"]), problem["msg"].removeprefix("Value error, "))
        for problem in problems[:50]
        if problem["loc"][1] == first["loc"][1]
    ]
    path = max((path for path, _ in own), key=len)
    reasons = dict.fromkeys(reason[0].lower() + reason[1:] for other, reason in own if other == path)
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return f"{where:.200}: {', or '.join(reasons)}", str(path[0])


def _path(location: Sequence[str | int]) -> list[str | int]:
    """Without "body", and without the names that pydantic gives to the members of a union."""
    return [part for part in location[1:] if isinstance(part, int) or not _UNION_MEMBER.search(part)]
