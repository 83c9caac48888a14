"""ringmill serve"""

import os
import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from ..device import RingmillError
from ..device.arrays import ceil_div
from ..device.store.folder import cache_folder
from ..ops import PAGE
from ..serve import Engine
from ..serve.chat.tools.formats import TOOL_FORMATS
from ..serve.housekeeping import bound_heaps, shorten_pauses
from ..serve.loading.memory import bytes_per_page
from ..serve.loading.settings import Settings
from ..serve.registry.entry import Spec
from ..serve.registry.registry import Registry
from ..serve.sizes import format_size
from ..serve.telemetry.profile.profiler import check_folder
from .command import loads_model
from .flags import option, switch
from .interrupts import exit_on_interrupt
from .tables import expert_note

_KEY_BY_ANOTHER_NAME = re.compile(r"RINGMILL_(?!API_KEY$)(API_|AUTH_|SECRET_)?(KEY|TOKEN)(_FILE)?")


@loads_model
def serve(
    settings: Settings,
    host: Annotated[str, option("ADDRESS", "Where to listen; 0.0.0.0 for everywhere, with a key.")] = "127.0.0.1",
    port: Annotated[int, option("PORT", "0 picks a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        list[str] | None, option("NAME", "The model's name in the API; further ones are aliases.", "MODEL")
    ] = None,
    api_key: Annotated[
        str | None, option("KEY", "Clients must send this key.", "none", envvar="RINGMILL_API_KEY")
    ] = None,
    no_api_key: Annotated[bool, switch("--no-api-key", "Serve beyond loopback with no key, to anyone.")] = False,
    allowed_host: Annotated[
        list[str] | None, option("NAME", "With no key, another name for this server, as a proxy's; repeatable.", "none")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, option("URL", "A site whose pages may call the API; repeatable.", "none")
    ] = None,
    max_queue: Annotated[int, option("ANSWERS", "How many may wait; past that, requests get a 429.", min=1)] = 1024,
    drain_seconds: Annotated[int, option("SECONDS", "How long SIGTERM waits for open requests.", min=0)] = 120,
    max_step_ms: Annotated[int, option("MS", "Feed prompts in chunks of about this long; 0 is off.", min=0)] = 200,
    max_connections: Annotated[int, option("COUNT", "Past this, the longest idle one is closed.", min=1)] = 2048,
    request_seconds: Annotated[int, option("SECONDS", "How long a client may take to send a request.", min=1)] = 60,
    root_path: Annotated[
        str | None, option("PATH", "The prefix that a proxy serves it under, as in /llm.", "none")
    ] = None,
    log_format: Annotated[str, option("FORMAT", "A line on stderr for each request: text, json or off.")] = "text",
    profile: Annotated[
        Path | None, option("DIR", "Allow /start_profile and /stop_profile, which write here.", "off")
    ] = None,
    tool_format: Annotated[
        str | None, option("FORMAT", f"How the model calls tools: {', '.join(TOOL_FORMATS)}.", "the template's")
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    with exit_on_interrupt():  # other commands do not wait for the web framework to load
        from ..serve.http import origins
        from ..serve.http.access_log import LOG_FORMATS
        from ..serve.http.app import Options, create_app
        from ..serve.http.server import Server, ServerOptions, bind, is_loopback, url_of

    hosts = [origins.allowed_host(each) for each in allowed_host or ()]
    sites = [origins.cors_origin(each) for each in cors_origin or ()]
    if not all(name.strip() for name in served_model_name or ()):
        raise RingmillError("--served-model-name is empty; give a name, or leave the flag out")
    if log_format not in LOG_FORMATS:
        raise RingmillError(f"--log-format is {log_format!r}; choose one of {', '.join(LOG_FORMATS)}")
    if not re.fullmatch(r"(/[\w.~-]+)*", root_path := (root_path or "").rstrip("/"), re.ASCII):
        raise RingmillError(f"--root-path is {root_path!r}; give a path such as /llm, of letters, digits and _.~-")
    settings = replace(settings, max_queue=max_queue, max_step_ms=max_step_ms, tool_format=tool_format)
    names = served_model_name or [str(settings.model)]
    registry = Registry([Spec(settings, names)])
    if profile:
        check_folder(profile)
    spare = 128 + 2 * settings.max_users  # each running grammar has a socket
    options = ServerOptions(drain_seconds, max_connections, request_seconds, root_path, log_format, spare)
    with bind(host, port) as listener:
        _check_key(api_key, no_api_key, host, public := not is_loopback(listener))
        with Server(listener, options) as server, registry:
            engine = registry.start(progress=True).default.engine
            assert engine
            registry.default.fixed |= bool(profile)
            profiler = engine.profiler(profile) if profile else None
            app = create_app(
                registry, Options({"key1": api_key} if api_key else {}, sites, profiler, hosts, host, public)
            )
            shorten_pauses()
            bound_heaps()
            # The handlers stay after the server has stopped, because under MPI another rank may pass a SIGTERM on late.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            _summarise(engine, names[0], url_of(listener))
            server.open(app, registry)
            server.wait()
            if profiler and (recorder := profiler.stop()) and profiler.write(recorder):
                print(f"wrote the open recording to {profile}", file=sys.stderr)


def _check_key(key: str | None, waived: bool, host: str, public: bool) -> None:
    if key is not None:
        if not (key.isascii() and key.isprintable() and key == key.strip() != ""):
            raise RingmillError("--api-key must be printable ASCII, not empty, with no space at either end")
        if waived:
            raise RingmillError("--no-api-key contradicts the key in --api-key or RINGMILL_API_KEY; give only one")
    elif not waived:
        if stray := next(filter(_KEY_BY_ANOTHER_NAME.fullmatch, os.environ), None):
            raise RingmillError(f"{stray} is not read; put the key in RINGMILL_API_KEY, or give --no-api-key")
        empty = os.environ.get("RINGMILL_API_KEY") == ""  # as a secret that was never set leaves it
        if public:
            raise RingmillError(
                f"--host {host} would serve anyone who can reach it{', as RINGMILL_API_KEY is empty' * empty}; "
                "set a key (--api-key, RINGMILL_API_KEY), or give --no-api-key"
            )
        if empty:
            print("ringmill: RINGMILL_API_KEY is empty, so the server asks for no key", file=sys.stderr)


def _summarise(engine: Engine, name: str, url: str) -> None:
    model = engine.model
    capacity = model.capacity
    limited = capacity.context < model.config.max_positions and model.settings.max_context is None
    context = f"{capacity.context:,}" + (
        f" of {model.config.max_positions:,}; raise --kv-memory for more" if limited else ""
    )
    windows = ", or more where layers have windows" * any(layer.window for layer in model.config.layer_pattern)
    kv_format = f"{capacity.kv_format.name} " * capacity.kv_format.scaled
    defaults = model.defaults.sampling | {"max_tokens": model.defaults.max_tokens}
    lines = {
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
        "serving": url,
    }
    print("\n".join(f"{name:9}{value}" for name, value in lines.items() if value), file=sys.stderr, flush=True)


def _states(engine: Engine) -> str:
    capacity = engine.model.capacity
    size = format_size(capacity.state_pages * bytes_per_page(engine.model.config, capacity.kv_format, 1))
    tokens = ceil_div(capacity.state_pages, len(capacity.windows)) * PAGE
    return f"{size} for each running answer and each snapshot, or {tokens:,} of those tokens"


def one_name_per_flag(words: list[str]) -> list[str]:
    """vLLM's `serve MODEL --served-model-name A B`, in the form that the parser takes."""
    flag, spelled = "--served-model-name", words[:3]
    for word in words[3:]:
        another = spelled[-2] == flag and not word.startswith("-") and not words[2].startswith("-")
        spelled += [flag, word] if another else [word]
    return spelled
