"""Carries a conversation's pictures into its prompt.

While messages are reshaped, a picture is a secret mark in its message's text, so it goes wherever that text goes. The
marks become the template's own picture parts at the last moment, and then each picture's layout takes its place.
"""

import re
import secrets
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...device import RingmillError
from ...models.vision.picture import Picture, read_picture
from ...models.vision.vision import Vision
from ..errors import RequestError
from ..text.chat_text import ChatText
from .history import Message
from .picture_parts import file_bytes
from .template import ChatTemplate

MAX_PICTURES = 500
MAX_PICTURE_TOKENS = 1 << 18  # in one conversation, since a small file can stand for thousands

# Templates take picture parts only from some roles. In a message of another role, the mark stays in the text.
_ROLES_WITH_PARTS = (("user", "assistant", "tool", "system"), ("user", "assistant", "tool"), ("user",))


class PictureStyle:
    """How one model's prompts show a picture. `problem` says why they cannot."""

    def __init__(self, template: ChatTemplate, vision: Vision | None) -> None:
        self.controls, self._vision = template.controls, vision
        self.problem = vision.problem if vision else "this is a text model; use one that can see, or leave it out"
        self.placeholder = self.framed = self._token = ""
        if vision is None or self.problem:
            return
        token = next((text for text, id in self.controls.ids.items() if id == vision.token), None)
        if token is None:
            self.problem = f"this model's tokenizer lacks the pictures' token, {vision.token}; use its original files"
            return
        self._token, self.placeholder = self.controls.sign(token), self.controls.sign(vision.processor.placeholder)
        self.framed = self._framed(template)

    def layout(self, picture: Picture) -> tuple[str, int]:
        """The signed text that stands for a picture, and how many picture tokens it has."""
        assert self._vision
        pieces = self._vision.processor.layout(picture.width, picture.height)
        texts = (self.controls.sign(each) if isinstance(each, str) else self._token * each.tokens for each in pieces)
        return "".join(texts), sum(each.tokens for each in pieces if not isinstance(each, str))

    def _framed(self, template: ChatTemplate) -> str:
        """The placeholder, with whatever the template writes around it."""
        edge = {"type": "text", "text": "83059417"}
        with suppress(RingmillError):
            prompt = template.render([{"role": "user", "content": [edge, {"type": "image"}, edge]}])
            match self.controls.signed(prompt).split(edge["text"]):
                case [_, between, _] if between.count(self.placeholder) == 1:
                    return between
        return self.placeholder


class Album:
    """The pictures of one conversation."""

    def __init__(self, style: PictureStyle, scope: Hashable) -> None:
        self.sees, self._style, self._scope = not style.problem, style, scope
        self._pictures: list[Picture] = []
        self._layouts: list[str] = []
        self._tokens = 0
        self._as_parts: list[int] = []  # the pictures that the template got as parts, in the latest rendering
        self._secret = f"{secrets.randbits(96):030d}"  # digits, which no filter changes
        self._break = f"{self._secret}1"  # between two parts of text
        self._marks = re.compile(rf"{self._secret}(?:1|0(\d{{4}}))")

    def check_count(self, count: int) -> None:
        if self.sees and count > MAX_PICTURES:
            raise RingmillError(f"there are {count} pictures; this server takes {MAX_PICTURES}, so leave some out")

    def joined(self, parts: Sequence[str | Mapping[str, Any]]) -> str:
        """One text for a message's texts and picture parts."""
        if all(isinstance(part, str) for part in parts):
            return "\n".join(map(str, parts))
        pieces, after_text = [], False
        for part in parts:
            if not isinstance(part, str):
                pieces.append(self._add(part))
                after_text = False
            elif part:
                pieces.append(self._break * after_text + part)
                after_text = True
        return "".join(pieces)

    def has_picture(self, message: Message) -> bool:
        return isinstance(content := message.get("content"), str) and self._secret in content

    def render(self, messages: list[Message], render: Callable[[list[Message]], ChatText]) -> ChatText:
        """Gives the template picture parts in as many roles as it prints them for."""
        present = {message["role"] for message in messages if self.has_picture(message)}
        for roles in filter(None, dict.fromkeys(frozenset(present.intersection(each)) for each in _ROLES_WITH_PARTS)):
            self._as_parts = []
            with suppress(RingmillError):
                prompt = render([self._with_parts(message, roles) for message in messages])
                if self._style.controls.signed(prompt).count(self._style.placeholder) == len(self._as_parts):
                    return prompt
        self._as_parts = []
        return render(messages)

    def laid_out(self, prompt: ChatText) -> tuple[ChatText, list[Picture]]:
        """The latest rendering with each picture's layout in its place, and the pictures in that order."""
        if not self._pictures:
            return prompt, []
        style, shown = self._style, []
        signed, as_parts = style.controls.signed(prompt), iter(self._as_parts)
        if signed.count(style.placeholder) != len(self._as_parts):
            raise RingmillError("the chat template writes a placeholder for no picture; mend it (--chat-template)")

        def replaced(found: re.Match[str]) -> str:
            if found[0] == self._break:
                return "\n"
            shown.append(index := int(found[1]) if found[1] else next(as_parts))
            return style.framed.replace(style.placeholder, self._layouts[index]) if found[1] else self._layouts[index]

        signed = re.sub(f"{self._marks.pattern}|{re.escape(style.placeholder)}", replaced, signed)
        if missing := set(range(len(self._pictures))) - set(shown):
            problem = f"the chat template leaves picture {min(missing) + 1} of {len(self._pictures)} out of the prompt"
            raise RingmillError(f"{problem}; send it in a user's message")
        return style.controls.read(signed), [self._pictures[index] for index in shown]

    def _add(self, part: Mapping[str, Any]) -> str:
        """An error gives the picture's number, since each protocol counts messages in its own way."""
        number = len(self._pictures) + 1
        if not self.sees:
            raise RingmillError(f"there is a picture, but {self._style.problem}")
        try:
            picture = read_picture(file_bytes(part), self._scope)
            layout, tokens = self._style.layout(picture)
        except RingmillError as error:
            raise RingmillError(f"picture {number} cannot be used: {error}") from None
        self._tokens += tokens
        if self._tokens > MAX_PICTURE_TOKENS:
            problem = f"the first {number} pictures make {self._tokens} tokens; this server takes {MAX_PICTURE_TOKENS}"
            raise RequestError(f"{problem}, so leave some out", "messages", "context_length_exceeded")
        self._pictures.append(picture)
        self._layouts.append(layout)
        return f"{self._secret}0{len(self._pictures) - 1:04d}"

    def _with_parts(self, message: Message, roles: Collection[str]) -> Message:
        if not (message["role"] in roles and self.has_picture(message)):
            return message
        parts: list[dict[str, str]] = []
        for place, piece in enumerate(self._marks.split(message["content"])):  # a text, a picture's number, a text...
            if piece and place % 2:
                parts.append({"type": "image"})
                self._as_parts.append(int(piece))
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts}
