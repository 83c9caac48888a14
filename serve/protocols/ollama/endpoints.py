"""Chats and generates, and lists all of Ollama's routes."""

from functools import partial

from ...engine.limits import SERVER_LIMITS
from ...errors import RequestError
from ...text.infill import infill_of
from ..encoding import Json
from ..endpoint import Endpoint
from ..served import Models
from .answer import ERRORS, NDJSON, ChatAnswer, GenerateAnswer, heading
from .body import ModelRequest
from .embed import OllamaEmbeddingRequest, OllamaEmbedRequest, embed, embed_one
from .models import OllamaShowRequest, get_version, list_loaded, list_tags, show_model
from .request import OllamaChatRequest, OllamaGenerateRequest


def chat(models: Models, body: OllamaChatRequest) -> ChatAnswer | Json:
    """Write the next message. With no messages, it only loads the model, or unloads it if `keep_alive` is 0."""
    if not body.messages:
        return _load_or_unload(models, body) | ChatAnswer.NOTHING
    served = body.served(models, "chat")
    conversation, sampling = body.conversation(served), body.sampling(served)
    return ChatAnswer(served, body, served.prepare_chat(conversation, sampling, body.grammar()))


def generate(models: Models, body: OllamaGenerateRequest) -> GenerateAnswer | Json:
    """Answer a prompt. With none, it only loads the model, or unloads it if `keep_alive` is 0."""
    if not (body.prompt or body.suffix or body.images):
        return _load_or_unload(models, body) | GenerateAnswer.NOTHING
    served = body.served(models, "generate")
    engine, sampling, grammar = served.engine, body.sampling(served), body.grammar()
    texts: list[str] = []
    if body.suffix:
        body.check_untemplated("a prompt with a suffix has none")
        infill = infill_of(engine.model.tokenizer, "suffix")
        prompt = infill.prompt(body.prompt or "", body.suffix, engine.model.card.context)
        request = engine.prepare([prompt], infill.sampling(sampling), grammar, limits=SERVER_LIMITS)
    elif body.raw or engine.model.card.template is None:
        body.check_untemplated("a raw prompt has none" if body.raw else f"{served.name} has none")
        request = engine.prepare([body.prompt or ""], sampling, grammar, limits=SERVER_LIMITS)
    else:
        texts = body.texts()
        request = served.prepare_chat(body.conversation(served, texts), sampling, grammar)
    return GenerateAnswer(served, body, request, texts)


def _load_or_unload(models: Models, body: ModelRequest) -> Json:
    body.check_supported()
    entry, unloading = models.entry(body.model), body.keep_seconds() == 0
    if not unloading:
        body.served(models)
    elif entry.fixed:
        problem = f"keep_alive is 0, but {entry.settings.device} cannot unload {entry.name}; stop the server to free it"
        raise RequestError(problem, "keep_alive")
    else:
        models.registry.expire(entry)
    return heading(body.model or entry.name) | {"done": True, "done_reason": "unload" if unloading else "load"}


def change_models(models: Models) -> Json:
    """Always refused: only whoever runs the server chooses its models."""
    raise RequestError(
        "a request cannot change this server's models; on the server, download one with `ringmill pull MODEL`, "
        "and name it in `ringmill serve` or its --config"
    )


def upload_blob(models: Models, digest: str) -> Json:
    """Always refused, as other changes to the models are."""
    return change_models(models)


_endpoint = partial(Endpoint, errors=ERRORS, any_type=True)  # Ollama's examples use a plain `curl -d`
ENDPOINTS = [
    _endpoint("POST", "/api/chat", chat, OllamaChatRequest, stream=NDJSON),
    _endpoint("POST", "/api/generate", generate, OllamaGenerateRequest, stream=NDJSON),
    _endpoint("POST", "/api/embed", embed, OllamaEmbedRequest, queues=True),
    _endpoint("POST", "/api/embeddings", embed_one, OllamaEmbeddingRequest, queues=True),
    _endpoint("POST", "/api/show", show_model, OllamaShowRequest),
    _endpoint("GET", "/api/tags", list_tags),
    _endpoint("GET", "/api/ps", list_loaded),
    _endpoint("GET", "/api/version", get_version),
    *(_endpoint("POST", f"/api/{verb}", change_models) for verb in ("pull", "push", "create", "copy")),
    _endpoint("DELETE", "/api/delete", change_models),
    _endpoint("POST", "/api/blobs/{digest}", upload_blob),
]
