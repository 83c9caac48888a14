"""When an answer ends: at a stop token, at a stop string, or at its length."""

from bisect import bisect_right
from collections.abc import Sequence

from .sampling import SamplingParams


class StopStrings:
    """Filters a stream of text. It holds back what may be the start of a stop string, so no part of one is sent."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped: str | None = None
        self._held = ""  # the longest end of the text that a stop string could grow from
        self._stops = sorted(set(stop) - {""})
        self._firsts = {string[0] for string in self._stops}
        self._by_last: dict[str, tuple[str, ...]] = {}
        for string in self._stops:
            self._by_last[string[-1]] = (*self._by_last.get(string[-1], ()), string)

    def push(self, new: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. Without `may_stop`, stop strings that end in `new` are plain text."""
        if self.stopped is not None:
            return ""
        if not self._held and self._firsts.isdisjoint(new):
            return new

        text = self._held + new
        if may_stop and (found := self._find_stop(text, len(self._held))):
            start, self.stopped = found
            self._held = ""
            return text[:start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Whatever was held back."""
        held, self._held = self._held, ""
        return held

    def _find_stop(self, text: str, seen: int) -> tuple[int, str] | None:
        """The start and text of the leftmost stop string among those that end after the first `seen` characters."""
        found: list[tuple[int, str]] = []
        for end in range(seen + 1, len(text) + 1):
            strings = self._by_last.get(text[end - 1])
            if strings and text.endswith(strings, 0, end):
                found += [(end - len(string), string) for string in strings if text.endswith(string, 0, end)]
        return min(found, default=None)

    def _safe_length(self, text: str) -> int:
        """Where the first unfinished stop string begins. Characters before it are sent, so each is passed over once."""
        for start, char in enumerate(text):
            if char in self._firsts:
                tail = text[start:]
                after = bisect_right(self._stops, tail)  # strings that extend the tail sort directly after it
                if after < len(self._stops) and self._stops[after].startswith(tail):
                    return start
        return len(text)


class Stops:
    """One answer's stop conditions. `max_tokens` is final: defaults and the context have been applied."""

    def __init__(self, sampling: SamplingParams, eos_ids: frozenset[int], max_tokens: int) -> None:
        self.token_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else eos_ids)
        self.strings = StopStrings(sampling.stop_strings)
        self.min_tokens, self.max_tokens = sampling.min_tokens, max_tokens

    def hit_by(self, token: int) -> bool:
        """Whether this token is a stop token, or its text has just completed a stop string."""
        return token in self.token_ids or self.strings.stopped is not None
