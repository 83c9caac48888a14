"""Sends errors, the framework's own included, each in the shape of the protocol that owns its path."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...device import RingmillError
from ..errors import EngineError
from ..protocols.failures import OPENAI_ERRORS, Failure, classify, explain


def route_path(scope: Scope) -> str:
    """The path without the prefix that a proxy serves it under."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def error_response(scope: Scope, failure: Failure) -> Response:
    path = getattr(scope.get("route"), "path", None) or route_path(scope)
    body = scope["app"].state.error_shapes.get(path, OPENAI_ERRORS).write(failure)
    # ASCII, because a message may quote a lone surrogate.
    return Response(json.dumps(body), failure.status, failure.headers, "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(request.scope, Failure(error.status_code, error.detail, headers=error.headers))
    if isinstance(error, RequestValidationError):  # each location begins with "body" or "query"
        error = explain([problem | {"loc": problem["loc"][1:]} for problem in error.errors()])
    return error_response(request.scope, classify(error))


_HANDLED = RingmillError, EngineError, RequestValidationError, HTTPException, Exception
HANDLERS: dict[Any, Any] = dict.fromkeys(_HANDLED, _handle)
