"""Follows answers through their grammar, by way of its worker process. After the compile, nothing here waits for it."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ..errors import EngineError, RequestError, Stopped
from .grammar import Grammar

if TYPE_CHECKING:
    from .worker import Update

_EXHAUSTED = "it is too deep, or needs more time or memory than this server gives a grammar; simplify it"
_POLL_SECONDS = 0.05


class GrammarSession:
    """One request's grammar. At most one message to its worker is unanswered, so sending never blocks.

    The worker is closed when none of the request's answers is in the batch, and started again if one comes back.
    """

    def __init__(self, grammar: Grammar, start_worker: Callable[[], Connection]) -> None:
        self._grammar, self._start_worker = grammar, start_worker
        self.worker: Connection | None = None
        self.error: Exception | None = None  # it fails every answer
        self._numbers = count()
        self._known: dict[GrammarMatcher, int] = {}  # the answers that the worker follows, with their numbers
        self._forgotten: list[int] = []
        self._unsent: dict[GrammarMatcher, list[int]] = {}  # with their drafts
        self._asked: list[GrammarMatcher] | None = None  # whose masks the unanswered message will bring
        self._first: list[bytes] = []
        self.abandoned = False  # any thread may set it, to end `compile`

    @property
    def compiled(self) -> bool:
        return bool(self._first)

    def compile(self) -> None:
        """Waits for the first mask, so that a grammar that cannot be enforced is refused before any work starts."""
        if not self.abandoned:
            self._send_grammar()
        while self.worker and self.busy and not self.abandoned:
            if self.worker.poll(_POLL_SECONDS):
                self.receive()
        if self.abandoned:
            self.close()
            raise Stopped("the engine stopped before the grammar was compiled")
        if self.error:
            raise self.error

    @property
    def busy(self) -> bool:
        return self._asked is not None

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self, self._first)

    def ask(self, matcher: "GrammarMatcher", draft: list[int]) -> None:
        """Want the masks after an answer's tokens so far. `send` passes that on."""
        matcher.masks, self._unsent[matcher] = None, draft

    def forget(self, matcher: "GrammarMatcher") -> None:
        """The answer has left the batch. If it comes back, the worker gets its tokens again from the first."""
        self._unsent.pop(matcher, None)
        if (number := self._known.pop(matcher, None)) is not None:
            self._forgotten.append(number)
            matcher.sent = 0
        if self._asked:
            self._asked = [other if other is not matcher else self.matcher() for other in self._asked]
        if not (self._known or self._unsent):
            self.close()

    def send(self) -> None:
        if self.busy or not self._unsent or self.error:
            return
        if self.worker is None:
            return self._send_grammar()
        updates: list[Update] = [(number, None, [], None) for number in self._forgotten]
        for matcher, draft in self._unsent.items():
            number = self._known.setdefault(matcher, next(self._numbers))
            updates.append((number, matcher.tokens[matcher.sent if matcher.cut is None else 0 :], draft, matcher.cut))
            matcher.sent = len(matcher.tokens)
        self._asked, self._unsent, self._forgotten = list(self._unsent), {}, []
        with suppress(ConnectionError):  # `receive` finds that the worker has died
            self.worker.send(updates)

    def receive(self) -> None:
        """Call it when the session is busy and its worker can be read."""
        assert self.worker and self._asked is not None
        try:
            reply = self.worker.recv()
        except (EOFError, OSError):
            reply = _EXHAUSTED
        if isinstance(reply, str):
            self.error = _refusal(self._grammar, reply)
            return self.close()
        self._first += [] if self._first else reply[0]  # in place, since the matchers were made before the compile
        for matcher, masks in zip(self._asked, reply, strict=False):  # nobody asks for the reply to a compile
            matcher.masks, matcher.holds = ([], masks) if isinstance(masks, bool) else (masks, False)
        self._asked = None
        self.send()

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker, self._asked, self._forgotten = None, None, []

    def _send_grammar(self) -> None:
        try:
            self.worker, self._asked = self._start_worker(), []
            with suppress(ConnectionError):
                self.worker.send(self._grammar.lark)
        except ValueError as error:
            self.error = _refusal(self._grammar, str(error))
        except (OSError, EOFError) as error:
            self.error = EngineError(f"no process could be started for the grammar ({error!r})")


class GrammarMatcher:
    """One answer's place in its grammar."""

    def __init__(self, session: GrammarSession, masks: list[bytes]) -> None:
        self.session = session
        self.tokens: list[int] = []
        self.sent = 0  # how many of them the worker has
        # A bit for each token that may come next, and the same after each token of the draft. The list is empty if
        # the answer is complete, and None while the worker computes it.
        self.masks: list[bytes] | None = masks
        # Once a stop has ended the answer: the text that it took off the end, and then whether the rest fits.
        self.cut: str | None = None
        self.holds = False

    @property
    def ready(self) -> bool:
        return self.masks is not None or self.session.error is not None


def _refusal(grammar: Grammar, error: str) -> RequestError:
    """llguidance's error in the request's terms, without its listing of the Lark."""
    reason = " ".join(re.split(r"\n *\d+ \| |<non-verbose/>", error)[0].split())
    if reason.startswith("NoExtension"):
        reason = "no text matches it"
    elif "ff_tokens" in reason:
        reason = "the text that it forces is too long or endless; give each recursion a way to end"
    elif not grammar.verbatim:
        reason = re.sub(r"^(at )?\d+\(\d+\): ", "", reason)
    return RequestError(f"{grammar.param} cannot be enforced: {reason[:300]}", grammar.param)
