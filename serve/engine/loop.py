"""The engine thread. Commands reach it through a queue, and deltas leave it through each request's outbox."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ...device import RingmillError
from ...device.arrays import ceil_div
from ..errors import EngineError, Overloaded, RequestError, Stopped
from ..results import Delta
from ..tasks.task import Task
from ..telemetry.events import AnswerStep, StepEvent
from ..tenant import has_its_share
from .request import Request
from .steps import Steps
from .turns import Turns

log = logging.getLogger("ringmill")

BACKLOG = 256  # deltas that a stream's reader may fall behind, and 16 more for each choice


class Loop:
    def __init__(self, stepper: Steps, max_queue: int | None) -> None:
        self._stepper, self._max_queue = stepper, max_queue
        self._submitted = self._ended = self._paused = 0  # choices; each count has one writer at a time
        self.stopped: str | None = None  # why the engine takes no more requests
        self.turns: Turns | None = None  # if other engines share the processor
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._gate = threading.Lock()  # keeps a request from being queued after the thread has stopped reading
        self._requests: dict[Task, Request[Delta]] = {}
        self._open: set[Request[Delta]] = set()  # from `submit` on, so also those that the thread has not seen yet
        self._to_notify: set[Request[Delta]] = set()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="ringmill-engine", daemon=True)
        self._thread.start()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def open_answers(self) -> int:
        return self._submitted - self._ended

    def submit(self, request: Request[Delta], notify: Callable[[], None], streamed: bool) -> None:
        self.check_process()
        request.notify, request.streamed = notify, streamed
        request.resume = lambda paused: self._commands.put(partial(self._resume, paused))
        with self._gate:
            self.check_room(request.tenant)
            self._submitted += len(request.choices)
            self._open.update([request] if request.choices else [])
            self._commands.put(partial(self._add, request))

    def check_process(self) -> None:
        if self.forked:
            raise RingmillError("this engine was made before a fork, which its threads do not survive; make one here")

    def check_room(self, tenant: str) -> None:
        if self.stopped:
            raise Stopped(self.stopped)
        waiting = self.open_answers - self._paused - self._stepper.load().running
        if (most := self._max_queue) is None or waiting < most:
            return
        # The request with the most waiting answers counts for half the queue at most, so that it cannot fill it alone.
        largest, by_tenant = 0, Counter[str]()
        for request in tuple(self._open):
            largest, by_tenant[request.tenant] = max(largest, own := request.waiting), by_tenant[request.tenant] + own
        if waiting - max(largest - ceil_div(most, 2), 0) >= most and has_its_share(by_tenant, tenant, most):
            raise Overloaded(f"{waiting} answers are waiting; this server queues {most} (--max-queue)")

    def cancel(self, request: Request[Delta]) -> None:
        if request in self._open:
            self._commands.put(partial(self._drop, request, "abort"))

    def close(self, reason: str) -> None:
        """Stop after the current step. Open requests end with an error."""
        self._stop(reason)
        self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:  # the garbage collector may close an engine from any thread
            self._thread.join()
            self._stepper.close()

    def _stop(self, reason: str) -> None:
        with self._gate:
            self.stopped = self.stopped or reason

    def _run(self) -> None:
        try:
            while not self.stopped:
                self._commands.get()()  # sleeps until there is something to do
                self._run_commands()
                while not self.stopped and (self._step() or self._stepper.waits):
                    self._run_commands()
                self._notify()
        except BaseException as error:
            log.exception("the engine died")
            self._stop(f"the engine died ({type(error).__name__}); see the server's log")
            self._stepper.device.abandon()
        while not self._commands.empty():
            with suppress(Exception):  # whatever killed the engine may break a command too
                self._run_commands()
        for request in set(self._requests.values()):
            request.post(Stopped(self.stopped))
            self._to_notify.add(request)
        self._notify()

    def _step(self) -> StepEvent | None:
        if not self.turns:
            return self._stepper.step(self._notify, self._deliver)
        with self.turns.taken(self._notify) as waited_ns:
            self._run_commands()  # those that came meanwhile
            self._stepper.clock.waited(waited_ns)
            return self._stepper.step(self._notify, self._deliver)

    def _run_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, request: Request[Delta]) -> None:
        for choice in request.choices:
            self._requests[choice] = request
            self._stepper.add(choice)

    def _drop(self, request: Request[Delta], reason: str) -> None:
        listeners = self._stepper.listeners
        listeners.tell(listeners.current, lambda each: each.on_dropped(reason, len(request.unfinished)))
        self._set_paused(request, False)
        self._ended += len(request.unfinished)
        self._open.discard(request)
        while request.unfinished:
            choice = request.unfinished.pop()
            self._stepper.remove(choice)
            del self._requests[choice]

    def _set_paused(self, request: Request[Delta], paused: bool) -> None:
        """Paused answers wait for their reader and not for the engine, so they take no place in the queue."""
        self._paused += (paused - request.paused) * len(request.unfinished)
        request.paused = paused

    def _resume(self, request: Request[Delta]) -> None:
        if request.paused:
            self._set_paused(request, False)
            for choice in sorted(request.unfinished, key=lambda choice: choice.index):
                self._stepper.add(choice)

    def _deliver(self, task: Task, answer: AnswerStep) -> None:
        request = self._requests.get(task)
        if request is None:  # another of its choices failed in this step
            return
        for delta in answer.deltas:
            if delta.finish_reason:
                request.unfinished.remove(task)
                del self._requests[task]
                self._ended, self._paused = self._ended + 1, self._paused - request.paused
            self._post(request, delta)
        if not request.unfinished:
            self._open.discard(request)
        if error := answer.error or request.overflow():
            self._drop(request, "error")
            self._post(request, _for_the_client(error))

    def _post(self, request: Request[Delta], outcome: Delta | Exception) -> None:
        # Pause before posting: the reader resumes the request when it takes the last delta, and must see the flag then.
        if request.streamed and not request.paused and len(request.outbox) >= BACKLOG + 16 * len(request.choices):
            self._set_paused(request, True)
            for choice in request.unfinished:
                self._stepper.remove(choice)
        request.post(outcome)
        if request.streamed or not request.unfinished:
            self._to_notify.add(request)

    def _notify(self) -> None:
        while self._to_notify:
            try:
                self._to_notify.pop().notify()
            except BaseException:
                log.exception("a request's reader could not be woken")


def _for_the_client(error: Exception) -> Exception:
    """Log what was not the sender's fault. An unexpected error may quote anything, so only its type is passed on."""
    if isinstance(error, RequestError):
        return error
    log.error("a request failed", exc_info=error)
    if isinstance(error, EngineError):
        return error
    return EngineError(f"the request failed ({type(error).__name__}); see the server's log")
