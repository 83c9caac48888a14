"""A loaded model and its step: schedule, run, hand out the tokens. No threads, no queues, no HTTP."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from ..device import Device, RingmillError, open_device
from ..device.tensor import Array
from ..device.workload import Timeline, Workload
from ..models.checkpoint import Checkpoint
from ..models.config import read_config
from ..models.decoder import Decoder
from ..models.hub import resolve
from ..models.loader import Loader
from ..models.precision import WEIGHTS, Precision
from .capacity import plan_capacity
from .choice import Choice
from .defaults import read_defaults
from .errors import RequestError, blamed_on
from .grammar import Grammar, Guides
from .profile.recorder import Recorder
from .results import Piece
from .runner import Runner
from .sampling import Sampling
from .scheduler import Chunk, Scheduler
from .settings import DEFAULT_SPECULATE, Settings
from .text import ChatTemplate, Tokenizer
from .timing import StepTime

_ALWAYS_TOKENISED = 1 << 18  # characters; up to here the error can give the count of tokens

Outcome = Piece | Exception  # an exception ends its choice, and no other


@dataclass(frozen=True)
class Stepped:
    time: StepTime
    rows: int
    workload: Workload
    timeline: Timeline
    outcomes: list[tuple[Choice, Outcome]]


class Core:
    def __init__(self, settings: Settings, progress: bool = False, name: str | None = None) -> None:
        self.settings, self.name = settings, name or os.fspath(settings.model)
        with ExitStack() as on_failure:
            self.device = on_failure.enter_context(open_device(settings.device, settings.threads))
            _check_device(self.device, settings.weights)
            folder = resolve(settings.model, revision=settings.revision, progress=progress)
            self.config, self.defaults = read_config(folder), read_defaults(folder)
            self.default_length: int | None = self.defaults.pop("max_tokens", None)
            with Checkpoint(folder, self.config) as checkpoint, _progress_bar(progress) as bar:
                precision = Precision(settings.weights, self.config)
                share, free = self.device.largest_share, self.device.free_memory()
                self.capacity = plan_capacity(
                    settings,
                    self.config,
                    precision.bytes_for(checkpoint, share),
                    free,
                    share(self.config.kv_heads),
                    self.device.memory_name,
                    self.device.row_bytes,
                )
                self.tokenizer = Tokenizer(folder)
                self.template = ChatTemplate(folder, self.tokenizer, settings.chat_template)
                task = bar.add_task("", total=checkpoint.nbytes)
                loader = Loader(self.device, checkpoint, precision, lambda nbytes: bar.advance(task, nbytes))
                self.runner = Runner(self.device, Decoder(self.config, loader), self.capacity, settings.trace)
            self.device.lead()
            on_failure.pop_all()
        self.weight_bytes = loader.weight_bytes
        self._guides = Guides(self.tokenizer, self.config.vocab)
        self.scheduler: Scheduler[Choice] = Scheduler(self.capacity, settings.prefix_cache)
        self.recorder: Recorder | None = None
        self.drafted = self.accepted = 0  # tokens, since the start
        self._unbilled = 0  # host time after the last step's tokens were made, which the next tokens wait for

    def close(self) -> None:
        self.device.close()
        self.__dict__.pop("runner", None)  # frees the weights and the cache

    def encode(self, text: str, param: str = "prompt", special: bool = True) -> list[int]:
        """A prompt's tokens. One that cannot possibly fit is refused unread, since megabytes take seconds."""
        context = self.capacity.context
        if len(text) > max(context * self.tokenizer.longest_token, _ALWAYS_TOKENISED):
            message = (
                f"{param} has {len(text)} characters; the maximum context length is {context} tokens (--max-context)"
            )
            raise RequestError(message, param, "context_length_exceeded")
        with blamed_on(param):
            return self.tokenizer.encode(text, special=special)

    def choices(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        param: str = "prompt",
        grammar: Grammar | None = None,
        marks: Collection[int] = (),
    ) -> list[Choice]:
        """Check a request, and make its `n` choices for each prompt. Any thread may call this."""
        context = self.capacity.context
        self.check_tokens("logit_bias", list(sampling.logit_bias))
        self.check_tokens("stop_token_ids", sampling.stop_token_ids)
        for prompt in prompts:
            if len(prompt) == 0:
                raise RequestError(f"{param} has no tokens; give it at least one", param)
            wanted = max(sampling.min_tokens, 1) if sampling.max_tokens is None else sampling.max_tokens
            if len(prompt) + wanted > context:
                raise RequestError(
                    f"{param} has {len(prompt)} tokens and needs {wanted} more for the answer; "
                    f"the maximum context length is {context} tokens (--max-context)",
                    param,
                    "context_length_exceeded",
                )
            self.check_tokens(param, prompt)
        each = [([int(token) for token in prompt], self._with_length(sampling, len(prompt))) for prompt in prompts]
        for name in ("min_tokens", "ignore_eos"):
            if grammar and getattr(sampling, name):
                raise RequestError(f"{name} cannot be combined with {grammar.param}, which decides the end", name)
        guide = self._guides.compile(grammar) if grammar else None
        speculate = DEFAULT_SPECULATE if self.settings.speculate is None else self.settings.speculate
        return [
            Choice(
                index,
                *each[index // sampling.n],
                self.tokenizer,
                context,
                guide and guide.copy(),
                marks,
                speculate,
            )
            for index in range(len(each) * sampling.n)
        ]

    def _with_length(self, sampling: Sampling, prompt_length: int) -> Sampling:
        """The model's recommended length gives way to the request's and to the context."""
        if sampling.max_tokens is not None or not self.default_length:
            return sampling
        length = min(max(self.default_length, sampling.min_tokens), self.capacity.context - prompt_length)
        return replace(sampling, max_tokens=length)

    def check_tokens(self, param: str, tokens: Sequence[int]) -> None:
        vocab = self.config.vocab
        for token in tokens:
            if not (isinstance(token, int | Integral) and 0 <= token < vocab):
                raise RequestError(f"{param} holds {token!r:.40}; token ids run from 0 to {vocab - 1}", param)

    def step(
        self, before_launch: Callable[[], None] = lambda: None, after: Callable[[Stepped], None] = lambda _: None
    ) -> Stepped | None:
        """Run one step, if there is work. Both hooks count as host time.

        `before_launch` is the moment to wake other threads: the GIL is about to be free.
        """
        began = time.monotonic_ns()
        chunks = self.scheduler.schedule()
        recorder = self.recorder  # another thread may take it away
        if not chunks:
            if recorder:
                recorder.idle()
            return None
        self.device.times_workers = recorder is not None
        job = self.runner.prepare(chunks)
        before_launch()
        timeline = job.run()
        tokens, logprobs = job.read()
        logits = (
            job.bucket.logits[: job.outputs].numpy() if any(c.sequence.logits is not None for c in chunks) else None
        )
        read = time.monotonic_ns()

        outcomes, row = [], 0
        for chunk in chunks:
            rows = slice(row, row := row + chunk.stop - chunk.first_output)
            outcomes.append(self._accept(chunk, tokens[rows], logprobs[rows], None if logits is None else logits[rows]))
        ended = time.monotonic_ns()

        host = self._unbilled + (timeline.submitted - began) + (ended - read)
        parts = timeline.device_ns, timeline.dispatch_ns, read - timeline.finished, host
        spent = StepTime(began, ended, *parts, job.bucket.workload.collective_ns(timeline))
        for (choice, start, _, stop), own in zip(chunks, outcomes, strict=True):
            pieces = [outcome for outcome in own if isinstance(outcome, Piece)]
            choice.stopwatch.record(spent, stop - start, sum(len(piece.token_ids) for piece in pieces))
            if pieces and (pieces[-1].finish_reason or choice.timed_throughout):
                pieces[-1].timings = choice.stopwatch.timings()
        made = [(chunk.sequence, outcome) for chunk, own in zip(chunks, outcomes, strict=True) for outcome in own]
        stepped = Stepped(spent, sum(c.stop - c.start for c in chunks), job.bucket.workload, timeline, made)
        after(stepped)
        if recorder:
            more = any(not choice.paused for choice in self.scheduler.running)
            recorder.record(chunks, len(made), spent, job.bucket.workload, timeline, more)
        self._unbilled = time.monotonic_ns() - ended
        return stepped

    def _accept(
        self, chunk: Chunk[Choice], tokens: list[list[int]], logprobs: list[list[float]], logits: Array | None
    ) -> list[Outcome]:
        """A piece for each new token. A drafted row counts only if the token sampled before it is the one it holds."""
        choice, known = chunk.sequence, len(chunk.sequence.tokens)
        pieces: list[Piece] = []
        try:
            if choice.logits is not None and logits is not None:
                choice.logits.append(logits)
            for row, position in enumerate(range(chunk.first_output, chunk.stop)):
                if position >= known and (
                    pieces[-1].finish_reason or choice.tokens[-1] != choice.draft[position - known]
                ):
                    break
                if piece := choice.accept(position, tokens[row], logprobs[row]):
                    pieces.append(piece)
        except Exception as error:
            self.scheduler.remove(choice)
            return [*pieces, error]
        if not pieces:
            return []
        if drafted := chunk.stop - known:
            self.scheduler.confirm(choice)
            choice.stopwatch.record_draft(drafted, len(pieces) - 1)
            self.drafted, self.accepted = self.drafted + drafted, self.accepted + len(pieces) - 1
        if pieces[-1].finish_reason:
            self.scheduler.remove(choice)
        else:
            choice.redraft(drafted, len(pieces) - 1)
        return [*pieces]


def _check_device(device: Device, weights: str) -> None:
    if not device.computes:
        raise RingmillError(f"{device.name} makes no tokens; decode-bench prints its prediction (--device)")
    offered = [name for name, bits in WEIGHTS.items() if set(bits) <= set(device.quantisations)]
    if weights not in offered:
        raise RingmillError(f"{device.name} has no {weights} weights; choose {' or '.join(offered)} (--weights)")


def _progress_bar(shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True)
    return Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal))
