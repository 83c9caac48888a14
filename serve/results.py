"""What comes back from the engine."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .timing import Timings


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model itself, before temperature, penalties or a grammar."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


@dataclass
class Piece:
    """The next part of one answer. The last piece has a `finish_reason`, "stop" or "length", and `timings`."""

    index: int  # prompt * n + choice
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # in the first piece; none for the first token
    cached_tokens: int = 0
    finish_reason: str | None = None
    timings: Timings | None = None


class Result(Piece):
    """A whole answer: all of its pieces in one."""


def join(pieces: Iterable[Piece]) -> list[Result]:
    """A result for each index, in their order."""
    results: dict[int, Result] = {}
    for piece in pieces:
        result = results.get(piece.index) or results.setdefault(piece.index, Result(piece.index))
        result.text += piece.text
        result.token_ids += piece.token_ids
        result.logprobs += piece.logprobs
        result.prompt_logprobs += piece.prompt_logprobs
        result.cached_tokens, result.finish_reason, result.timings = (
            piece.cached_tokens,
            piece.finish_reason,
            piece.timings,
        )
    return [results[index] for index in sorted(results)]
