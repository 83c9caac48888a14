"""/v1/completions."""

from collections.abc import Sequence
from dataclasses import replace

from ..choice import Choice
from ..core import Core
from ..results import Logprob, Piece
from ..text import Tokenizer
from .answer import Format
from .logprobs import finite, token_text, top_by_text
from .replies import CompletionChoice, CompletionLogprobs
from .requests import CompletionRequest

_DEFAULT_MAX_TOKENS = 16


def plan(core: Core, body: CompletionRequest) -> tuple[list[Choice], Format]:
    sampling = body.sampling(
        core.defaults, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None
    )
    given, special = body.prompts(), body.add_special_tokens is not False
    prompts = [core.encode(p, special=special) if isinstance(p, str) else p for p in given]
    if sampling.max_tokens is None and not core.default_length:
        room = max(core.capacity.context - max(map(len, prompts)), 1)
        sampling = replace(sampling, max_tokens=max(min(_DEFAULT_MAX_TOKENS, room), sampling.min_tokens))
    choices = core.choices(prompts, sampling, grammar=body.grammar())
    echoes = [p if isinstance(p, str) else core.tokenizer.decode(p, skip_special=False) for p in given if body.echo]
    return choices, CompletionFormat(core.tokenizer, choices, echoes)


class CompletionFormat(Format):
    ID, OBJECT, EVENT = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer, choices: Sequence[Choice], echoes: Sequence[str]) -> None:
        self._tokenizer, self._choices, self._echoes = tokenizer, choices, echoes
        self._sampling = choices[0].sampling
        self._offsets: dict[int, int] = {}  # for each choice that has begun: where its next token's text starts

    def choice(self, piece: Piece, streamed: bool) -> CompletionChoice:
        text, first = piece.text, piece.index not in self._offsets
        logprobs: CompletionLogprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._offsets.setdefault(piece.index, 0)
        if first and self._echoes:
            echo = self._echoes[piece.index // self._sampling.n]
            text = echo + text
            if self._sampling.logprobs is not None:
                self._add_prompt(logprobs, piece, echo)
            self._offsets[piece.index] = len(echo)
        for entry in piece.logprobs:
            self._add(logprobs, entry.token, entry, self._offsets[piece.index])
            if not (self._sampling.skip_special_tokens and entry.token in self._tokenizer.special_ids):
                self._offsets[piece.index] += _characters(self._tokenizer.token_bytes(entry.token))
        shown = None if self._sampling.logprobs is None else logprobs
        return {"index": piece.index, "text": text, "logprobs": shown, "finish_reason": piece.finish_reason}

    def _add_prompt(self, logprobs: CompletionLogprobs, piece: Piece, echo: str) -> None:
        text, at, offset = echo.encode(), 0, 0
        for token, entry in zip(self._choices[piece.index].tokens, [None, *piece.prompt_logprobs], strict=False):
            self._add(logprobs, token, entry, offset)
            # The tokenizer may have added what the text does not hold: BOS, or a leading space.
            data = self._tokenizer.token_bytes(token)
            data = next(form for form in (data, data.removeprefix(b" "), b"") if text.startswith(form, at))
            at, offset = at + len(data), offset + _characters(data)

    def _add(self, logprobs: CompletionLogprobs, token: int, entry: Logprob | None, offset: int) -> None:
        logprobs["tokens"].append(token_text(self._tokenizer, token))
        logprobs["token_logprobs"].append(finite(entry.logprob) if entry else None)
        logprobs["top_logprobs"].append(top_by_text(self._tokenizer, entry) if entry else None)
        logprobs["text_offset"].append(offset)


def _characters(data: bytes) -> int:
    """How many UTF-8 characters begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
