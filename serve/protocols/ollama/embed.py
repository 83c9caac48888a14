"""/api/embed, and the older /api/embeddings, which takes one text."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from ...engine.limits import SERVER_LIMITS
from ...engine.request import Request
from ...errors import RequestError
from ...results import Delta
from ..body import Body
from ..encoding import Json, lazy
from ..endpoint import Answer
from ..foreign_fields import EMBEDDING, Neutral
from ..generation import Strings, example
from ..openai.embeddings import MAX_INPUTS
from ..served import Models, Served
from .answer import figures
from .body import ModelRequest


class EmbedOptions(Body):
    """Clients send their sampling options here too. Those cannot change a vector."""

    num_ctx: int | None = Field(None, ge=0, description="Where `truncate` cuts, if it is below the model's context.")


class OllamaEmbedRequest(ModelRequest):
    model_config = example(input=["The sky is blue."])

    UNSUPPORTED: ClassVar[Neutral] = EMBEDDING | {"prompt": ()}

    input: str | Strings | None = None
    truncate: bool | None = Field(None, description="Cut a text that is too long, which is otherwise a 400.")
    dimensions: int | None = Field(None, description="Keep the first ones, and normalise those.")
    options: EmbedOptions | None = None


class OllamaEmbeddingRequest(ModelRequest):
    model_config = example(prompt="The sky is blue.")

    UNSUPPORTED: ClassVar[Neutral] = EMBEDDING | {"input": (), "dimensions": (0,)}

    prompt: str | None = None
    options: EmbedOptions | None = None


def embed(models: Models, body: OllamaEmbedRequest) -> Answer[Delta] | Json:
    """A vector of length 1 for each input. With no input, it only loads the model."""
    served = body.served(models, "embed")
    name, inputs = body.model or served.name, [body.input] if isinstance(body.input, str) else body.input
    if not (body.input and inputs):
        return {"model": name, "embeddings": []}
    if len(inputs) > MAX_INPUTS:
        raise RequestError(f"input has {len(inputs)} entries; give at most {MAX_INPUTS}", "input")
    context = served.engine.model.card.context
    cut = min((body.options and body.options.num_ctx) or context, context) if body.truncate else None
    return _Vectors(served, _prepared(served, inputs, body.dimensions or None, cut), name)


def embed_one(models: Models, body: OllamaEmbeddingRequest) -> Answer[Delta] | Json:
    """The vector of one text, which is never cut."""
    served = body.served(models, "embed")
    return _Vector(served, _prepared(served, [body.prompt], None, None)) if body.prompt else {"embedding": []}


def _prepared(served: Served, texts: Sequence[str], dimensions: int | None, cut: int | None) -> Request[Delta]:
    return served.engine.prepare_embedding(texts, dimensions, {"model": served.adapter}, SERVER_LIMITS, truncate=cut)


class _Vectors(Answer[Delta]):
    def __init__(self, served: Served, request: Request[Delta], model: str) -> None:
        super().__init__(served, request)
        self._model = model

    def whole(self, results: list[Delta]) -> Mapping[str, Any]:
        vectors, all_figures = lazy(vector.tolist() for vector in self.request.embeddings()), figures(self.request)
        own = {name: all_figures[name] for name in ("total_duration", "load_duration", "prompt_eval_count", "timings")}
        return {"model": self._model, "embeddings": vectors} | own


class _Vector(Answer[Delta]):
    def whole(self, results: list[Delta]) -> Mapping[str, Any]:
        return {"embedding": self.request.embeddings()[0].tolist()}
