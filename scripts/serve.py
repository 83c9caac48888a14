"""ringmill serve"""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from ..device import RingmillError
from ..serve.housekeeping import bound_heaps, shorten_pauses
from ..serve.registry.registry import Registry
from ..serve.telemetry.profile.profiler import check_folder
from .interrupts import exit_on_interrupt
from .keys import check_access
from .replicas import check_replicable, replicas, specs_of
from .server_flags import ServerFlags
from .several import Chosen, loads_models
from .summary import summarise, summarise_replicas


@loads_models
def serve(models: list[Chosen], flags: ServerFlags, keys: dict[str, str]) -> None:
    """Serve one model, or several, over HTTP."""
    with exit_on_interrupt():  # other commands do not wait for the web framework to load
        from ..serve.http.app import Options, create_app
        from ..serve.http.server import Server, ServerOptions, bind, is_loopback, url_of

    specs = specs_of(models)
    registry = Registry(specs, flags.idle_seconds)
    if flags.replicas:
        check_replicable(specs, flags)
    if profile := flags.profile:
        if registry.several or flags.idle_seconds is not None:
            way_out = "serve only that one" if registry.several else "leave out --idle-seconds"
            raise RingmillError(f"--profile records one model that stays loaded; {way_out}")
        check_folder(profile)
        registry.default.fixed = True
    spare = 128 + 2 * sum(spec.settings.max_users for spec in specs)  # each running grammar has a socket
    options = ServerOptions(
        flags.drain_seconds, flags.max_connections, flags.request_seconds, flags.root, flags.log_format, spare
    )
    with bind(flags.host, flags.port) as listener:
        check_access(keys, flags.no_api_key, flags.host, public := not is_loopback(listener))
        access = Options(keys, flags.cors_origin or (), None, flags.allowed_host or (), flags.host, public)
        if flags.replicas:
            with Server(listener, options) as server, replicas(specs, flags, access) as front:
                shorten_pauses()
                _take_over(server.handle_exit)
                summarise_replicas(specs, flags.replicas, [*keys], url_of(listener))
                server.open(front.app, front)
                return server.wait()
        with Server(listener, options) as server, registry:
            shorten_pauses()  # it freezes the heap, so it comes before the models, which must stay collectable
            registry.start(progress=True)
            profiler = registry.default.engine.profiler(profile) if profile and registry.default.engine else None
            app = create_app(registry, replace(access, profiler=profiler))
            _take_over(server.handle_exit)
            summarise(registry, [*keys], url_of(listener))
            server.open(app, registry)
            server.wait()
            if profiler and (recorder := profiler.stop()) and profiler.write(recorder):
                print(f"wrote the open recording to {profile}", file=sys.stderr)
    if registry.changing:  # a load cannot be stopped, and its thread would crash as the interpreter ends
        sys.stderr.flush()
        os._exit(0)


def _take_over(handle_exit: Callable[[int, FrameType | None], None]) -> None:
    """Once the models have loaded."""
    bound_heaps()
    # The handlers stay after the server has stopped, because under MPI another rank may pass a SIGTERM on late.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle_exit)


def one_name_per_flag(words: list[str]) -> list[str]:
    """vLLM's `serve MODEL --served-model-name A B`, in the form that the parser takes."""
    flag, spelled = "--served-model-name", words[:3]
    for word in words[3:]:
        another = spelled[-2] == flag and not word.startswith("-") and not words[2].startswith("-")
        spelled += [flag, word] if another else [word]
    return spelled
