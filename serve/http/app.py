"""The routes. Those that tokenise are plain functions, which FastAPI runs off the event loop."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Response

from ..errors import RequestError
from ..loop import Loop
from . import chat, completions, errors, replies
from .answer import Answer, Doorbell
from .requests import ChatRequest, CompletionRequest

_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}


def create_app(loop: Loop) -> FastAPI:
    core, doorbell = loop.core, Doorbell()
    failures: dict[int | str, dict[str, Any]] = {status: {"model": replies.Error} for status in ("4XX", "5XX")}
    app = FastAPI(title="ringmill", version=version("ringmill"), responses=failures, redoc_url=None)
    errors.install(app)
    card: replies.ModelCard = {
        "id": core.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ringmill",
        "max_model_len": core.capacity.context,
    }

    def check_model(name: str | None) -> None:
        if name and name != core.name:
            raise RequestError(f"model is {name!r:.200}; this server has {core.name!r}", "model", "model_not_found")

    @app.post("/v1/completions", response_model=replies.Completion, responses=_STREAM)
    def create_completion(body: CompletionRequest) -> Response:
        """Continue one prompt or a batch, given as text or as token ids."""
        check_model(body.model)
        return Answer(loop, doorbell, body, *completions.plan(core, body))

    @app.post("/v1/chat/completions", response_model=replies.ChatCompletion, responses=_STREAM)
    def create_chat_completion(body: ChatRequest) -> Response:
        """Write the next message of a conversation."""
        check_model(body.model)
        return Answer(loop, doorbell, body, *chat.plan(core, body))

    @app.get("/v1/models")
    async def list_models() -> replies.ModelList:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str) -> replies.ModelCard:
        check_model(model)
        return card

    @app.get("/health")
    async def health() -> replies.Health:
        """503 once the engine has stopped."""
        if loop.stopped:
            raise HTTPException(503, loop.stopped)
        return {"status": "ok"}

    return app
