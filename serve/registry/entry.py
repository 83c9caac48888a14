"""A configured model, loaded or not, and a request's hold on it. The registry's lock guards both."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from ...device.registry import takes_one_model
from ..engine.engine import Engine
from ..loading.card import Card
from ..loading.settings import Settings
from ..telemetry.events import Listener, Load


class Spec(NamedTuple):
    settings: Settings
    names: Sequence[str]  # it answers to all of them, and its replies carry the first


class Entry:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.name = spec, spec.names[0]
        self.fixed = takes_one_model(spec.settings.device)  # it is loaded at the start, and stays
        self.card: Card | None = None  # None until its files have been read, and again after a load has failed
        self.settings = spec.settings  # with the sizes that the budget has given it
        self.engine: Engine | None = None
        self.listeners: list[Listener] = []  # of each engine in turn
        self.claimed = 0  # bytes of the budget, from the start of a load to the end of the unloading
        self.open: set[Lease] = set()
        self.waiting: list[Lease] = []
        self.surveyed = False  # its files have been read for the requests that wait now
        self.changing = False  # a thread is loading or unloading it
        self.leaving = False  # it must make room, so new requests wait for its next load
        self.used = time.monotonic()  # when its latest request began or ended
        self.keep_seconds = math.inf  # after that
        self.problem: str | None = None  # why the latest load failed
        self.retry_at = 0.0
        self.loads = 0

    @property
    def expires(self) -> float:
        """When it will be unloaded for being idle, on the monotonic clock."""
        return math.inf if self.fixed or self.open or not self.engine else self.used + self.keep_seconds

    def load(self) -> Load:
        running, waiting, usage = engine.load() if (engine := self.engine) else Load(0, 0, 0)
        return Load(running, waiting + len(self.waiting), usage)

    def listen(self, listener: Listener) -> None:
        """Call it before any request comes."""
        self.listeners.append(listener)
        if self.engine:
            self.engine.listeners.add(listener)

    def grant(self) -> None:
        """Hand the engine to the requests that wait for it."""
        assert self.engine
        for lease in self.waiting:
            self.open.add(lease)
            lease.waited_ns = time.monotonic_ns() - lease.asked
            lease.engine.set_result(self.engine)
        self.waiting = []

    def refuse(self, error: Exception) -> None:
        for lease in self.waiting:
            lease.engine.set_exception(error)
        self.waiting = []


@dataclass(eq=False)
class Lease:
    """A model stays loaded from when `engine` is done until the lease is released."""

    entry: Entry
    tenant: str
    keep_seconds: float  # how long the model stays after that, if nothing else uses it
    asked: int = field(default_factory=time.monotonic_ns)
    waited_ns: int = 0
    engine: Future[Engine] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.engine.set_running_or_notify_cancel()  # so that only releasing it ends the wait
