"""The deployment that holds what must outlive a replica: stored responses, and the metrics' totals."""

import asyncio
import secrets
import threading
import time
from collections import defaultdict
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import ray
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException

from ..errors import Stopped
from ..protocols.responses.store import ID_DIGITS, ResponseStore, Stored
from .tally import Tally

LOST = (RayError, RayServeException)  # what a call raises if its replica has gone
PATIENCE_SECONDS = 20  # enough for Serve to replace this deployment
conversation: ContextVar[str] = ContextVar("conversation", default="")  # the key of the request that is running


class Shared:
    def __init__(self, owner: Any = None) -> None:
        """If there is an `owner`, the application is deleted when that actor has died."""
        self._stores: dict[str, ResponseStore] = defaultdict(ResponseStore)
        self._tally = Tally()
        self._meetings: dict[str, asyncio.Event] = {}
        if owner:
            threading.Thread(target=_follow, args=(owner, serve.get_replica_context().app_name), daemon=True).start()

    async def store(self, tenant: str, method: str, *arguments: Any) -> Any:
        return getattr(self._stores[tenant], method)(*arguments)

    async def report(self, replica: str, families: list[Metric], last: bool) -> None:
        self._tally.report(replica, families, last)

    async def metrics(self, seconds: float) -> bytes:
        self._tally.drop_gauges_before(time.monotonic() - seconds)
        return generate_latest(self._tally)

    async def meet(self, name: str) -> None:
        if waiting := self._meetings.get(name):
            return waiting.set()
        self._meetings[name] = asyncio.Event()
        try:
            await self._meetings[name].wait()
        finally:
            del self._meetings[name]


async def meet(shared: Any, name: str) -> None:
    """Wait until another process has called this with the same name.

    A front says in this way that its client has caught up. It cannot call the replica, which may be draining.
    """
    while True:
        with suppress(*LOST):
            await shared.meet.remote(name)
            return
        await asyncio.sleep(1)


class SharedStore(ResponseStore):
    """A replica's way to one tenant's responses. Its methods block."""

    def __init__(self, shared: Any, tenant: str) -> None:
        self._shared, self._tenant = shared, tenant

    def new_digits(self) -> str:
        """They begin with the conversation's key, because the next turn may send nothing else that tells of it."""
        return (conversation.get() + secrets.token_hex(ID_DIGITS))[:ID_DIGITS]

    def put(self, id: str, entry: Stored) -> bool:
        try:
            return bool(self._call("put", id, entry))
        except Stopped:
            return False

    def get(self, id: str) -> Stored | None:
        stored: Stored | None = self._call("get", id)
        return stored

    def delete(self, id: str) -> bool:
        return bool(self._call("delete", id))

    def _call(self, method: str, *arguments: Any) -> Any:
        call = self._shared.store.remote(self._tenant, method, *arguments)
        try:
            return call.result(timeout_s=PATIENCE_SECONDS)
        except (*LOST, TimeoutError):
            call.cancel()
            raise Stopped("the stored responses cannot be reached; try again") from None


class Owner:
    """An actor that dies with the command that made it. Serve's own actors would outlive a command that is killed."""

    async def live(self) -> None:
        await asyncio.Event().wait()


def _follow(owner: Any, application: str) -> None:
    try:
        ray.get(owner.live.remote())
    except ActorDiedError:
        serve.delete(application)
