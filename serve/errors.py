"""The ways a request can fail."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..device import RingmillError


class RequestError(RingmillError):
    """The request itself is wrong. `param` names the field."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class EngineError(RuntimeError):
    """A sound request could not be finished."""


class Stopped(EngineError):
    """The engine has died or been closed."""


class Overloaded(EngineError):
    """The queue is full. The same request may succeed later."""


@contextmanager
def blamed_on(param: str) -> Iterator[None]:
    """Name the request's field in errors from code that knows nothing of requests."""
    try:
        yield
    except RequestError:
        raise
    except RingmillError as error:
        raise RequestError(str(error), param) from None
