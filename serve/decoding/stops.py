"""When an answer ends: at a stop token, at a stop string, at a line, or at its length."""

import re
import time
from bisect import bisect_right
from collections.abc import Collection, Sequence

from ..text.tokenizer import Tokenizer
from .sampling import SamplingParams

_MARKER = re.compile("[\ud800-\udfff]")


class StopStrings:
    """Filters a stream of text. It holds back what may be the start of a stop string, so no part of one is sent."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped: str | None = None
        self.after = ""  # the text that came with the stop string and followed it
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
            self._held, self.after = "", text[start + len(self.stopped) :]
            return text[:start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    @property
    def withholds(self) -> bool:
        return bool(self._held or self.stopped)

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


class LineStops(StopStrings):
    """Also ends a suggestion for an editor: where it leaves its block, or at a line's end once its time is up."""

    def __init__(self, stop: Sequence[str], indent: int, milliseconds: float) -> None:
        super().__init__(stop)
        self._least, self._milliseconds = indent, milliseconds
        self._began: float | None = None
        self._indent: int | None = None  # of the current line, until it has more than blanks

    def push(self, new: str, *, may_stop: bool = True) -> str:
        end = self._find_end(new, may_stop)
        text = super().push(new[:end], may_stop=may_stop)
        if self.stopped:
            self.after += new[end:]
        elif rest := _MARKER.sub("", new[end:]):
            self.stopped, text = rest, text + self.flush()
        return text

    def _find_end(self, new: str, may_stop: bool) -> int:
        now = time.monotonic()
        self._began = self._began or now
        late = 0 < self._milliseconds < (now - self._began) * 1000
        for at, char in enumerate(new):
            if self._indent is not None and char in " \t":
                self._indent += 1
            elif may_stop and ((late and char == "\n") or (self._indent is not None and self._indent < self._least)):
                return at
            else:
                self._indent = 0 if char == "\n" else None
        return len(new)


class StopRules:
    """A request's stop conditions, worked out once for all its answers.

    A special token that the text skips can still be part of a stop string. It gets a marker: a lone surrogate, which
    decoded text never holds. The marker stands for the token while strings are matched, and is then removed.
    """

    def __init__(
        self, sampling: SamplingParams, tokenizer: Tokenizer, kept_tokens: Collection[int], ends: Collection[str] = ()
    ) -> None:
        """`ends` are tokens that end an answer as the model's own end-of-text tokens do."""
        model_ids = tokenizer.stop_ids | {token for token in map(tokenizer.token_id, ends) if token is not None}
        self.end_ids = frozenset(() if sampling.ignore_eos else model_ids)
        self.token_ids = self.end_ids.union(sampling.stop_token_ids)
        self.min_tokens, self.lines = sampling.min_tokens, (sampling.n_indent, max(sampling.t_max_predict_ms, 0))
        plain = [string for string in sampling.stop_strings if not _MARKER.search(string)]
        skipped = tokenizer.special_ids - set(kept_tokens) if plain and sampling.skip_special_tokens else ()
        texts = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in skipped}
        named = [token for token, text in texts.items() if text and any(text in string for string in plain)]
        named.sort(key=lambda token: -len(texts[token]))  # one token's text may lie inside another's
        self.markers = dict(zip(named, map(chr, range(0xD800, 0xE000)), strict=False))
        marked = plain
        for token, marker in self.markers.items():
            marked = [string.replace(texts[token], marker) for string in marked]
        self.strings = [*plain, *marked]


class Stops:
    """Watches one answer. `max_tokens` is final: defaults and the context have been applied."""

    def __init__(self, rules: StopRules, max_tokens: int) -> None:
        self.token_ids, self.end_ids, self.max_tokens = rules.token_ids, rules.end_ids, max_tokens
        self._rules = rules
        self._strings = LineStops(rules.strings, *rules.lines) if any(rules.lines) else StopStrings(rules.strings)

    @property
    def matched(self) -> str | None:
        """The stop string that has ended the answer, as the request wrote it, or the text that LineStops cut off."""
        found, strings = self._strings.stopped, self._rules.strings
        return strings[strings.index(found) % (len(strings) // 2)] if found in strings else found

    @property
    def withholds(self) -> bool:
        """Whether the end of the text is a stop string, or may become one."""
        return self._strings.withholds

    @property
    def dropped(self) -> str:
        """The end of the text that a stop string has cut off."""
        return (self.matched or "") + self._unmarked(self._strings.after)

    def push(self, token: int, text: str, generated: int) -> str:
        """Take a token and its text, and return the text that is now safe to send."""
        text += self._rules.markers.get(token, "")
        return self._unmarked(self._strings.push(text, may_stop=generated >= self._rules.min_tokens))

    def flush(self) -> str:
        return self._unmarked(self._strings.flush())

    def _unmarked(self, text: str) -> str:
        return _MARKER.sub("", text) if self._rules.markers else text
