"""Fill in the middle: a model's own tokens for it, and the prompt that asks for the code between two texts."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ..errors import ContextExceeded, RequestError, blamed_on
from .chat_text import ChatEncoder, ChatText
from .tokenizer import Tokenizer


class Marks(NamedTuple):
    """How one family spells its tokens. A model need not have those after `middle`."""

    prefix: str
    suffix: str
    middle: str | None
    ends: tuple[str, ...] = ()
    repository: str = ""
    files: tuple[str, ...] = ()  # what may begin a file, best first
    opening: tuple[str, ...] = ()
    suffix_first: bool = False  # so that typing leaves the suffix cached. Only a model trained for it can read that
    sign: str | None = None  # a token that tells it from another family with the same marks


_FAMILIES = [
    Marks(  # Granite 4. It finds names in other files more often under a comment than after its <|filename|>
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ends=("<|fim_pad|>", "<|reponame|>", "<|filename|>"),
        suffix_first=True,
        sign="<|start_of_role|>",
    ),
    Marks(  # Qwen, CodeGemma
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ends=("<|fim_pad|>", "<|endoftext|>"),
        repository="<|repo_name|>",
        files=("<|file_sep|>", "<|file_separator|>"),
    ),
    Marks(  # StarCoder, Granite 3
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<fim_pad>", "<|endoftext|>"), "<repo_name>", ("<file_sep>",)
    ),
    Marks("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ("<fim-pad>", "<|endoftext|>")),  # SantaCoder
    Marks("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<｜end▁of▁sentence｜>", "<|EOT|>")),  # noqa: RUF001
    Marks("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),  # CodeLlama
    Marks("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", ("<|endoftext|>",), opening=("[gMASK]", "<sop>")),
    Marks("[PREFIX]", "[SUFFIX]", None, ("[MIDDLE]",), suffix_first=True),  # Codestral
]


class File(NamedTuple):
    """Other code that the model should see."""

    name: str
    text: str


def _added(tokenizer: Tokenizer) -> dict[str, int]:
    return {token.content: id for id, token in tokenizer.added.items()}


def _marks(tokenizer: Tokenizer) -> Marks | None:
    known = {None, *_added(tokenizer)}
    return next((marks for marks in _FAMILIES if known >= {*marks[:3], marks.sign}), None)


def can_infill(tokenizer: Tokenizer) -> bool:
    return _marks(tokenizer) is not None


class Infill:
    """Writes one model's prompts. The code in them is ordinary text, whatever it spells."""

    def __init__(self, tokenizer: Tokenizer, marks: Marks) -> None:
        self._tokenizer, self._marks, self._ids = tokenizer, marks, _added(tokenizer)
        spellings = (*marks[:3], *marks.ends, marks.repository, *marks.files)
        own = {text: self._ids[text] for text in spellings if text in self._ids}
        self._end_ids = sorted(own.values())  # after any of them the model has left the middle
        # Qwen's are not marked as special.
        special = {text: id for text, id in self._ids.items() if id in tokenizer.special_ids}
        self._encoder = ChatEncoder(tokenizer, special | own)
        self._file = self._tokens(*marks.files)[:1]
        self._opening = self._tokens(*marks.opening) or tokenizer.added_around(True)[0]

    def sampling(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """These keywords for SamplingParams, with the tokens that end a middle."""
        ends = () if given.get("ignore_eos") else self._end_ids
        return {**given, "stop_token_ids": [*(given.get("stop_token_ids") or ()), *ends]}

    def prompt(self, prefix: str, suffix: str, context: int) -> list[int]:
        """With all of both texts. Tokenising stops once they have passed the model's `context`."""
        before, after = self._before(prefix, context + 1, "prompt"), self._encode(suffix, context + 1, "suffix")
        if len(before) + len(after) > context:
            raise ContextExceeded(
                f"prompt and suffix have {len(before) + len(after)} tokens or more", "prompt", context
            )
        return self._opening + self._gap(before, after)

    def fitted(self, prefix: str, suffix: str, files: Sequence[File], room: int) -> tuple[list[int], bool]:
        """A prompt of at most `room` tokens, and whether anything was left out.

        The first files go first, and then the code that is furthest from the gap.
        """
        name = self._heading("current") if files and self._file else []
        room = max(room - len(self._opening + name + self._gap([], [])), 0)
        most = (room + 1) * self._tokenizer.longest_token  # characters, which is more than can fit
        before, after = (
            self._before(prefix[-most:], None, "input_prefix"),
            self._encode(suffix, room + 1, "input_suffix"),
        )
        if (excess := len(before) + len(after) - room) > 0:
            after = after[: max(room // 4, len(after) - excess)]
            # In strides, or each new token would shift the whole prompt, and none of it would be cached.
            stride = room // 8 + 1
            dropped = -(-max(len(before) + len(after) - room, 0) // stride) * stride
            return self._opening + self._gap(before[dropped:], after), True
        others, whole = self._others(files, -excess)
        return self._opening + others + (name if others else []) + self._gap(before, after), not whole

    def _gap(self, before: list[int], after: list[int]) -> list[int]:
        prefix, suffix = self._tokens(self._marks.prefix), self._tokens(self._marks.suffix)
        if self._marks.middle is None:
            return suffix + after + prefix + before
        middle = self._tokens(self._marks.middle)
        if self._marks.suffix_first:  # the prefix is written as the start of the middle
            return prefix + suffix + after + middle + before
        return prefix + before + suffix + after + middle

    def _others(self, files: Sequence[File], room: int) -> tuple[list[int], bool]:
        """The last files that fit, and whether those are all."""
        repository = self._tokens(self._marks.repository) if self._file else []
        head = repository and repository + self._encode("project\n", None, "input_extra")
        kept: list[list[int]] = []
        room -= len(head)
        for file in reversed(files):
            ids = self._heading(file.name) + self._encode(file.text, max(room, 0) + 1, "input_extra")
            if (room := room - len(ids)) < 0:
                break
            kept.append(ids)
        return [*head, *chain(*reversed(kept))] if kept else [], len(kept) == len(files)

    def _heading(self, name: str) -> list[int]:
        return self._file + self._encode(f"{name}\n" if self._file else f"\n# {name}\n", None, "input_extra")

    def _tokens(self, *spellings: str) -> list[int]:
        return [self._ids[text] for text in spellings if text in self._ids]

    def _before(self, text: str, most: int | None, param: str) -> list[int]:
        """CodeLlama and Codestral were trained with SentencePiece's space before the prefix, and nowhere else."""
        with blamed_on(param):
            return list(islice(self._stream(text), most))

    def _encode(self, text: str, most: int | None, param: str) -> list[int]:
        lead = "\n" if self._tokenizer.starts_with_space else ""
        with blamed_on(param):
            return list(islice(islice(self._stream(lead + text), len([*self._stream(lead)]), None), most))

    def _stream(self, text: str) -> Iterator[int]:
        return chain.from_iterable(self._encoder.encode_in_parts(ChatText(text, (), self._encoder), False))


_made: weakref.WeakKeyDictionary[Tokenizer, Infill] = weakref.WeakKeyDictionary()


def infill_of(tokenizer: Tokenizer, param: str) -> Infill:
    """`param` is the request's field that asks for it."""
    if tokenizer not in _made:
        if (marks := _marks(tokenizer)) is None:
            problem = "this model cannot fill in the middle: its vocabulary has no tokens for that"
            raise RequestError(f"{problem}; use a coding model, such as Qwen2.5-Coder or Granite", param)
        _made[tokenizer] = Infill(weakref.proxy(tokenizer), marks)  # or an unloaded model's tokenizer would stay
    return _made[tokenizer]
