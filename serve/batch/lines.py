"""Reads a batch file's lines, and says what is wrong with the bad ones."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...device import RingmillError
from ..errors import quoted
from ..json_limits import MAX_BODY_BYTES, excess
from .bare import urls_for

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank")


class Problem(NamedTuple):
    code: str
    message: str


class Line(NamedTuple):
    number: int  # as an editor counts them
    text: bytes
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] | None = None
    problem: Problem | None = None


def read_lines(path: Path) -> Iterator[Line]:
    """All but the blank ones."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
                text = line.encode(errors="surrogateescape")
                while len(line) > MAX_BODY_BYTES and not line.endswith("\n"):
                    line = file.readline(MAX_BODY_BYTES + 1)
                if len(text) > MAX_BODY_BYTES:
                    yield Line(number, b"", problem=Problem("invalid_json", f"it is over {MAX_BODY_BYTES} bytes long"))
                elif text := text.removeprefix(codecs.BOM_UTF8).strip():  # files that were joined have one each
                    yield parse(number, text)
    except OSError as error:
        raise RingmillError(f"{path} cannot be read ({error.strerror})") from None


def parse(number: int, text: bytes) -> Line:
    def bad(code: str, message: str, custom_id: str | int | None = None) -> Line:
        return Line(number, text, custom_id, problem=Problem(code, message))

    if problem := excess(text):
        return bad("invalid_json", f"it {problem}")
    try:
        request = json.loads(text.decode())
    except UnicodeDecodeError as error:
        return bad("invalid_json", f"it is not UTF-8, from byte {error.start + 1} on; save the file as UTF-8")
    except json.JSONDecodeError as error:
        return bad("invalid_json", f"it is not valid JSON: {error.msg}, column {error.colno}")
    if not isinstance(request, dict):
        return bad("invalid_json", "it is not a JSON object")
    custom_id, method, url, body = map(request.get, ("custom_id", "method", "url", "body"))
    urls = [] if "body" in request else urls_for(request)
    if urls:  # the line is the body itself
        custom_id = str(number) if custom_id is None else custom_id
        body = {name: value for name, value in request.items() if name not in ("custom_id", "method", "url")}
        url = urls[0] if url is None and len(urls) == 1 else url
    elif custom_id is None and body is None:
        return bad(
            "invalid_request", "it needs messages, a prompt, an input or a query, or else a custom_id, a url and a body"
        )
    if type(custom_id) not in (str, int) or custom_id == "":
        return bad("invalid_request", "it needs a custom_id, which is a string that no other line has")
    if method not in (None, "POST"):
        return bad("invalid_request", f"method is {quoted(method)}; it must be POST", custom_id)
    if url is None and urls:
        return bad("invalid_url", f'it could be for {" or ".join(urls)}; add one as its "url"', custom_id)
    if url not in URLS:
        return bad("invalid_url", f"url is {quoted(url)}; choose one of {', '.join(URLS)}", custom_id)
    if not isinstance(body, dict):
        return bad("invalid_request", "it needs a body, which is a JSON object", custom_id)
    return Line(number, text, custom_id, str(url), body)
