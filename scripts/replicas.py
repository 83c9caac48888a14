"""Replicas on Ray Serve: `ringmill serve --replicas`, and `build`, which a Serve config file names."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import typer

from ..device import RingmillError
from ..device.registry import takes_one_model
from ..serve.registry.entry import Spec
from .command import parser
from .environment import read_environment
from .keys import check_access
from .server_flags import ServerFlags
from .several import Chosen, loads_models

if TYPE_CHECKING:
    from ..serve.http.app import Options
    from ..serve.ray.front import Front

_SET_BY_SERVE = {
    "host": "http_options",
    "port": "http_options",
    "max_connections": "a proxy in front of it",
    "request_seconds": "a proxy in front of it",
    "root_path": "route_prefix",
    "replicas": "num_replicas or autoscaling_config of the deployment Replica",
}


def specs_of(models: Sequence[Chosen]) -> list[Spec]:
    return [Spec(each.settings, each.names or [str(each.settings.model)]) for each in models]


def check_replicable(specs: Sequence[Spec], flags: ServerFlags) -> None:
    if flags.profile:
        raise RingmillError("--profile records one process, and cannot be used with replicas; leave out one of them")
    for spec in specs:
        if takes_one_model(device := spec.settings.device):
            raise RingmillError(f"--device {device} cannot be used with replicas; put a router before plain servers")
    if not find_spec("ray"):
        raise RingmillError("--replicas needs the ray extra; run pip install '.[ray]'")


@contextmanager
def replicas(specs: Sequence[Spec], flags: ServerFlags, options: "Options") -> Iterator["Front"]:
    from ..serve.ray.local import private_environment

    address, count = os.environ.get("RAY_ADDRESS") or "local", flags.replicas or 1
    if address == "local":
        with private_environment() as variables:
            from ..serve.ray.cluster import on_own_ray

            with on_own_ray(_service(specs, flags, options.keys), count, options, variables) as front:
                yield front
        return
    if any(word.partition("=")[0] == "--api-key" for word in sys.argv):
        raise RingmillError("a Ray cluster shows this command line, --api-key too; use RINGMILL_API_KEY or --config")
    from ..serve.ray.cluster import on_cluster

    with on_cluster(_service(specs, flags, options.keys), count, options, address) as front:
        yield front


def build(args: Mapping[str, Any]) -> Any:
    """`args` are the flags of `ringmill serve`, without their dashes, and `model`."""
    from ..serve.ray.application import with_ingress

    specs, flags, _ = _parse(args)
    check_replicable(specs, flags)
    for name, instead in _SET_BY_SERVE.items():
        if getattr(flags, name) != getattr(ServerFlags, name):
            raise RingmillError(f"{name.replace('_', '-')} has no effect under a Serve config file; use {instead}")
    return with_ingress(_service(specs, flags, _access(args).keys), partial(_access, dict(args)), flags.log_format)


def _access(args: Mapping[str, Any]) -> "Options":
    """Where Serve's proxy listens is not known here, so it is taken to be beyond loopback."""
    from ..serve.http.app import Options

    _, flags, keys = _parse(args)
    if not (keys or flags.no_api_key):
        raise RingmillError("Serve's proxy may serve anyone; set RINGMILL_API_KEY on every node, or no-api-key: true")
    check_access(keys, flags.no_api_key, flags.host, public=True)
    return Options(keys, flags.cors_origin or (), None, flags.allowed_host or (), public=True)


def _service(specs: Sequence[Spec], flags: ServerFlags, keys: Mapping[str, str]) -> Any:
    from ..serve.ray.application import Service

    return Service(specs, flags.idle_seconds, flags.drain_seconds, bool(keys))


def _parse(args: Mapping[str, Any]) -> tuple[list[Spec], ServerFlags, dict[str, str]]:
    words, parsed = [], []
    for name, given in args.items():
        if (flag := f"--{name.replace('_', '-')}") == "--api-key":
            raise RingmillError("Ray shows an application's args, api-key too; use RINGMILL_API_KEY or config")
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words.append(str(value) if flag == "--model" else flag if value is True else f"{flag}={value}")

    @loads_models
    def note(models: list[Chosen], flags: ServerFlags, keys: dict[str, str]) -> None:
        parsed.append((specs_of(models), flags, keys))

    read_environment(command := parser(note))
    try:
        command(args=words, prog_name="ringmill serve", standalone_mode=False)
    except typer.TyperException as error:
        raise RingmillError(f"in args: {' '.join(error.format_message().split())}") from None
    return parsed[0]
