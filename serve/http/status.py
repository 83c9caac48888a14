"""/health, /version and /metrics."""

from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from typing_extensions import TypedDict

from ..registry.registry import Registry
from ..telemetry.metrics import Families, Metrics

_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}


class Health(TypedDict):
    status: Literal["ok"]


class Version(TypedDict):
    version: str


class _Residence(Collector):
    def __init__(self, registry: Registry) -> None:
        self._entries = registry.entries

    def collect(self) -> Iterator[Metric]:
        loaded = GaugeMetricFamily("ringmill:model_loaded", "1 while the model is loaded", labels=["model_name"])
        loads = CounterMetricFamily("ringmill:model_loads", "Times that it has been loaded", labels=["model_name"])
        for entry in self._entries:
            loaded.add_metric([entry.name], entry.engine is not None)
            loads.add_metric([entry.name], entry.loads)
        yield from (loaded, loads)


def measure(registry: Registry) -> CollectorRegistry:
    measured = Families()
    measured.registry.register(_Residence(registry))
    for entry in registry.entries:
        entry.listen(Metrics(measured, entry.name, entry.load))
    return measured.registry


def status_routes(registry: Registry, measured: CollectorRegistry) -> APIRouter:
    router = APIRouter()

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> Health:
        """503 while the model loads, and once a server's only engine has stopped."""
        if stopped := registry.stopped:
            raise HTTPException(503, stopped)
        return {"status": "ok"}

    @router.get("/version")
    async def version(request: Request) -> Version:
        return {"version": request.app.version}

    @router.get("/metrics", response_class=Response, responses=_TEXT)
    async def metrics() -> Response:
        """Prometheus text."""
        return Response(generate_latest(measured), media_type=CONTENT_TYPE_LATEST)

    return router
