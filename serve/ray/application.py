"""The Serve application: its deployments, and how they are bound together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.types import ASGIApp, Receive, Scope, Send

from ..http.access_log import AccessLog, LogWriter
from ..http.app import Options
from ..registry.entry import Spec
from .front import Front
from .replica import Replica
from .router import ConversationRouter
from .shared import Shared

_COMMON: dict[str, Any] = {
    "max_ongoing_requests": 100_000,  # the engine has the queue, with its limit and its fair shares
    "logging_config": {"enable_access_log": False},
    "graceful_shutdown_wait_loop_s": 0.5,
}


class Service(NamedTuple):
    specs: Sequence[Spec]
    idle_seconds: int | None
    drain_seconds: int
    keyed: bool

    @property
    def threads(self) -> int | None:
        return max(spec.settings.threads or 0 for spec in self.specs) or None


def bind_replicas(service: Service, cpus: float, owner: Any = None, **options: Any) -> tuple[Any, Any]:
    """The replicas, and what they share."""
    shared = serve.deployment(Shared, ray_actor_options={"num_cpus": 0}, **_COMMON).bind(owner)
    replica = serve.deployment(
        Replica,
        # Serve would freeze the heap after the load, and a model that is unloaded could then never be collected.
        ray_actor_options={"num_cpus": cpus, "runtime_env": {"env_vars": {"RAY_SERVE_FREEZE_GC_ON_STARTUP": "0"}}},
        request_router_config=RequestRouterConfig(request_router_class=ConversationRouter),
        graceful_shutdown_timeout_s=service.drain_seconds,
        health_check_period_s=2,
        health_check_timeout_s=10,
        **_COMMON | options,
    )
    return replica.bind(service.specs, service.idle_seconds, service.keyed, shared), shared


def with_ingress(service: Service, access: Callable[[], Options], log_format: str) -> Any:
    """For Serve's own HTTP proxy. The ingress calls `access` itself, so that Serve never holds a key."""
    options = _COMMON | {"ray_actor_options": {"num_cpus": 0}, "graceful_shutdown_timeout_s": service.drain_seconds}
    ingress = serve.deployment(serve.ingress()(Ingress), name="Front", **options)
    return ingress.bind(*bind_replicas(service, service.threads or 1), access, log_format)


class Ingress:
    def __init__(self, replicas: Any, shared: Any, access: Callable[[], Options], log_format: str) -> None:
        front, writer = Front(replicas, shared, access()), LogWriter(log_format)
        front.log, self._logged = writer.request, AccessLog(front.app, writer)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def only_http(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._logged(scope, receive, send)

        return only_http
