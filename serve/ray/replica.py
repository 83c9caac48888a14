"""A replica: the ordinary app on a registry of its own. A call takes one request, and yields its reply in parts."""

import asyncio
import socket
import uuid
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray import serve
from starlette.types import Scope

from ...device import RingmillError
from ...device.host.cores import physical_cores
from ..errors import Stopped
from ..housekeeping import TIDY_SECONDS, bound_heaps, release_memory, shorten_pauses
from ..http.app import create_routes
from ..registry.entry import Spec
from ..registry.registry import Registry
from .cores import take_cores
from .exchange import WINDOW_BYTES, Exchange, Part
from .shared import LOST, SharedStore, conversation, meet

# A part costs Ray about as much CPU as a small model's token, so the more streams there are, the more each part holds.
_LEAST_GAP, _GAP_PER_STREAM, _MOST_GAP = 0.005, 0.025, 0.2  # seconds


@dataclass
class Refusal:
    """From a replica whose engine has died, and which Serve has not replaced yet, or whose queue is full."""

    replica: str
    reason: str


class Replica:
    def __init__(self, specs: Sequence[Spec], idle_seconds: int | None, keyed: bool, shared: Any) -> None:
        self._name, self._shared, self._open = serve.get_replica_context().replica_tag, shared, 0
        specs, self._claims = _take_share(specs)
        self._events: deque[dict[str, Any]] = deque(maxlen=100)
        shorten_pauses()
        try:
            self._registry = Registry(specs, idle_seconds).start()
        except RingmillError as error:
            raise RingmillError(str(error)) from None  # of this very class, which the command looks for
        self._registry.log = self._events.append
        self._app = create_routes(self._registry, keyed, new_store=partial(SharedStore, shared))
        self._tidying: asyncio.Task[None] | None = None
        bound_heaps()

    async def answer(self, scope: Scope, body: bytes, key: str, last_try: bool) -> AsyncIterator[Part | Refusal]:
        if stopped := self._registry.stopped:
            yield Refusal(self._name, stopped)
            return
        conversation.set(key)
        exchange, unread = Exchange(self._app, scope, body), 0
        self._open += 1
        try:
            part = await exchange.take(0)
            if part.start and part.start["status"] == 429 and not last_try:
                yield Refusal(self._name, "its queue is full")
                return
            while not part.log:
                if (unread := unread + len(part.body)) >= WINDOW_BYTES:
                    part.meeting, unread = uuid.uuid4().hex, 0
                yield part
                if part.meeting:
                    await meet(self._shared, part.meeting)
                part = await exchange.take(min(_LEAST_GAP + (self._open - 1) * _GAP_PER_STREAM, _MOST_GAP))
            part.events = [self._events.popleft() for _ in range(len(self._events))]
            yield part
        finally:
            self._open -= 1
            exchange.hang_up()

    async def stopped(self) -> str | None:
        return self._registry.stopped

    async def report(self, last: bool = False) -> None:
        await self._shared.report.remote(self._name, [*self._app.state.metrics.collect()], last)

    async def check_health(self) -> None:
        """Serve calls it, and replaces a replica that raises."""
        self._tidying = self._tidying or asyncio.create_task(_tidy())
        if stopped := self._registry.stopped:
            raise Stopped(stopped)

    async def __del__(self) -> None:
        """Serve calls it once the replica has drained."""
        if hasattr(self, "_app"):
            await asyncio.to_thread(self._registry.close)  # which finishes what --kv-disk is writing
            with suppress(*LOST, TimeoutError):
                async with asyncio.timeout(1):
                    await self.report(last=True)


def _take_share(specs: Sequence[Spec]) -> tuple[list[Spec], list[socket.socket]]:
    """By default a replica takes the same part of its node's cores and memory as it has of the node's CPUs in Ray."""
    context, cores = ray.get_runtime_context(), physical_cores()
    node = next(each["Resources"] for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    if not (cpus := context.get_assigned_resources().get("CPU")):
        raise RingmillError("a replica's num_cpus is 0; give it the number of cores that it may use")
    threads = max(int(min(cores * cpus / node["CPU"], cpus)), 1)
    memory = int(node["memory"] * cpus / node["CPU"])
    specs = [Spec(replace(s, threads=s.threads or threads, memory=s.memory or memory), names) for s, names in specs]
    # A node that has only some of its host shares that with other containers, whose claims cannot be seen.
    return specs, take_cores(max(spec.settings.threads or 1 for spec in specs)) if node["CPU"] >= cores else []


async def _tidy() -> None:
    while True:
        await asyncio.sleep(TIDY_SECONDS)
        release_memory()
