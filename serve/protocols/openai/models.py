"""OpenAI's /v1/models."""

from typing import Literal

from typing_extensions import TypedDict

from ..endpoint import Endpoint
from ..served import Models


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None  # null if its files cannot be read
    loaded: bool
    abilities: list[str]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def list_models(models: Models) -> ModelList:
    return {"object": "list", "data": [get_model(models, name) for name in models.registry.by_name]}


def get_model(models: Models, model: str) -> ModelCard:
    entry = models.entry(model)
    card = entry.card
    return {
        "id": model or entry.name,
        "object": "model",
        "created": models.registry.created,
        "owned_by": "ringmill",
        "max_model_len": card.context if card else None,
        "loaded": entry.engine is not None,
        "abilities": sorted(card.abilities if card else ()),
    }


ENDPOINTS = [
    Endpoint("GET", "/v1/models", list_models, reply=ModelList),
    Endpoint("GET", "/v1/models/{model:path}", get_model, reply=ModelCard),
]
