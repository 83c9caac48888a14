"""The models of one server or batch job. A request takes a lease on one, which loads it if need be."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from ...device import RingmillError
from ..engine.engine import Engine
from ..engine.turns import Turns
from ..errors import EngineError, Overloaded, Stopped
from ..housekeeping import release_memory
from ..loading.card import Card
from ..loading.memory import NoRoom
from ..tenant import has_its_share
from . import budget
from .checks import Misconfigured, by_name, check_devices, opens_without_flags
from .entry import Entry, Lease, Spec

log = logging.getLogger("ringmill")

RETRY_SECONDS = 2  # for this long after a load has failed, requests get its error and start no other


class Registry:
    """The first model is the default. `_tend` makes every decision, and each load or unloading has a thread."""

    def __init__(self, specs: Sequence[Spec], idle_seconds: float | None = None) -> None:
        self.entries = [Entry(spec) for spec in specs]
        self.default, self.by_name, self.created = self.entries[0], by_name(self.entries), int(time.time())
        self.several = len(specs) > 1
        self.budget: int | None = None  # bytes for all of several models
        self.log: Callable[[dict[str, Any]], None] = lambda fields: None  # is told of each load and unloading
        self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        self._turns, self._kv_share = Turns(), 0
        self._changed, self._closed = threading.Condition(), ""
        check_devices(self.entries, idle_seconds)

    def start(self, progress: bool = False, preload: bool = True) -> Self:
        """Read every model's files, and load those that fit side by side. A model that never could is refused."""
        shared = [entry for entry in self.entries if self.several and not entry.fixed]
        cards = {entry: card for entry in shared if (card := self._survey_at_start(entry, progress))}
        self._kv_share = budget.kv_share([*cards.values()], self.budget or 0)
        for entry, card in cards.items():
            budget.size(entry, card, self.budget or 0, self._kv_share)
        for entry in self.entries:
            entry.keep_seconds = self._idle_seconds
            if entry not in shared:
                self._loaded(entry, Engine(**vars(entry.settings), progress=progress))
            elif preload and entry.card and self._claim(entry) <= budget.spare(self.entries, self.budget or 0):
                self._load(entry, progress)
        if all(entry.problem for entry in self.entries):
            raise RingmillError(self.default.problem)
        threading.Thread(target=self._keep, name="ringmill-registry", daemon=True).start()
        return self

    @property
    def stopped(self) -> str | None:
        """A lone model that has died is left for a supervisor to restart. One of several is loaded again."""
        engine = None if self.several else self.default.engine
        broken = all(entry.problem for entry in self.entries) and self.default.problem
        return self._closed or (engine and engine.stopped) or broken or None

    @property
    def changing(self) -> bool:
        return any(entry.changing for entry in self.entries)

    def lease(self, entry: Entry, tenant: str = "") -> Lease:
        """It never blocks. Release the lease when the request ends, or when its client stops waiting."""
        lease = Lease(entry, tenant, self._idle_seconds)
        with self._changed:
            if self._closed:
                raise Stopped(self._closed)
            entry.used = time.monotonic()
            if entry.engine and not entry.leaving and not self._dead(entry):
                entry.open.add(lease)
                lease.engine.set_result(entry.engine)
                return lease
            if entry.used < entry.retry_at:
                raise Stopped(entry.problem)
            waiting, most = Counter(each.tenant for each in entry.waiting), entry.settings.max_queue
            if most and waiting.total() >= most and has_its_share(waiting, tenant, most):
                raise Overloaded(f"{len(entry.waiting)} requests are waiting for {entry.name} to load (--max-queue)")
            entry.waiting.append(lease)
            self._changed.notify()
        return lease

    def release(self, lease: Lease) -> None:
        with self._changed:
            entry = lease.entry
            if lease in entry.waiting:
                entry.waiting.remove(lease)
                self._changed.notify()
            elif lease in entry.open:
                entry.open.remove(lease)
                entry.used, entry.keep_seconds = time.monotonic(), lease.keep_seconds
                others_wait = any(each.waiting for each in self.entries)
                if not entry.open and (others_wait or entry.expires < math.inf or self._dead(entry)):
                    self._changed.notify()

    def expire(self, entry: Entry) -> None:
        """Unload a model as soon as its open requests have ended."""
        with self._changed:
            entry.keep_seconds = 0
            for lease in entry.open:
                lease.keep_seconds = 0
            self._changed.notify()

    def close(self, reason: str = "the engine was closed") -> None:
        """It does not wait for a load that is under way."""
        with self._changed:
            self._closed = self._closed or reason
            engines = [entry.engine for entry in self.entries if entry.engine]
            for entry in self.entries:
                entry.refuse(Stopped(reason))
            self._changed.notify()
        for engine in engines:
            engine.close(reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self) -> None:
        with self._changed:
            while not self._closed:
                self._tend()
                soonest = min(entry.expires for entry in self.entries) - time.monotonic()
                self._changed.wait(min(max(soonest, 0), threading.TIMEOUT_MAX))

    def _tend(self) -> None:
        now = time.monotonic()
        reasons = {each: "it was idle" for each in self.entries if each.expires <= now and not each.waiting}
        reasons |= {each: "it died" for each in self.entries if self._dead(each)}
        for entry in self.entries:
            entry.surveyed &= bool(entry.waiting)
        wanted = [entry for entry in self.entries if entry.waiting and not (entry.engine or entry.changing)]
        needs: dict[Entry, int] = {}
        for entry in sorted(wanted, key=lambda each: each.waiting[0].asked):
            if self.several and not entry.surveyed:
                self._begin(entry, self._survey)
            else:
                needs[entry] = self._claim(entry)
        loads, leavers = budget.make_room(self.entries, needs, self.budget or 0)
        reasons = {leaver: f"{entry.name} needs room" for leaver, entry in leavers.items()} | reasons
        for entry in loads:
            entry.claimed, entry.surveyed = needs[entry], False
            self._begin(entry, self._load)
        for entry in self.entries:
            if not entry.engine:
                continue
            entry.leaving = entry in reasons
            if not entry.leaving:
                entry.grant()
            elif not entry.open or self._dead(entry):
                engine, entry.engine, entry.open = entry.engine, None, set()
                self._begin(entry, self._unload, engine, reasons[entry])

    def _dead(self, entry: Entry) -> bool:
        return bool(self.several and not entry.fixed and entry.engine and entry.engine.stopped)

    def _claim(self, entry: Entry) -> int:
        return min(entry.card.nbytes, self.budget) if entry.card and self.budget and not entry.fixed else 0

    def _begin(self, entry: Entry, work: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                work(entry, *arguments)
            finally:
                with self._changed:
                    entry.changing = False
                    self._changed.notify()

        entry.changing = True
        threading.Thread(target=run, name="ringmill-load", daemon=True).start()

    # These run without the lock.

    def _survey_at_start(self, entry: Entry, progress: bool) -> Card | None:
        try:
            card = Engine.survey(entry.spec.settings, self.budget, progress)
        except NoRoom as error:
            raise Misconfigured(entry, f"{entry.name} could never fit: {error}") from None
        except RingmillError as error:
            if opens_without_flags(entry.spec.settings):
                raise Misconfigured(entry, f"{entry.name} cannot be loaded: {error}") from None
            self._failed(entry, error)
            return None
        self.budget = self.budget or card.free
        return card

    def _survey(self, entry: Entry) -> None:
        """Before any model leaves for it, because its files may have changed or broken since they were last read."""
        try:
            card = Engine.survey(entry.spec.settings, self.budget)
        except Exception as error:
            return self._failed(entry, error)
        with self._changed:
            self.budget = self.budget or card.free
            budget.size(entry, card, self.budget, self._kv_share)
            entry.surveyed = True

    def _load(self, entry: Entry, progress: bool = False) -> None:
        """A load has workers of its own, so the system shares the cores out, and no stream waits for it."""
        began = time.monotonic()
        try:
            engine = Engine(**vars(entry.settings), progress=progress)
        except Exception as error:
            self._failed(entry, error)
        else:
            self.log({"event": "loaded", "model": entry.name, "seconds": round(time.monotonic() - began, 2)})
            self._loaded(entry, engine)

    def _loaded(self, entry: Entry, engine: Engine) -> None:
        if self.several and not entry.fixed:
            engine.share(self._turns)
        for listener in entry.listeners:
            engine.listeners.add(listener)
        with self._changed:
            entry.card, entry.problem, entry.used = engine.model.card, None, time.monotonic()
            entry.settings = replace(entry.settings, kv_memory=entry.settings.kv_memory or entry.card.kv_bytes or None)
            entry.claimed, entry.loads = self._claim(entry), entry.loads + 1
            if not self._closed:
                entry.engine, entry.keep_seconds = engine, self._idle_seconds
                return entry.grant()
        engine.close()

    def _failed(self, entry: Entry, error: Exception) -> None:
        if not (expected := isinstance(error, RingmillError | EngineError)):
            log.error("%s could not be loaded", entry.name, exc_info=error)
        cause = str(error) if expected else f"{type(error).__name__}; see the server's log"
        self.log({"event": "failed", "model": entry.name, "reason": cause})
        with self._changed:
            entry.problem, entry.retry_at = f"{entry.name} cannot be loaded: {cause}", time.monotonic() + RETRY_SECONDS
            entry.card, entry.claimed = None if self.several else entry.card, 0
            entry.refuse(Stopped(entry.problem))

    def _unload(self, entry: Entry, engine: Engine, reason: str) -> None:
        try:
            engine.close()
            release_memory()
            self.log({"event": "unloaded", "model": entry.name, "reason": reason})
        finally:
            with self._changed:
                entry.claimed, entry.leaving = 0, False
