"""The flags of `ringmill serve` that belong to the server, and to none of its models."""

import re
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..device import RingmillError
from .flags import option, switch
from .interrupts import exit_on_interrupt


@dataclass
class ServerFlags:
    host: Annotated[str, option("ADDRESS", "Where to listen; 0.0.0.0 for everywhere, with a key.")] = "127.0.0.1"
    port: Annotated[int, option("PORT", "0 picks a free one.", min=0, max=65535)] = 8000
    api_key: Annotated[
        list[str] | None,
        option("KEY", "Clients must send a key. Repeatable; each is a tenant.", "none", envvar="RINGMILL_API_KEY"),
    ] = None
    no_api_key: Annotated[bool, switch("--no-api-key", "Serve beyond loopback with no key, to anyone.")] = False
    allowed_host: Annotated[
        list[str] | None, option("NAME", "With no key, another name for this server, as a proxy's; repeatable.", "none")
    ] = None
    cors_origin: Annotated[
        list[str] | None, option("URL", "A site whose pages may call the API; repeatable.", "none")
    ] = None
    idle_seconds: Annotated[
        int | None, option("SECONDS", "Unload a model that has had no request for this long.", "never", min=0)
    ] = None
    drain_seconds: Annotated[int, option("SECONDS", "How long SIGTERM waits for open requests.", min=0)] = 120
    max_connections: Annotated[int, option("COUNT", "Past this, the longest idle one is closed.", min=1)] = 2048
    request_seconds: Annotated[int, option("SECONDS", "How long a client may take to send a request.", min=1)] = 60
    root_path: Annotated[str | None, option("PATH", "The prefix that a proxy serves it under, as in /llm.", "none")] = (
        None
    )
    log_format: Annotated[str, option("FORMAT", "A line on stderr for each request: text, json or off.")] = "text"
    replicas: Annotated[
        int | None, option("COUNT", "Run this many copies on Ray Serve: here, or on RAY_ADDRESS.", "no Ray", min=1)
    ] = None
    profile: Annotated[
        Path | None, option("DIR", "Allow /start_profile and /stop_profile, which write here.", "off")
    ] = None

    def __post_init__(self) -> None:
        # Other commands do not wait for the web framework to load. Ray Serve makes these on a thread, with no signals.
        with exit_on_interrupt() if threading.current_thread() is threading.main_thread() else nullcontext():
            from ..serve.http import origins
            from ..serve.http.access_log import LOG_FORMATS

        for name, tidy in ("allowed_host", origins.allowed_host), ("cors_origin", origins.cors_origin):
            setattr(self, name, [tidy(each) for each in getattr(self, name) or ()])
        if self.log_format not in LOG_FORMATS:
            raise RingmillError(f"--log-format is {self.log_format!r}; choose one of {', '.join(LOG_FORMATS)}")
        if not re.fullmatch(r"(/[\w.~-]+)*", self.root, re.ASCII):
            raise RingmillError(f"--root-path is {self.root!r}; give a path such as /llm, of letters, digits and _.~-")

    @property
    def root(self) -> str:
        return (self.root_path or "").rstrip("/")
