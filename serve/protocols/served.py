"""The one place where a protocol gets its engine, by the name in a request's `model`."""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, Self

from ..chat.conversation import Conversation
from ..chat.events import ChatDelta
from ..engine.engine import Engine
from ..engine.limits import SERVER_LIMITS
from ..engine.request import Request
from ..errors import NotFound, RequestError, quoted
from ..grammar.grammar import Grammar
from ..registry.entry import Entry, Lease
from ..registry.registry import Registry
from ..tenant import ANYONE, Tenant
from ..text.chat_text import ChatText

LATEST = ":latest"


class Served(NamedTuple):
    engine: Engine
    name: str  # for the reply
    adapter: str | None  # the LoRA adapter that was asked for
    tenant: Tenant
    lease: Lease

    def prepare_chat(
        self, conversation: Conversation, sampling: dict[str, Any], grammar: Grammar | None
    ) -> Request[ChatDelta]:
        scoped = replace(conversation, scope=(self.tenant.name, sampling.get("cache_salt")))
        return self.engine.prepare_chat(scoped, sampling, grammar, SERVER_LIMITS)

    def render(self, conversation: Conversation) -> ChatText:
        return self.engine.decoder.chat.render(replace(conversation, scope=self.tenant.name))


class Loading(Exception):
    """The model is not loaded yet. The transport waits for `done`, and then calls the endpoint again."""

    def __init__(self, done: Future[Engine]) -> None:
        self.done = done


class Models:
    """The server's models, as one request sees them. The one that it has found stays loaded until `close`."""

    def __init__(self, registry: Registry, tenant: Tenant = ANYONE, queues: bool = False) -> None:
        """If the request `queues`, a full queue refuses it before anything is tokenised."""
        self.registry, self.tenant, self._queues = registry, tenant, queues
        self.lease: Lease | None = None

    def entry(self, name: str | None) -> Entry:
        """It loads nothing. Only a name that was configured is known, so no client chooses a path or a download."""
        if (name := self._configured(name)) and name not in (by_name := self.registry.by_name):
            known = ", ".join(repr(each) for each, entry in by_name.items() if each not in entry.spec.names[1:])
            raise NotFound(f"model is {quoted(name, 200)}; this server has {known}", "model", "model_not_found")
        return self.registry.by_name[name] if name else self.registry.default

    def find(self, name: str | None, needs: str | None = None) -> Served:
        """Call it before anything that must not be done twice, because it may raise Loading.

        A model that lacks the ability that the request `needs` is not loaded for it, since that could unload another.
        """
        entry, name = self.entry(name), self._configured(name)
        if needs and not entry.engine and (card := entry.card) and needs not in card.abilities:
            has = ", ".join(sorted(card.abilities))
            raise RequestError(f"this model, {entry.name}, cannot {needs}; its abilities are {has}", "model")
        self.lease = self.lease or self.registry.lease(entry, self.tenant.name)
        assert self.lease.entry is entry, "a request uses one model"
        if not self.lease.engine.done():
            raise Loading(self.lease.engine)
        engine, adapter = self.lease.engine.result(), name if name and name not in entry.spec.names else None
        if self._queues:
            engine.check_room(self.tenant.name)
        return Served(engine, adapter or entry.name, adapter, self.tenant, self.lease)

    def _configured(self, name: str | None) -> str | None:
        """Ollama's clients add and drop its default tag as they please, and then use that name on any route."""
        spellings = (name, name.removesuffix(LATEST), name + LATEST) if name else ()
        return next((each for each in spellings if each in self.registry.by_name), name)

    def close(self) -> None:
        if self.lease:
            self.registry.release(self.lease)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
