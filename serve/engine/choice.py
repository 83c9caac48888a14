"""One answer in the making. It wires together the parts that each do one job for it."""

import time

from ...device.arrays import Array
from ...device.sampling import NO_TOKEN
from ..decoding.matcher import GrammarMatcher
from ..decoding.sampling import SamplingParams
from ..decoding.stops import Stops
from ..errors import EngineError
from ..results import Delta, Logprob
from ..scheduling.sequence import Sequence
from ..telemetry.timing import Stopwatch
from ..text.detokenizer import Detokenizer


class Choice:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: SamplingParams,
        stops: Stops,
        detokenizer: Detokenizer,
        matcher: GrammarMatcher | None,
    ) -> None:
        self.index, self.prompt_length = index, len(prompt)
        self.sequence = Sequence(list(prompt), next_output=len(prompt) - 1 if sampling.prompt_logprobs is None else 0)
        self.sampling, self.random_key = sampling, sampling.random_key(index)
        self.stops, self.detokenizer, self.matcher = stops, detokenizer, matcher
        self.stopwatch = Stopwatch(time.monotonic_ns())
        self.continuous_timings = False  # each step's last delta gets the timings so far
        self.logits: list[Array] | None = None  # make it a list to collect the logits of every output row
        self._prompt_logprobs: list[Logprob] = []

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self.prompt_length

    def accept(self, position: int, tokens: list[int], logprobs: list[float]) -> Delta | None:
        """Take the sampler's row for `position`: the chosen token and its logprob, then the likeliest ones."""
        if tokens[0] == NO_TOKEN:
            raise EngineError("no token could be chosen: the logits hold NaN, or the request forbids every token")
        if position + 1 < self.prompt_length:
            self._prompt_logprobs.append(_logprob(tokens, logprobs, self.sampling.prompt_logprobs or 0))
            return None

        delta = Delta(self.index, prompt_logprobs=self._prompt_logprobs, cached_tokens=self.sequence.cache_hits or 0)
        self._prompt_logprobs = []
        if self.stops.max_tokens:  # it is 0 when a prompt is only being scored
            if self.sampling.logprobs is not None:
                delta.logprobs.append(_logprob(tokens, logprobs, self.sampling.logprobs))
            self._append(tokens[0], delta)
        if self.generated == self.stops.max_tokens:
            delta.finish_reason = delta.finish_reason or "length"
        if delta.finish_reason and self.stops.strings.stopped is None:
            delta.text += self.stops.strings.flush() + self.detokenizer.flush()
        return delta

    def _append(self, token: int, delta: Delta) -> None:
        stops = self.stops
        self.sequence.tokens.append(token)
        delta.token_ids.append(token)
        if token not in stops.token_ids:
            delta.text = stops.strings.push(self.detokenizer.push(token), may_stop=self.generated >= stops.min_tokens)
        if stops.hit_by(token) or (self.matcher and self.matcher.advance(token)):
            delta.finish_reason = "stop"


def _logprob(tokens: list[int], logprobs: list[float], top: int) -> Logprob:
    return Logprob(tokens[0], logprobs[0], list(zip(tokens[1 : top + 1], logprobs[1 : top + 1], strict=True)))
