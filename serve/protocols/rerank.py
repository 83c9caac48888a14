"""/v1/rerank, in the shape that Cohere's and Jina's clients use."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from ..engine.limits import SERVER_LIMITS
from ..engine.request import Request
from ..errors import RequestError
from ..results import Delta, Timings
from .body import Body
from .encoding import lazy
from .endpoint import Answer, Endpoint
from .foreign_fields import Neutral
from .generation import example
from .openai.embeddings import MAX_INPUTS, EmbeddingUsage, Truncation
from .served import Models, Served


class RerankRequest(Body):
    model_config = example(query="What colour is the sky?", documents=["Grass is green.", "The sky is blue."])

    UNSUPPORTED: ClassVar[Neutral] = {
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "truncation_side": ("right",),
        "use_activation": (True,),
        **dict.fromkeys(("truncate", "truncation", "raw_scores", "return_embeddings"), (False,)),
        **dict.fromkeys(("relevant_spans", "max_doc_length", "max_tokens_per_query", "top_k"), ()),
    }

    model: str | None = None
    query: str
    documents: Annotated[
        list[str | dict[str, Any]], Field(fail_fast=True, description="Texts, or objects with a text.")
    ]
    top_n: int | None = Field(None, ge=0, description="Return only the best ones; 0 means all.")
    return_documents: bool | None = None
    max_tokens_per_doc: int | None = Field(None, description="Cut each document to this many tokens, or to what fits.")
    truncate_prompt_tokens: Truncation = None
    instruction: str | None = Field(None, description="What makes a document relevant, for a model that can be told.")
    priority: int | None = None
    cache_salt: str | None = None

    def texts(self) -> list[str]:
        if not 0 < len(self.documents) <= MAX_INPUTS:
            raise RequestError(f"documents has {len(self.documents)} entries; give 1 to {MAX_INPUTS}", "documents")
        texts = []
        for index, document in enumerate(self.documents):
            if not isinstance(text := document if isinstance(document, str) else document.get("text"), str):
                raise RequestError(f'documents[{index}] has no text; give a string or {{"text": ...}}', "documents")
            texts.append(text)
        return texts


class Document(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: EmbeddingUsage
    meta: dict[str, dict[str, int]]
    timings: Timings


def rerank(models: Models, body: RerankRequest) -> Answer[Delta]:
    """Each document's relevance to the query, from 0 to 1, best first."""
    served = models.find(body.model, "rerank")
    body.check_supported()
    scheduling = {"model": served.adapter, "priority": body.priority, "cache_salt": body.cache_salt}
    texts, options = body.texts(), (body.truncate_prompt_tokens, body.max_tokens_per_doc, body.instruction)
    request = served.engine.prepare_rerank(body.query, texts, scheduling, SERVER_LIMITS, *options)
    return RerankAnswer(served, request, body.top_n or None, texts if body.return_documents else None)


class RerankAnswer(Answer[Delta]):
    def __init__(self, served: Served, request: Request[Delta], top_n: int | None, texts: list[str] | None) -> None:
        super().__init__(served, request)
        self._model, self._top_n, self._texts = served.name, top_n, texts

    def whole(self, results: list[Delta]) -> Mapping[str, Any]:
        scores, tokens = self.request.scores(), self.request.usage.prompt_tokens
        best = np.argsort(-scores, kind="stable")[: self._top_n].tolist()
        return {
            "id": f"rerank-{secrets.token_hex(16)}",
            "model": self._model,
            "results": lazy(self._entry(index, float(scores[index])) for index in best),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},  # where Cohere's clients look
            "timings": vars(self.request.timings),
        }

    def _entry(self, index: int, score: float) -> Ranked:
        entry: Ranked = {"index": index, "relevance_score": score}
        if self._texts:
            entry["document"] = {"text": self._texts[index]}
        return entry


# Cohere's second client uses /v2, and clients made for vLLM or llama-server may use the bare path.
ENDPOINTS = [
    Endpoint("POST", f"{version}/rerank", rerank, RerankRequest, Ranking, queues=True) for version in ("/v1", "/v2", "")
]
