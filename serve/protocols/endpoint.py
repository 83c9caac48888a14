"""What a wire protocol supplies. It translates requests and events, and holds no template, tool or stop logic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from ..engine.request import Request
from ..results import Delta
from .failures import OPENAI_ERRORS, ErrorShape, Failure
from .served import Served

Event = TypeVar("Event", bound=Delta)


class Answer(ABC, Generic[Event]):
    """A prepared request, which a transport submits, and how a protocol writes what comes of it."""

    def __init__(self, served: Served, request: Request[Event], streamed: bool | None = False) -> None:
        self.engine, self.request, self.streamed = served.engine, request, bool(streamed)
        request.admit(served.tenant, served.lease.waited_ns)

    @abstractmethod
    def whole(self, results: list[Event]) -> Mapping[str, Any]:
        """The body of an answer that is not streamed. Its long lists may be `lazy`."""


class StreamableAnswer(Answer[Event]):
    """The same, for an endpoint that can also stream."""

    @abstractmethod
    def events(self, event: Event) -> list[bytes]:
        """What a stream sends for one event. The request is `finished` when this is called with its last."""

    def is_large(self, event: Event) -> bool:
        """Whether `events` may take long over this one, and so must run off the event loop."""
        return False

    def keep_alive(self) -> bytes:
        """What a stream sends when it has long had nothing to say. It must not look like a token.

        Clients of server-sent events skip a comment, and proxies count it as traffic.
        Where clients time out between events, send one.
        """
        return b": keep-alive\n\n"

    @abstractmethod
    def failure(self, failure: Failure) -> bytes:
        """What ends a stream that fails after it has begun."""


class Endpoint(NamedTuple):
    """`handle` takes the `Models`, and then by name its `body` and the parameters of its path and its query.

    It returns an `Answer`, a reply that is ready, or the JSON of a long one in parts. Without a body it must be quick.
    Its name and its docstring are for the OpenAPI page, as is the type of its `reply`.
    """

    method: str
    path: str
    handle: Callable[..., Answer[Any] | Mapping[str, Any] | Iterator[str]]
    body: type[BaseModel] | None = None
    reply: Any = None
    stream: str = ""  # the media type of its streams, if it has any
    queues: bool = False  # whether it gives the engine work. One that streams does, and need not say so
    errors: ErrorShape = OPENAI_ERRORS
    any_type: bool = False  # whether its body is read as JSON whatever its Content-Type says
