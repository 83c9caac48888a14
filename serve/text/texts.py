"""Tokenises many texts at once, for embedding and reranking. Nothing is put around them here."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

from ..errors import blamed_on
from .chat_text import ChatEncoder, ChatText
from .tokenizer import Tokenizer

_SHORT = 4096  # characters; a longer text is tokenised in parts, and only as far as it is wanted
_BATCH = 64  # texts in one call of the library, which holds hundreds of bytes for each of their tokens


class Texts:
    """A text that spells one of the `controls` is tokenised as ordinary text."""

    def __init__(self, tokenizer: Tokenizer, controls: Mapping[str, int]) -> None:
        self._tokenizer, self._plain = tokenizer, ChatEncoder(tokenizer, controls)
        self._controls = {id: text for text, id in controls.items()}
        self._unknown = tokenizer.token_id(tokenizer.special_tokens.get("unk_token", ""))
        self._ids = frozenset(self._controls)

    def encode(self, texts: Sequence[str], param: str, enough: int) -> Iterator[list[int]]:
        """Each text's ids. Those of a long text end soon after there are more than `enough`."""
        with blamed_on(param):
            for start in range(0, len(texts), _BATCH):
                batch = texts[start : start + _BATCH]
                quick = [len(text) <= _SHORT and (text.isascii() or _is_whole(text)) for text in batch]
                encoded = iter(self._tokenizer.encode_batch([*compress(batch, quick)]))
                for text, is_quick in zip(batch, quick, strict=True):
                    ids = (
                        next(encoded)
                        if is_quick
                        else _first(self._tokenizer.encode_in_parts(text, special=False), enough)
                    )
                    if not self._ids.isdisjoint(ids) and self._spells_control(text, ids):
                        ids = _first(self._plain.encode_in_parts(ChatText(text, [], self._plain), False), enough)
                    yield ids

    def _spells_control(self, text: str, ids: list[int]) -> bool:
        """The unknown token also stands for any character that the vocabulary lacks."""
        return any(id != self._unknown or self._controls[id] in text for id in self._ids.intersection(ids))


def _first(parts: Iterator[list[int]], enough: int) -> list[int]:
    ids: list[int] = []
    for part in parts:
        ids += part
        if len(ids) > enough:
            break
    return ids


def _is_whole(text: str) -> bool:
    """It has no lone surrogate, which `encode_in_parts` refuses by name."""
    try:
        return bool(text.encode())
    except UnicodeEncodeError:
        return False
