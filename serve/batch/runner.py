"""Keeps the engine full with a job's lines. They go to the same endpoints as the HTTP API's requests."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from pydantic import ValidationError

from ..errors import EngineError, Stopped
from ..protocols import endpoints
from ..protocols.endpoint import Answer
from ..protocols.failures import classify, explain
from ..protocols.served import Loading, Models
from ..registry.registry import Registry
from ..results import Delta
from .lines import URLS, Line, Problem
from .results import Results

_TICK_SECONDS = 0.5

log = logging.getLogger("ringmill")


class Runner:
    def __init__(self, registry: Registry, results: Results) -> None:
        self._registry, self._results = registry, results
        self._endpoints = {endpoint.path: endpoint for endpoint in endpoints() if endpoint.path in URLS}
        self._next: SimpleQueue[Callable[[], None]] = SimpleQueue()  # what other threads leave for this one to do
        self._answers = 0  # the choices of the open requests, and the lines that wait for a load
        self._holds: dict[Answer[Delta], Models] = {}
        self.usage = Counter[str]()

    def run(self, lines: Iterable[Line], tick: Callable[[], None]) -> None:
        """As many answers wait as run, so a free slot in the batch is filled in the very next step."""
        most = 2 * max(entry.settings.max_users for entry in self._registry.entries)
        for line in lines:
            self._start(line, Models(self._registry))
            while self._answers >= most or not self._next.empty():
                self._work(tick)
        while self._answers:
            self._work(tick)

    def _work(self, tick: Callable[[], None]) -> None:
        with suppress(Empty):
            self._next.get(timeout=_TICK_SECONDS)()
        tick()

    def _start(self, line: Line, models: Models) -> None:
        if line.problem:
            return self._results.write(line, 400, None, line.problem)
        endpoint = self._endpoints[line.url]
        assert endpoint.body
        try:
            answer = endpoint.handle(models, body=endpoint.body.model_validate(_body(line)))
            assert isinstance(answer, Answer)
        except Loading as loading:
            self._answers += 1
            return loading.done.add_done_callback(lambda _: self._next.put(partial(self._again, line, models)))
        except Exception as error:
            models.close()
            return self._fail(line, explain(error.errors()) if isinstance(error, ValidationError) else error)
        self._answers += len(answer.request.choices)
        self._holds[answer] = models
        if compiling := answer.engine.compile(answer.request):
            compiling.add_done_callback(lambda done: self._next.put(partial(self._submit, line, answer, done.result)))
        else:
            self._submit(line, answer, lambda: None)

    def _again(self, line: Line, models: Models) -> None:
        self._answers -= 1
        self._start(line, models)

    def _end(self, answer: Answer[Delta]) -> None:
        self._answers -= len(answer.request.choices)
        self._holds.pop(answer).close()

    def _submit(self, line: Line, answer: Answer[Delta], check_grammar: Callable[[], None]) -> None:
        try:
            check_grammar()
            answer.engine.submit(answer.request, partial(self._next.put, partial(self._finish, line, answer)), False)
        except Exception as error:
            self._end(answer)
            self._fail(line, error)

    def _finish(self, line: Line, answer: Answer[Delta]) -> None:
        self._end(answer)
        try:
            body = answer.whole(answer.request.results())
        except Exception as error:
            return self._fail(line, error)
        finally:
            answer.engine.cancel(answer.request)
        self.usage.update(vars(answer.request.usage))
        self._results.write(line, 200, body)

    def _fail(self, line: Line, error: Exception) -> None:
        if isinstance(error, Stopped) and self._registry.stopped:
            raise error  # no fault of the line's, so the next run tries it again
        failure = classify(error)
        if failure.status >= 500 and not isinstance(error, EngineError):
            log.error("line %d failed", line.number, exc_info=error)
        code = failure.code or ("invalid_request" if failure.status < 500 else "server_error")
        hint = " (--served-model-name)" * (code == "model_not_found")
        body = self._endpoints[line.url].errors.write(failure)
        self._results.write(line, failure.status, body, Problem(code, failure.message + hint))


def _body(line: Line) -> dict[str, Any]:
    """Nothing is streamed or stored. The seed makes a job's rows the same however often it is interrupted."""
    body = (line.body or {}) | {"stream": None, "stream_options": None, "store": False}
    if body.get("seed") is None:
        body["seed"] = int.from_bytes(hashlib.blake2b(ascii(line.custom_id).encode(), digest_size=7).digest())
    return body
