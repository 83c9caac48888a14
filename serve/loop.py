"""The engine thread. Commands reach it through a queue, and pieces leave it through each request's outbox."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ..device import RingmillError
from .choice import Choice
from .core import Core, Outcome, Stepped
from .errors import EngineError, Overloaded, RequestError, Stopped
from .metrics import Metrics
from .results import Piece

log = logging.getLogger("ringmill")

BACKLOG = 256  # pieces that a stream's reader may fall behind, and 16 more for each choice


class Request:
    """The reader's end of some choices. `notify` is called on the engine thread with news, and must not block."""

    def __init__(
        self, choices: Sequence[Choice], notify: Callable[[], None], streamed: bool, resume: Callable[["Request"], None]
    ) -> None:
        self.choices, self.notify, self.streamed = choices, notify, streamed
        self.parked = False  # its reader has fallen behind, so it has given up its seats and pages for now
        self._resume = resume
        self.outbox: deque[Outcome] = deque()
        self.unfinished = set(choices)  # the engine thread's
        self._unread = len(choices)  # the reader's

    @property
    def finished(self) -> bool:
        return self._unread == 0

    def take(self) -> Piece | None:
        """The next piece, if one is waiting. Raises EngineError or RequestError where the request failed."""
        if not self.outbox:
            return None
        outcome = self.outbox.popleft()
        if self.parked and not self.outbox:
            self._resume(self)
        if isinstance(outcome, Exception):
            self._unread = 0
            raise outcome
        self._unread -= outcome.finish_reason is not None
        return outcome


class Loop:
    def __init__(self, core: Core, max_queue: int | None = None) -> None:
        self.core, self.metrics = core, Metrics(core)
        self._max_queue = max_queue
        self._submitted = self._ended = 0  # choices; each count has one writer at a time
        self.stopped: str | None = None  # why the engine takes no more requests
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._gate = threading.Lock()  # no request slips into the queue after the thread's last look at it
        self._requests: dict[Choice, Request] = {}
        self._to_notify: set[Request] = set()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="ringmill-engine", daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice], notify: Callable[[], None], streamed: bool) -> Request:
        """Start work. A request that is not `streamed` is only notified when it has ended."""
        self.check_process()
        request = Request(choices, notify, streamed, lambda r: self._commands.put(partial(self._unpark, r)))
        with self._gate:
            self.check_room()
            self._submitted += len(choices)
            self._commands.put(partial(self._add, request))
        return request

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RingmillError("this engine was made before a fork, which its threads do not survive; make one here")

    def check_room(self) -> None:
        if self.stopped:
            raise Stopped(self.stopped)
        waiting = self._submitted - self._ended - len(self.core.scheduler.running)
        if self._max_queue is not None and waiting >= self._max_queue:
            raise Overloaded(f"{waiting} answers are waiting; this server queues {self._max_queue} (--max-queue)")

    def cancel(self, request: Request) -> None:
        if not request.finished:
            self._commands.put(partial(self._drop, request, "abort"))

    def close(self, reason: str = "the engine was closed") -> None:
        """Stop after the current step. Open requests end with an error."""
        if os.getpid() != self._pid:  # a forked child has no thread to join, and its locks may be held for ever
            return
        self._stop(reason)
        self._commands.put(lambda: None)
        if threading.current_thread() is self._thread:  # the garbage collector may close an engine from any thread
            return
        self._thread.join()
        self.core.close()

    def _stop(self, reason: str) -> None:
        with self._gate:
            self.stopped = self.stopped or reason

    def _run(self) -> None:
        try:
            while not self.stopped:
                self._obey()
                if self.core.step(self._notify, self._hand_out) is None:
                    self._notify()
                    self._commands.get()()
        except BaseException as error:
            log.exception("the engine died")
            self._stop(f"the engine died ({type(error).__name__}); see the server's log")
            self.core.device.abandon()
        while not self._commands.empty():
            with suppress(Exception):  # whatever killed the engine may break a command too
                self._obey()
        for request in set(self._requests.values()):
            request.outbox.append(Stopped(self.stopped))
            self._to_notify.add(request)
        self._notify()

    def _obey(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, request: Request) -> None:
        for choice in request.choices:
            self._requests[choice] = request
            self.core.scheduler.add(choice)

    def _drop(self, request: Request, reason: str) -> None:
        self.metrics.ended(reason, len(request.unfinished))
        self._ended += len(request.unfinished)
        while request.unfinished:
            choice = request.unfinished.pop()
            self.core.scheduler.remove(choice)
            del self._requests[choice]

    def _park(self, request: Request) -> None:
        request.parked = True
        for choice in request.unfinished:
            self.core.scheduler.remove(choice)

    def _unpark(self, request: Request) -> None:
        if request.parked:
            request.parked = False
            for choice in sorted(request.unfinished, key=lambda choice: choice.index):
                self.core.scheduler.add(choice)

    def _hand_out(self, stepped: Stepped) -> None:
        self.metrics.stepped(stepped)
        for choice, outcome in stepped.outcomes:
            self._deliver(choice, outcome)

    def _deliver(self, choice: Choice, outcome: Outcome) -> None:
        request = self._requests.get(choice)
        if request is None:  # another of its choices failed in this step
            return
        if isinstance(outcome, RequestError):  # the sender's fault, so not one for the log
            self._drop(request, "error")
        elif isinstance(outcome, Exception):
            log.error("a request failed", exc_info=outcome)
            if not isinstance(outcome, EngineError):
                outcome = EngineError(f"the request failed ({type(outcome).__name__}); see the server's log")
            self._drop(request, "error")
        elif outcome.finish_reason:
            request.unfinished.remove(choice)
            del self._requests[choice]
            self._ended += 1
        # Parked before the piece is posted, so that the reader who takes that piece is sure to see it.
        if request.streamed and not request.parked and len(request.outbox) >= BACKLOG + 16 * len(request.choices):
            self._park(request)
        request.outbox.append(outcome)
        if request.streamed or not request.unfinished:
            self._to_notify.add(request)

    def _notify(self) -> None:
        while self._to_notify:
            self._to_notify.pop().notify()
