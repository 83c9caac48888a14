"""One step of the engine: schedule, run, take the tokens, draft. It has no thread and no queue of its own."""

from collections.abc import Callable
from dataclasses import dataclass

from ..decoding.proposer import DraftRequest, Proposer, count_accepted
from ..results import Delta
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Chunk, Sequence
from ..telemetry.events import AnswerStep, Listeners, StepEvent
from ..telemetry.timing import StepClock, StepTime
from .choice import Choice
from .loading import LoadedModel
from .runner import Runner, Sampled


@dataclass(slots=True)
class Progress:
    """What one choice gained in a step. An error ends that choice, and no other."""

    choice: Choice
    chunk: Chunk
    drafted: int
    deltas: list[Delta]
    error: Exception | None = None

    @property
    def accepted(self) -> int:
        return max(len(self.deltas) - 1, 0)

    @property
    def ended(self) -> bool:
        return bool(self.error or (self.deltas and self.deltas[-1].finish_reason))


class Stepper:
    def __init__(self, model: LoadedModel, runner: Runner, proposer: Proposer | None) -> None:
        self.device, self.runner, self._proposer = model.device, runner, proposer
        self.scheduler = Scheduler(model.capacity, model.settings.prefix_cache)
        self.listeners = Listeners()
        self._choices: dict[Sequence, Choice] = {}
        self._clock = StepClock()

    def add(self, choice: Choice) -> None:
        self._choices[choice.sequence] = choice
        self.scheduler.add(choice.sequence)

    def remove(self, choice: Choice) -> None:
        """Free the choice's slot in the batch and its pages. It can be added again, and goes on where it was."""
        if self._choices.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
            if self._proposer:
                self._proposer.release(choice.sequence)

    def close(self) -> None:
        self.device.close()
        self.__dict__.pop("runner", None)  # frees the weights and the cache

    def step(
        self, before_launch: Callable[[], None] = lambda: None, deliver: Callable[[Progress], None] = lambda _: None
    ) -> StepEvent | None:
        """Run one step, if there is work. Both hooks count as host time.

        `before_launch` is the moment to wake other threads, because the GIL is about to be free.
        """
        clock, listeners, preemptions = self._clock, self.listeners.current, self.scheduler.preemptions
        clock.begin()
        if not (chunks := self.scheduler.schedule()):
            for listener in listeners:
                listener.on_idle()
            return None
        choices = [self._choices[chunk.sequence] for chunk in chunks]
        self.device.times_workers = any(listener.times_workers for listener in listeners)
        job = self.runner.prepare(chunks, choices)
        before_launch()
        timeline = job.run()
        sampled = job.read()
        clock.results_read()

        progress = [self._advance(*each) for each in zip(choices, chunks, sampled, strict=True)]
        self._draft([each for each in progress if each.deltas and not each.ended])
        spent = clock.tokens_made(job.workload, timeline)

        answers = [_bill(each, spent) for each in progress]
        event = StepEvent(spent, job.workload, timeline, answers, self.scheduler.preemptions - preemptions)
        for listener in listeners:
            listener.on_step(event)
        for each in progress:
            deliver(each)
        clock.finish()
        return event

    def _advance(self, choice: Choice, chunk: Chunk, sampled: Sampled) -> Progress:
        """Give the choice its rows. A drafted row counts only while every drafted token up to it was right."""
        sequence = choice.sequence
        progress = Progress(choice, chunk, drafted := max(chunk.stop - len(sequence.tokens), 0), [])
        rows = chunk.stop - chunk.first_output - drafted
        if drafted:
            rows += count_accepted(sequence.draft[:drafted], (row[0] for row in sampled.tokens[rows - 1 :]))
        try:
            if choice.logits is not None and sampled.logits is not None:
                choice.logits.append(sampled.logits)
            for row in range(rows):
                if delta := choice.accept(chunk.first_output + row, sampled.tokens[row], sampled.logprobs[row]):
                    progress.deltas.append(delta)
                    if delta.finish_reason:
                        break
        except Exception as error:
            progress.error = error
        if drafted and not progress.error:
            self.scheduler.confirm(sequence)
        if progress.ended:
            self.remove(choice)
        return progress

    def _draft(self, progress: list[Progress]) -> None:
        if self._proposer and progress:
            requests = [
                DraftRequest(
                    p.choice.sequence, p.choice.stops.max_tokens - p.choice.generated - 1, p.drafted, p.accepted
                )
                for p in progress
            ]
            for request, draft in zip(requests, self._proposer.propose(requests), strict=True):
                request.sequence.draft = draft[: request.room]


def _bill(progress: Progress, spent: StepTime) -> AnswerStep:
    """Add the step to the choice's stopwatch, and put its timings on the delta that should carry them."""
    choice, chunk, deltas, watch = progress.choice, progress.chunk, progress.deltas, progress.choice.stopwatch
    rows, drafts = chunk.stop - chunk.start, (progress.drafted, progress.accepted)
    watch.record(spent, rows, sum(len(delta.token_ids) for delta in deltas))
    watch.record_draft(*drafts)
    if deltas and (deltas[-1].finish_reason or choice.continuous_timings):
        deltas[-1].timings = watch.timings()
    decoding = chunk.start >= choice.prompt_length
    return AnswerStep(rows, decoding, choice.prompt_length, choice.generated, *drafts, deltas, watch)
