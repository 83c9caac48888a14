"""What `ringmill serve` says once it is ready."""

import sys
from typing import Any

from ..device.arrays import ceil_div
from ..device.store.folder import cache_folder
from ..ops import PAGE
from ..serve import Engine
from ..serve.loading.card import Card
from ..serve.loading.memory import bytes_per_page
from ..serve.registry.entry import Entry, Spec
from ..serve.registry.registry import Registry
from ..serve.sizes import format_size
from .tables import expert_note

_ABILITIES = ("chat", "generate", "tools", "think", "infill", "embed", "rerank")  # in the order to name them


def summarise(registry: Registry, tenants: list[str], url: str) -> None:
    entry, engine = registry.default, registry.default.engine
    lines: list[tuple[str, Any]]
    if engine and not registry.several and engine.model.card.kv:
        lines = [*decoder_lines(engine, entry.name).items()]
    else:
        lines = [("memory", registry.budget and f"{format_size(registry.budget)} for all models")]
        lines += [("model", _model(each)) for each in registry.entries]
    _say(lines, tenants, url)


def summarise_replicas(specs: list[Spec], count: int, tenants: list[str], url: str) -> None:
    _say([*(("model", spec.names[0]) for spec in specs), ("replicas", count)], tenants, url)


def _say(lines: list[tuple[str, Any]], tenants: list[str], url: str) -> None:
    lines += [("tenants", len(tenants) > 1 and ", ".join(tenants)), ("serving", url)]
    print("\n".join(f"{name:9}{value}" for name, value in lines if value), file=sys.stderr, flush=True)


def _model(entry: Entry) -> str:
    if not (card := entry.card):
        return entry.problem or entry.name
    others = [*dict.fromkeys(name for name in entry.spec.names if name != entry.name), *entry.settings.adapters()]
    names = entry.name + f" (also {', '.join(others)})" * bool(others)
    state = "loaded" if entry.engine else "loads when asked for"
    return f"{names}: {_abilities(card)}; {format_size(card.nbytes)}; context {card.context:,}; {state}"


def _abilities(card: Card) -> str:
    return ", ".join(
        [*(each for each in _ABILITIES if each in card.abilities), *sorted(card.abilities - {*_ABILITIES})]
    )


def decoder_lines(engine: Engine, name: str) -> dict[str, Any]:
    model = engine.decoder
    capacity = model.capacity
    limited = capacity.context < model.config.max_positions and model.settings.max_context is None
    context = f"{capacity.context:,}" + (
        f" of {model.config.max_positions:,}; raise --kv-memory for more" if limited else ""
    )
    windows = ", or more where layers have windows" * any(layer.window for layer in model.config.layer_pattern)
    kv_format = f"{capacity.kv_format.name} " * capacity.kv_format.scaled
    defaults = model.defaults.sampling | {"max_tokens": model.defaults.max_tokens}
    return {
        "model": name if name == model.name else f"{model.name} as {name}",
        "device": str(model.device),
        "weights": f"{format_size(model.weight_bytes)}, {model.weights}{expert_note(model.expert_memory)}",
        "draft": model.draft and f"{model.draft}, {format_size(model.draft_bytes)}",
        "adapters": ", ".join(model.adapters),
        "KV cache": f"{capacity.pages // len(capacity.windows) * PAGE:,} {kv_format}tokens{windows}; context {context}",
        "states": capacity.state_pages and _states(engine),
        "KV disk": (size := model.settings.size("kv_disk"))
        and f"{format_size(size)} in {cache_folder(model.settings.cache)}",
        "defaults": ", ".join(f"{name} {value}" for name, value in defaults.items() if value is not None),
        "chat": model.chat.template.problem,
    }


def _states(engine: Engine) -> str:
    capacity = engine.decoder.capacity
    size = format_size(capacity.state_pages * bytes_per_page(engine.decoder.config, capacity.kv_format, 1))
    tokens = ceil_div(capacity.state_pages, len(capacity.windows)) * PAGE
    return f"{size} for each running answer and each snapshot, or {tokens:,} of those tokens"
