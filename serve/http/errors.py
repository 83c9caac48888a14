"""Every failure in OpenAI's shape. Bad input is a 400 and never a 422 or a 5xx, which clients would retry."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ...device import RingmillError
from ..errors import EngineError, Overloaded, RequestError, Stopped
from .replies import Error

_FORM = re.compile(r"^(str|bool|[A-Z]\w+)$|\[")
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Error:
    return {
        "error": {"message": message, "type": _TYPES.get(status, "invalid_request_error"), "param": param, "code": code}
    }


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    # ASCII, because a message may quote a lone surrogate.
    return Response(json.dumps(error_body(status, message, param, code)), status, headers, "application/json")


def install(app: FastAPI) -> None:
    for kind in (RingmillError, EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        message = str(error) if (error.param or "") in str(error) else f"{error.param}: {error}"
        return error_response(404 if error.code == "model_not_found" else 400, message, error.param, error.code)
    if isinstance(error, RingmillError):
        return error_response(400, str(error))
    if isinstance(error, Overloaded):
        return error_response(429, str(error), code="queue_full", headers={"Retry-After": "1"})
    if isinstance(error, Stopped):
        return error_response(503, str(error))
    if isinstance(error, RequestValidationError):
        return error_response(400, *_explain(error.errors()))
    if isinstance(error, HTTPException):
        if isinstance(cause := error.__cause__, UnicodeDecodeError):
            return error_response(400, f"the body is not valid UTF-8: {cause.reason} at byte {cause.start}")
        return error_response(error.status_code, error.detail, headers=error.headers)
    return error_response(500, str(error) if isinstance(error, EngineError) else "internal error; see the server's log")


def _explain(problems: Sequence[Any]) -> tuple[str, str | None]:
    """A message and a field name for the first thing that is wrong."""
    first = problems[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}", None
    if len(first["loc"]) < 2:
        return "the body must be a JSON object, sent with Content-Type: application/json", None
    # A field that may take several forms has a problem for each. The deepest belong to the form the client meant.
    own = [
        (_path(problem["loc"]), problem["msg"].removeprefix("Value error, "))
        for problem in problems[:50]
        if problem["loc"][1] == first["loc"][1]
    ]
    path = max((path for path, _ in own), key=len)
    reasons = dict.fromkeys(reason[0].lower() + reason[1:] for other, reason in own if other == path)
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return f"{where}: {', or '.join(reasons)}", str(path[0])


def _path(location: Sequence[str | int]) -> list[str | int]:
    """Without "body", and without the names that pydantic gives to the forms of a union."""
    return [part for part in location[1:] if isinstance(part, int) or not _FORM.search(part)]
