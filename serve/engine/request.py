"""A request as its reader sees it. The engine thread fills its outbox, and the reader's thread empties it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from ...device.arrays import FLOAT32, Array
from ..errors import RequestError
from ..grammar.matcher import GrammarSession
from ..results import Delta, Result, Timings, Usage
from ..tasks.task import Task
from ..tenant import Tenant
from .limits import Limits

Event = TypeVar("Event", bound=Delta, covariant=True)


class Request(Generic[Event]):
    """A task for each choice; they start and fail together. `read` turns a raw delta into the reader's event."""

    def __init__(self, choices: Sequence[Task], read: Callable[[Delta], Event], limits: Limits) -> None:
        self.choices, self._read, self._limits = choices, read, limits
        self.tenant = ""
        for choice in choices:
            choice.sequence.request = choices[0].sequence.request
        self._whole: dict[int, Result] = {}  # the answers so far, if they are not streamed
        self._held = 0  # tokens and logprobs in those
        self.timings: Timings | None = None  # the latest that the reader has taken
        self._unread, self._tokens_read = len(choices), 0

        # These belong to the loop, which sets the callbacks when the request is submitted.
        self.outbox: deque[Delta | Exception] = deque()
        self.unfinished = set(choices)
        self.streamed = False
        self.paused = False  # its reader has fallen behind, so it has left the batch until the outbox is empty
        self.notify: Callable[[], None] = lambda: None
        self.resume: Callable[[Request[Delta]], None] = lambda _: None

    @property
    def finished(self) -> bool:
        """The reader has taken everything."""
        return self._unread == 0

    @property
    def grammar(self) -> GrammarSession | None:
        return self.choices[0].matcher.session if self.choices and self.choices[0].matcher else None

    @property
    def waiting(self) -> int:
        """How many of its answers are in the engine's queue. Any thread may ask."""
        return 0 if self.paused else sum(not choice.sequence.pages for choice in tuple(self.unfinished))

    @property
    def usage(self) -> Usage:
        """Counts the tokens that the reader has taken so far."""
        firsts = self.choices[:: self.choices[0].sampling.n]
        cached = sum(choice.sequence.cache_hits or 0 for choice in firsts)
        thought = min(sum(choice.reasoning_tokens for choice in self.choices), self._tokens_read)
        seen = sum(span.stop - span.start for choice in firsts for span in choice.sequence.spans)
        return Usage(sum(choice.prompt_length for choice in firsts), cached, self._tokens_read, thought, seen)

    def admit(self, tenant: Tenant, load_ns: int) -> None:
        """Say whose it is, and how long it waited for its model to load. Call it before submitting."""
        self.tenant = tenant.name
        for choice in self.choices:
            choice.sequence.tenant, choice.sequence.salt = tenant.name, tenant.salted(choice.sequence.salt)
            choice.stopwatch.waited_for_load(load_ns)

    def time_every_step(self) -> None:
        """Have the last event of every step carry the timings so far. Call it before submitting."""
        for choice in self.choices:
            choice.stopwatch.continuous = True

    def prompt_of(self, index: int) -> list[int]:
        choice = self.choices[index]
        return choice.sequence.tokens[: choice.prompt_length]

    def embeddings(self) -> list[Array]:
        """Once every input has ended."""
        return [choice.arrays[0] for choice in self.choices]

    def scores(self) -> Array:
        """Once every document has ended."""
        return np.array([choice.arrays[0] for choice in self.choices], FLOAT32)

    def post(self, outcome: Delta | Exception) -> None:
        """On the engine's thread. An answer that is not streamed goes to the outbox in one piece, when it ends."""
        if self.streamed or isinstance(outcome, Exception):
            return self.outbox.append(outcome)
        result = self._whole.get(outcome.index) or self._whole.setdefault(outcome.index, Result(outcome.index))
        result.add(outcome)
        self._held += len(outcome.token_ids) + sum(1 + len(entry.top) for entry in outcome.logprobs)
        self._held += sum(2 + len(entry.top) for entry in outcome.prompt_logprobs)
        if outcome.finish_reason:
            self.outbox.append(self._whole.pop(outcome.index))

    def overflow(self) -> RequestError | None:
        if self._held <= self._limits.reply_values:
            return None
        problem = f"the reply has passed {self._limits.reply_values} tokens and logprobs, which is this server's limit"
        return RequestError(f"{problem}; set stream to true, or ask for less", "stream")

    def take(self) -> Event | None:
        """A stream's next event, if one is waiting. Raises EngineError or RequestError if the request has failed."""
        delta = self._next()
        return self._read(delta) if delta else None

    def results(self) -> list[Event]:
        """Each answer whole, once a request that is not streamed has notified its reader. Raises as `take` does."""
        return [self._read(result) for result in sorted(iter(self._next, None), key=lambda result: result.index)]

    def _next(self) -> Delta | None:
        if not self.outbox:
            return None
        delta = self.outbox.popleft()
        if self.paused and not self.outbox:
            self.resume(self)
        if isinstance(delta, Exception):
            self._unread = 0
            raise delta
        self._unread -= delta.finish_reason is not None
        self._tokens_read += len(delta.token_ids)
        self.timings = delta.timings or self.timings
        return delta
