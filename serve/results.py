"""What comes back from the engine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timings:
    """The time split, as docs/timing.md defines it. Per-token figures are None for an answer of one token."""

    queue_ms: float | None = None
    ttft_ms: float | None = None
    prefill_tps: float | None = None
    e2e_ms: float | None = None
    e2e_tsu: float | None = None
    device_ms: float | None = None
    device_tsu: float | None = None
    dispatch_ms: float | None = None
    readback_ms: float | None = None
    host_ms: float | None = None
    other_ms: float | None = None
    max_gap_ms: float | None = None
    collective_ms: float | None = None
    zero_dispatch_speedup: float | None = None
    draft_tokens: int = 0
    draft_acceptance: float | None = None
    draft_ms: float | None = None
    tokens_per_step: float | None = None
    disk_ms: float | None = None
    wait_ms: float | None = None
    load_ms: float = 0
    picture_ms: float = 0


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model itself, before temperature, penalties or a grammar."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


@dataclass
class Delta:
    """The next part of one answer. The last delta has a `finish_reason`, "stop" or "length", and `timings`."""

    index: int  # prompt * n + choice
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # in the first delta; none for the first token
    cached_tokens: int = 0
    finish_reason: str | None = None
    timings: Timings | None = None
    reasoning: str = ""  # of a chat answer
    stop_string: str | None = None  # that ended the answer
    cut_by_stop: bool = False  # a stop string or token left its constraint unmet, and so the reason is "length"


class Result(Delta):
    """A whole answer: all of its deltas in one."""

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.stop_string, self.cut_by_stop = delta.stop_string, delta.cut_by_stop
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.prompt_logprobs += delta.prompt_logprobs
        self.cached_tokens, self.finish_reason, self.timings = delta.cached_tokens, delta.finish_reason, delta.timings


@dataclass(frozen=True)
class Usage:
    """A request's token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # a part of those
    picture_tokens: int = 0  # a part of the prompt's
