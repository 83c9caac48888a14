"""Puts the app together: each protocol's routes, the status routes, the chat page, and the guards around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.types import Scope

from .. import protocols
from ..protocols.failures import OPENAI_ERRORS
from ..protocols.responses.endpoints import response_endpoints
from ..protocols.responses.store import ResponseStore
from ..registry.registry import Registry
from ..telemetry.profile.profiler import Profiler
from . import errors, guards
from .origins import RefuseStrangers
from .profiling import profiling_routes
from .routes import documented, protocol_routes
from .status import measure, status_routes
from .transport import Waker

_REVALIDATE = {"cache-control": "no-cache"}  # or a browser could mix the scripts of two releases


@dataclass(frozen=True)
class Options:
    keys: Mapping[str, str] = field(default_factory=dict)  # by their tenants' names
    cors_origins: Sequence[str] = ()
    profiler: Profiler | None = None
    allowed_hosts: Sequence[str] = ()  # besides this machine's own names
    host: str = "localhost"  # the name or address that it was told to listen on
    public: bool = False  # whether it listens beyond loopback


def create_app(registry: Registry, options: Options) -> FastAPI:
    app = create_routes(registry, bool(options.keys), options.profiler)
    guard(app, options)
    return app


def create_routes(
    registry: Registry,
    keyed: bool,
    profiler: Profiler | None = None,
    new_store: Callable[[str], ResponseStore] | None = None,
) -> FastAPI:
    """The app without the guards that ask who is calling. `new_store` keeps a tenant's responses somewhere else."""
    app = FastAPIOffline(
        title="ringmill",
        version=version("ringmill"),
        responses=documented(OPENAI_ERRORS),
        exception_handlers=errors.HANDLERS,
        docs_url=None,
        redoc_url=None,
        static_url=f"{guards.STATIC}/docs",
        # Only tells the OpenAPI page about the key. RequireKey checks it, before the body is read.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if keyed else [],
    )
    app.state.waker = Waker()
    app.state.metrics = measure(registry)
    elsewhere = {(each.method, each.path): each for each in response_endpoints(new_store)} if new_store else {}
    endpoints = [elsewhere.get((each.method, each.path), each) for each in protocols.endpoints()]
    app.state.error_shapes = {endpoint.path: endpoint.errors for endpoint in endpoints}
    app.include_router(protocol_routes(endpoints, registry))
    app.include_router(status_routes(registry, app.state.metrics))
    app.include_router(profiling_routes(profiler))
    _add_pages(app)
    app.add_middleware(guards.LimitBody)
    return app


def guard(app: FastAPI, options: Options) -> None:
    if options.keys:
        app.add_middleware(guards.RequireKey, keys=options.keys)
    if options.cors_origins:  # outside the key's check, because a browser's preflight carries no key
        allowed = list(options.cors_origins)
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id"],
        )
    if not options.keys:
        app.add_middleware(RefuseStrangers, options.host, options.public, options.allowed_hosts, options.cors_origins)


class _PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_REVALIDATE)
        return response


def _add_pages(app: FastAPI) -> None:
    folder = Path(__file__).with_name("page")
    app.mount(f"{guards.STATIC}/page", _PageFiles(directory=folder))

    @app.head("/", include_in_schema=False)
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        policy = "default-src 'self'; img-src data:; frame-ancestors 'none'"
        return FileResponse(folder / "index.html", headers={"content-security-policy": policy} | _REVALIDATE)

    @app.get("/docs", include_in_schema=False)
    async def docs(request: Request) -> Response:
        root = request.scope.get("root_path", "")
        return get_swagger_ui_html(
            openapi_url=f"{root}{app.openapi_url}",
            title="ringmill's API",
            swagger_js_url=f"{root}{guards.STATIC}/docs/swagger-ui-bundle.js",
            swagger_css_url=f"{root}{guards.STATIC}/page/docs.css",
            swagger_favicon_url=f"{root}{guards.STATIC}/docs/favicon.png",
        )
