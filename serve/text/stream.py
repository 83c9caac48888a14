"""Turns one answer's tokens into text as they arrive, holding back half characters and possible stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Collection, Sequence

from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The incremental detokeniser of one answer. Its state is at most three bytes and part of one stop string.

    An empty `prompt_ids` means that the answer starts a text. `keep` lists special ids to print despite `skip_special`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        *,
        skip_special: bool = True,
        keep: Collection[int] = (),
    ) -> None:
        self.stopped: str | None = None
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._keep = frozenset(keep)
        self._utf8 = _Utf8Decoder("replace")
        self._started = False
        self._drop_space = tokenizer.starts_with_space and len(prompt_ids) == 0
        self._unfinished = _unfinished_character(b"".join(map(tokenizer.token_bytes, prompt_ids[-3:])))

        self._held = ""  # the longest end of the text that a stop string could grow from
        self._stops = sorted(set(stop) - {""})
        self._firsts = {string[0] for string in self._stops}
        self._by_last: dict[str, tuple[str, ...]] = {}
        for string in self._stops:
            self._by_last[string[-1]] = (*self._by_last.get(string[-1], ()), string)

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. Without `may_stop`, stop strings that end in this token are plain text."""
        data = self._token_bytes(token)
        if not data or self.stopped is not None or (token in self._skipped and token not in self._keep):
            return ""
        if not self._started:
            data = self._start(data)
        new = self._utf8.decode(data)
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
        """Whatever was held back. A character that the answer never finished is U+FFFD, as in `Tokenizer.decode`."""
        if self.stopped is not None:
            return ""
        held, self._held = self._held, ""
        return held + self._utf8.decode(b"", final=True)

    def _start(self, data: bytes) -> bytes:
        self._started = True
        if 0x80 <= data[0] < 0xC0:  # a prompt given as ids can end inside a character, which the answer then finishes
            return self._unfinished + data
        return data.removeprefix(b" ") if self._drop_space else data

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


def _unfinished_character(data: bytes) -> bytes:
    utf8 = _Utf8Decoder("replace")
    utf8.decode(data)
    return utf8.getstate()[0]
