"""Only the template writes control tokens. What a client sent stays text, even if it spells one.

Escaping a client's strings would not do, since a template joins and rewrites them: '<' ~ key ~ '>' can spell a token
that `key` does not. So it is the template's own strings that are changed. Each control token in them gets a secret
signature before it, and after rendering, the signatures show which tokens are real.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from ..text.chat_text import ChatEncoder, ChatText, Control
from ..text.tokenizer import Tokenizer

_ROLES = ("system", "user", "assistant", "tool", "function", "observation")
# Many marks are added tokens that are not flagged special. So are ordinary words and HTML tags, such as Gemma's.
_MARK = re.compile(r"<[|\uff5c]|(?=.*[^\W\d_])(?=.*[^\w\s▁])", re.DOTALL)  # <|, or a letter and a sign
# These count even if the template lacks them. The last kinds lay a picture out.
_KNOWN_MARK = re.compile(r"^<[|\uff5c]|think|tool|^<(.*image|global-img|row_\d+_col_)", re.IGNORECASE)


class ControlTokens:
    """The control tokens of one model, whose template holds the strings `literals`."""

    def __init__(self, tokenizer: Tokenizer, literals: Collection[str]) -> None:
        added = {token.content: id for id, token in tokenizer.added.items()}
        marks = [text for text in added if _MARK.match(text)]
        source = "\0".join(["", *literals, ""])
        heads = _heads(marks, literals, source)
        controls = {text for text in marks if text in source or text in heads or _KNOWN_MARK.search(text)}
        flagged = tokenizer.special_ids | tokenizer.stop_ids
        controls |= {text for text, id in added.items() if id in flagged and len(text.strip()) > 1}
        self.ids = {text: id for text, id in added.items() if text in controls}
        self._encoder = ChatEncoder(tokenizer, self.ids)

        self._whole, self._begun = _signature(), _signature()
        self._signatures = re.compile(f"({self._whole}|{self._begun})")
        self._allowed = {self._whole: self.ids.keys(), self._begun: heads.keys()}
        self._lengths = sorted({len(text) for text in controls}, reverse=True)
        self._head = re.compile(rf"(?:{_any_of(heads.values())})(?=\Z|[%{{])")

    def sign(self, text: str, tokens: Iterable[str] | None = None) -> str:
        """Vouch for the control tokens in a text, or only for some."""
        found = [token for token in (self.ids if tokens is None else tokens) if token in self.ids and token in text]
        return re.sub(_any_of(found), rf"{self._whole}\g<0>", text) if found else text

    def sign_literal(self, text: str) -> str:
        """A template's string may also end with the head of a token, as in '<|' + role + '|>'."""
        return self._head.sub(rf"{self._begun}\g<0>", self.sign(text))

    def cut(self, value: Any, start: int | None, stop: int | None) -> Any:
        """value[start:stop], in which signatures take no room. Each stays with the character after it."""
        if not (isinstance(value, str) and self._signatures.search(value)):
            return value[start:stop]
        return "".join(re.findall(f"(?:{self._whole}|{self._begun})*.", value, re.DOTALL)[start:stop])

    def signed(self, text: ChatText) -> str:
        """The opposite of `read`."""
        starts = [control.start for control in text.controls]
        return self._whole.join(text[start:stop] for start, stop in zip([0, *starts], [*starts, None], strict=True))

    def read(self, signed: str) -> ChatText:
        """The text without its signatures."""
        for signature in self._allowed:  # in case it went through `tojson(ensure_ascii=true)`
            signed = signed.replace(json.dumps(signature)[1:-1], signature)
        pieces = self._signatures.split(signed)
        controls, at = [], len(pieces[0])
        for signature, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            allowed = self._allowed[signature]
            if token := next((piece[:length] for length in self._lengths if piece[:length] in allowed), None):
                controls.append(Control(at, at + len(token), self.ids[token]))
            at += len(piece)
        return ChatText("".join(pieces[::2]), controls, self._encoder)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of them, which matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def _signature() -> str:
    """Yi syllables, because they have no case, are printable, and are in no set that a template strips."""
    return "".join(chr(0xA000 + secrets.randbelow(1024)) for _ in range(8))


def _heads(tokens: Iterable[str], literals: Collection[str], source: str) -> dict[str, str]:
    """The tokens that a template can put together around a role or a word of its own, each with its first part."""
    words = {*literals, *(case(role) for role in _ROLES for case in (str.lower, str.upper, str.title))} - {""}
    heads = {}
    for token in tokens:
        for head, _, tail in (token.partition(word) for word in words if word in token):
            # Each part is a string's end or start, or is beside the %s or {} of a format.
            if head and any(head + after in source for after in "\0%{") and any(b + tail in source for b in "\0s}"):
                heads[token] = head
    return heads
