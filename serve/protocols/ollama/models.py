"""Describes the server's models from their cards, so that nothing is loaded."""

import hashlib
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from pydantic import Field

from ...engine.engine import Engine
from ...errors import Stopped
from ...loading.card import Card
from ...registry.entry import Entry
from ..body import Body
from ..encoding import Json
from ..generation import example
from ..served import LATEST, Models

API_VERSION = "0.12.11"  # clients choose features by it. This release of Ollama added logprobs
_VERSION = version("ringmill")
_CENTURY = 100 * 365 * 24 * 3600  # stands for never, since clients need a date
_CAPABILITIES = {
    "generate": "completion",
    "tools": "tools",
    "infill": "insert",
    "think": "thinking",
    "vision": "vision",
    "embed": "embedding",
}
_FILLS_IN = "{# This model takes a .Suffix #}"  # Continue looks for that word before it sends one


class OllamaShowRequest(Body):
    model_config = example(verbose=False)

    model: str | None = None
    name: str | None = Field(None, description="The older name of `model`.")


def list_tags(models: Models) -> Json:
    """Every model and adapter that a request can name."""
    return {"models": [_listed(name, entry) for name, entry in models.registry.by_name.items()]}


def list_loaded(models: Models) -> Json:
    """The models that are in memory, and when each will be unloaded if nothing uses it."""
    loaded = [(entry, engine) for entry in models.registry.entries if (engine := entry.engine)]
    return {"models": [_listed(entry.name, entry) | _in_memory(entry, engine) for entry, engine in loaded]}


def show_model(models: Models, body: OllamaShowRequest) -> Json:
    """A model's sizes, capabilities, chat template and default options."""
    body.check_supported()
    entry = models.entry(body.model or body.name)
    if not (card := entry.card):
        raise Stopped(entry.problem)
    options = {"num_ctx": card.context, **(card.sampling or {})}
    sizes = {
        "context_length": card.context,
        "embedding_length": card.hidden,
        "block_count": card.layers,
        "vocab_size": card.vocab,
    }
    general = {"architecture": card.model_type, "basename": entry.name, "parameter_count": card.parameters}
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{name.replace('repetition', 'repeat')} {value}" for name, value in options.items()),
        "template": _FILLS_IN * ("infill" in card.abilities) + (card.template or ""),
        "model_info": {f"general.{name}": value for name, value in general.items()}
        | {f"{card.model_type}.{name}": value for name, value in sizes.items()},
        **_described(entry, card),
    }


def get_version(models: Models) -> Json:
    """The release of Ollama whose API this follows, and the server's own."""
    return {"version": API_VERSION, "ringmill": _VERSION}


def _listed(name: str, entry: Entry) -> Json:
    """A model whose files cannot be read is listed too, so that a request for it tells its user why."""
    card, tagged = entry.card, name if ":" in name else name + LATEST
    facts = (name, card and (card.modified, card.parameters, card.weights))
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    listed = {"name": tagged, "model": tagged, "digest": digest, "size": card.weight_bytes if card else 0}
    return listed | (_described(entry, card) if card else {"modified_at": _date(0), "details": {}})


def _described(entry: Entry, card: Card) -> Json:
    billions = card.parameters / 1e9
    details = {
        "parent_model": "",
        "format": "gguf" if "gguf" in Path(entry.settings.model).name.lower() else "safetensors",
        "family": card.model_type,
        "families": [card.model_type],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{billions * 1000:.2f}M",
        "quantization_level": card.weights,
    }
    capabilities = [name for ability, name in _CAPABILITIES.items() if ability in card.abilities]
    return {"modified_at": _date(card.modified), "details": details, "capabilities": capabilities}


def _in_memory(entry: Entry, engine: Engine) -> Json:
    card, on_gpu = engine.model.card, "GPU" in engine.model.device.memory_name
    left = min(max(entry.expires - time.monotonic(), 0), _CENTURY)
    return {
        "size": card.nbytes,
        "size_vram": card.nbytes if on_gpu else 0,
        "context_length": card.context,
        "expires_at": _date(time.time() + left),
    }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
