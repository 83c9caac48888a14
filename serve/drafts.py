"""Prompt lookup: guesses an answer's next tokens from what followed the same tokens earlier."""

from array import array

_SUFFIXES = (6, 2)  # lengths to look for, the more telling first
_LEAST_DOUBT, _FIRST_DOUBT, _MOST_DOUBT = -2, 2, 16
_TOKEN_BYTES = array("i").itemsize


class Drafter:
    """Follows one earlier place in the text for as long as the answer repeats it. Following is free, and only a draft
    costs rows, so a draft is as long as the match, less some doubt that a miss raises and a hit lowers."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._text = bytearray()
        self._next = 0  # the token after the match
        self._matched = 0
        self._doubt = _FIRST_DOUBT

    def draft(self, tokens: list[int]) -> list[int]:
        """`tokens` is the prompt and the answer so far."""
        for token in tokens[len(self._text) // _TOKEN_BYTES :]:
            self._matched = self._matched + 1 if self._matched and tokens[self._next] == token else 0
            self._next += 1
        self._text += array("i", tokens[len(self._text) // _TOKEN_BYTES :]).tobytes()
        if self._matched < _SUFFIXES[0]:
            self._search(tokens)
        if not self._matched:
            return []
        period = len(tokens) - self._next  # a match that reaches the end of the text is a loop
        return [tokens[self._next + i % period] for i in range(min(self._most, self._matched - self._doubt))]

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._doubt = max(self._doubt - 1, _LEAST_DOUBT)
        elif accepted == 0:
            self._doubt = min(self._doubt + 2, _MOST_DOUBT)

    def _search(self, tokens: list[int]) -> None:
        for length in _SUFFIXES:
            if self._matched < length < len(tokens) and (start := self._latest(length)) is not None:
                self._next, self._matched = start + length, length
                limit = min(self._next, self._most + _MOST_DOUBT)
                while self._matched < limit and tokens[self._next - self._matched - 1] == tokens[-self._matched - 1]:
                    self._matched += 1

    def _latest(self, length: int) -> int | None:
        """Where the text's last `length` tokens last stood before."""
        suffix, end = self._text[-length * _TOKEN_BYTES :], len(self._text) - _TOKEN_BYTES
        while (at := self._text.rfind(suffix, 0, end)) >= 0:
            if at % _TOKEN_BYTES == 0:
                return at // _TOKEN_BYTES
            end = at + len(suffix) - 1
        return None
