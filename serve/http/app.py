"""The routes. Those that tokenise or compile grammars are plain functions, which FastAPI runs off the event loop."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..errors import RequestError
from ..loop import Loop
from ..profile.profiler import Profiler
from ..tools import FORMATS, detect_format
from . import chat, completions, errors, guards, profiling, replies, tokens
from .answer import Answer, Doorbell
from .requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest

_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}
_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
_FAILURES: dict[int | str, dict[str, Any]] = {status: {"model": replies.Error} for status in ("4XX", "5XX")}


@dataclass(frozen=True)
class Options:
    api_key: str | None = None
    cors_origins: Sequence[str] = ()
    tool_format: str | None = None  # by default, whichever the chat template speaks of
    aliases: Sequence[str] = ()  # further names that the model answers to
    profiler: Profiler | None = None


def create_app(loop: Loop, options: Options) -> FastAPI:
    app = FastAPIOffline(
        title="ringmill",
        version=version("ringmill"),
        responses=_FAILURES,
        redoc_url=None,
        static_url=f"{guards.STATIC}/docs",
        # Only tells the OpenAPI page about the key. RequireKey checks it, before the body is read.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if options.api_key else [],
    )
    errors.install(app)
    _add_routes(app, loop, options)
    profiling.add_routes(app, options.profiler)
    _add_page(app)
    app.add_middleware(guards.LimitBody)
    if options.api_key:
        app.add_middleware(guards.RequireKey, key=options.api_key)
    if options.cors_origins:  # outermost, because a browser's preflight carries no key
        allowed = list(options.cors_origins)
        app.add_middleware(CORSMiddleware, allow_origins=allowed, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


def _add_page(app: FastAPI) -> None:
    folder = Path(__file__).with_name("page")
    app.mount(f"{guards.STATIC}/page", StaticFiles(directory=folder))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        policy = "default-src 'self'; img-src data:; frame-ancestors 'none'"
        return FileResponse(folder / "index.html", headers={"content-security-policy": policy})


def _add_routes(app: FastAPI, loop: Loop, options: Options) -> None:
    core, doorbell = loop.core, Doorbell()
    tool_format = FORMATS[options.tool_format] if options.tool_format else detect_format(core.template.tool_source)
    cards: dict[str, replies.ModelCard] = {
        name: {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ringmill",
            "max_model_len": core.capacity.context,
        }
        for name in (core.name, *options.aliases)
    }

    def check_model(name: str | None) -> None:
        if name and name not in cards:
            raise RequestError(f"model is {name!r:.200}; this server has {core.name!r}", "model", "model_not_found")

    async def has_room() -> None:
        loop.check_room()  # so that a full server does not tokenise what it will refuse

    @app.post("/v1/completions", response_model=replies.Completion, responses=_STREAM, dependencies=[Depends(has_room)])
    def create_completion(body: CompletionRequest) -> Response:
        """Continue one prompt or a batch, given as text or as token ids."""
        check_model(body.model)
        return Answer(loop, doorbell, body, *completions.plan(core, body))

    @app.post(
        "/v1/chat/completions",
        response_model=replies.ChatCompletion,
        responses=_STREAM,
        dependencies=[Depends(has_room)],
    )
    def create_chat_completion(body: ChatRequest) -> Response:
        """Write the next message of a conversation."""
        check_model(body.model)
        return Answer(loop, doorbell, body, *chat.plan(core, body, tool_format))

    @app.post("/tokenize")
    def tokenize(body: TokenizeRequest) -> replies.Tokens:
        """The token ids of a `prompt`, or of `messages` as the chat route would send them."""
        check_model(body.model)
        return tokens.tokenize(core, body, tool_format)

    @app.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> replies.Text:
        check_model(body.model)
        core.check_tokens("tokens", body.tokens)
        return {"prompt": core.tokenizer.decode(body.tokens, skip_special=False)}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> replies.TokenizerInfo:
        return tokens.describe(core)

    @app.get("/v1/models")
    async def list_models() -> replies.ModelList:
        return {"object": "list", "data": list(cards.values())}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str) -> replies.ModelCard:
        check_model(model)
        return cards[model or core.name]

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> replies.Health:
        """503 once the engine has stopped."""
        if loop.stopped:
            raise HTTPException(503, loop.stopped)
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses=_TEXT)
    async def metrics() -> Response:
        """Prometheus text."""
        return Response(generate_latest(loop.metrics.registry), media_type=CONTENT_TYPE_LATEST)
