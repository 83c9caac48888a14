"""One answer in the making: what its rows ask of the sampler, and what the sampled tokens mean for it."""

import hashlib
import secrets
import time
from collections.abc import Collection

from ..device.sampling import NO_TOKEN
from ..device.tensor import Array
from .drafts import Drafter
from .errors import EngineError
from .grammar import Guide
from .results import Logprob, Piece
from .sampling import Sampling
from .scheduler import Sequence
from .text import TextStream, Tokenizer
from .timing import Stopwatch


class Choice(Sequence):
    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        tokenizer: Tokenizer,
        context: int,
        guide: Guide | None = None,
        marks: Collection[int] = (),
        speculate: int = 0,
    ) -> None:
        """`marks` are special tokens to keep in the text, and `speculate` is the longest draft."""
        super().__init__(list(prompt), next_output=len(prompt) - 1 if sampling.prompt_logprobs is None else 0)
        self.index, self.sampling, self.prompt_length = index, sampling, len(prompt)
        self.stop_ids = frozenset(sampling.stop_token_ids) | (
            frozenset() if sampling.ignore_eos else tokenizer.stop_ids
        )
        self.guide = guide
        self.stopwatch = Stopwatch(time.monotonic_ns())
        self.timed_throughout = False  # each step's last piece gets the timings so far
        self.logits: list[Array] | None = None  # make it a list to collect the logits of every output row
        # The prompt's place in a batch is left out, so that it gets the same answers alone.
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        digest = hashlib.blake2b(f"{seed} {index % sampling.n}".encode(), digest_size=8).digest()
        self.random_key = int.from_bytes(digest, "little")
        self._end = context if sampling.max_tokens is None else len(prompt) + sampling.max_tokens
        self._text = TextStream(
            tokenizer, prompt, sampling.stop_strings, skip_special=sampling.skip_special_tokens, keep=marks
        )
        self._prompt_logprobs: list[Logprob] = []
        self._drafter = Drafter(speculate) if speculate else None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def accept(self, position: int, tokens: list[int], logprobs: list[float]) -> Piece | None:
        """Take the sampler's row for `position`: the chosen token and its logprob, then the likeliest ones."""
        token, sampling = tokens[0], self.sampling
        if token == NO_TOKEN:
            raise EngineError("no token could be chosen: the logits hold NaN, or the request forbids every token")
        if position + 1 < self.prompt_length:
            self._prompt_logprobs.append(_logprob(tokens, logprobs, sampling.prompt_logprobs or 0))
            return None

        piece = Piece(self.index, prompt_logprobs=self._prompt_logprobs, cached_tokens=self.cache_hits or 0)
        self._prompt_logprobs = []
        if len(self.tokens) < self._end:  # it is not when a prompt is only being scored
            self.tokens.append(token)
            piece.token_ids.append(token)
            if sampling.logprobs is not None:
                piece.logprobs.append(_logprob(tokens, logprobs, sampling.logprobs))
            if token not in self.stop_ids:
                piece.text = self._text.push(token, may_stop=self.generated >= sampling.min_tokens)
            if token in self.stop_ids or self._text.stopped is not None or (self.guide and self.guide.advance(token)):
                piece.finish_reason = "stop"
        if len(self.tokens) == self._end:
            piece.finish_reason = piece.finish_reason or "length"
        if piece.finish_reason:
            piece.text += self._text.flush()
        return piece

    def redraft(self, drafted: int, accepted: int) -> None:
        """After a step that made tokens: learn from its draft, and write the next."""
        if self._drafter:
            if drafted:
                self._drafter.learn(drafted, accepted)
            self.draft = self._drafter.draft(self.tokens)[: self._end - len(self.tokens) - 1]


def _logprob(tokens: list[int], logprobs: list[float], top: int) -> Logprob:
    return Logprob(tokens[0], logprobs[0], list(zip(tokens[1 : top + 1], logprobs[1 : top + 1], strict=True)))
