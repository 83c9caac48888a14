"""Turns one answer's tokens into text as they arrive, holding back half characters."""

import codecs
from collections.abc import Collection, Sequence

from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The incremental detokeniser of one answer. Its state is at most three bytes.

    An empty `prompt_ids` means that the answer starts a text. `keep` lists special ids to print despite `skip_special`.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], *, skip_special: bool = True, keep: Collection[int] = ()
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._keep = frozenset(keep)
        self._utf8 = _Utf8Decoder("replace")
        self._started = False
        self._drop_space = tokenizer.starts_with_space and len(prompt_ids) == 0
        self._unfinished = _unfinished_character(b"".join(map(tokenizer.token_bytes, prompt_ids[-3:])))

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        data = self._token_bytes(token)
        if not data or (token in self._skipped and token not in self._keep):
            return ""
        return self._utf8.decode(data if self._started else self._start(data))

    @property
    def between_characters(self) -> bool:
        return not self._utf8.getstate()[0]

    def flush(self) -> str:
        """A character that the answer never finished is U+FFFD, as in `Tokenizer.decode`."""
        return self._utf8.decode(b"", final=True)

    def _start(self, data: bytes) -> bytes:
        self._started = True
        if 0x80 <= data[0] < 0xC0:  # a prompt given as ids can end inside a character, which the answer then finishes
            return self._unfinished + data
        return data.removeprefix(b" ") if self._drop_space else data


def _unfinished_character(data: bytes) -> bytes:
    utf8 = _Utf8Decoder("replace")
    utf8.decode(data)
    return utf8.getstate()[0]
