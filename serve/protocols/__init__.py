"""Wire formats. Each turns a body into a request and events into a reply, and knows no web framework."""

from . import infill, render, rerank, tokenizer
from .anthropic import endpoints as messages
from .endpoint import Endpoint
from .ollama import endpoints as ollama
from .openai import chat, completions, embeddings, models
from .responses.endpoints import response_endpoints


def endpoints() -> list[Endpoint]:
    """For one server or batch job, which has stored responses of its own."""
    openai = [*completions.ENDPOINTS, *chat.ENDPOINTS, *response_endpoints(), *embeddings.ENDPOINTS]
    others = [*messages.ENDPOINTS, *ollama.ENDPOINTS, *infill.ENDPOINTS, *rerank.ENDPOINTS]
    return [*openai, *others, *tokenizer.ENDPOINTS, *render.ENDPOINTS, *models.ENDPOINTS]
