"""One step of the engine: propose, mask, schedule, run, accept. It has no thread and no queue of its own."""

from collections.abc import Callable

from ...device import Device
from ..drafting.drafts import Drafts
from ..drafting.proposer import Proposer
from ..pictures.pictures import Pictures
from ..runner.runner import Runner
from ..scheduling.scheduler import Scheduler
from ..sequence import Chunk, Sequence
from ..tasks.task import Outputs, Task
from ..telemetry.events import AnswerStep, Listener, Listeners, Load, StepEvent
from ..telemetry.timing import StepClock
from .masks import Masks

_DISK_WAIT = 0.003  # seconds that an idle engine waits for KV pages, before it looks for new requests


class Stepper:
    def __init__(
        self,
        device: Device,
        runner: Runner,
        scheduler: Scheduler,
        proposers: list[Proposer],
        pictures: Pictures | None = None,
    ) -> None:
        self.device, self.runner, self.scheduler = device, runner, scheduler
        self.pictures, self._seeing = pictures, False  # whether any sequence has had a picture since the last step
        self._tasks: dict[Sequence, Task] = {}
        self.clock, self._has_newcomer = StepClock(), False
        self.drafts = Drafts(proposers, self.clock)
        self._masks = Masks(self.drafts.cut)
        self.listeners = Listeners()
        # These hear of each step before the listeners do. The engine needs them, so a fault in one ends it.
        self.duties: list[Callable[[StepEvent], None]] = [StepEvent.bill, self.drafts.learn]

    def add(self, task: Task) -> None:
        self._tasks[task.sequence], self._has_newcomer = task, True
        self.scheduler.add(task.sequence)
        self._seeing = self._seeing or bool(task.sequence.spans)
        if task.matcher and not task.matcher.ready:  # it left the batch before its mask came
            self._masks.ask(task)

    def remove(self, task: Task) -> None:
        """Free the task's slot in the batch and its pages. It can be added again, and goes on where it was."""
        if self._tasks.pop(task.sequence, None):
            self.scheduler.remove(task.sequence)
            self._masks.forget(task)
            self.drafts.release(task)

    @property
    def waits(self) -> bool:
        """For masks, KV pages or pictures. A step that found nothing to run should then be tried again."""
        return bool(self._masks.waiting or self.scheduler.restorer or self._awaits_pictures())

    def load(self) -> Load:
        scheduler = self.scheduler
        return Load(len(scheduler.running), len(scheduler.waiting), 1 - scheduler.pool.free / scheduler.pool.size)

    def close(self) -> None:
        if self.pictures:
            self.pictures.close()
        self.device.close()
        self.__dict__.pop("runner", None)  # frees the weights and the cache
        self.drafts.proposers.clear()

    def step(
        self,
        before_launch: Callable[[], None] = lambda: None,
        deliver: Callable[[Task, AnswerStep], None] = lambda *_: None,
    ) -> StepEvent | None:
        """Run one step, if there is work. Both hooks count as host time.

        `before_launch` is the moment to wake other threads, because the GIL is about to be free.
        """
        clock, listeners, preemptions = self.clock, self.listeners.current, self.scheduler.preemptions
        clock.begin()
        if self._masks.waiting:  # those whose late masks have come take part again
            self._masks.collect(self._masks.waiting)

        if self._seeing:
            self._see(listeners, before_launch, deliver)

        # Propose. A newcomer's first token should not wait for others' drafts.
        drafted = [] if self._has_newcomer else self.drafts.propose(self.scheduler.running, before_launch)
        self._has_newcomer = False

        # Mask. Each drafted row samples under its own position's mask.
        self._masks.fetch([task for task in drafted if task.matcher and task.sequence.draft])

        # Schedule.
        if not (chunks := self.scheduler.schedule()):
            self._wait(before_launch)
            return None

        # Run.
        self.device.times_workers = any(listener.times_workers for listener in listeners)
        job = self.runner.prepare(chunks, self._tasks)
        before_launch()
        timeline = job.run()
        clock.replay_returned()
        results = job.read()
        clock.results_read()

        # Accept.
        answers = {task: self._accept(task, chunk, outputs) for task, chunk, outputs in results}
        self.drafts.renew(answers, self.scheduler.running)
        self._conclude(answers, timeline.device_ns)

        workload, preempted = job.bucket.workload, self.scheduler.preemptions - preemptions
        spent, experts = clock.tokens_made(workload, timeline), self.device.take_expert_counts()
        event = StepEvent(spent, workload, timeline, [*answers.values()], preempted, experts)
        for duty in self.duties:
            duty(event)
        self.listeners.tell(listeners, lambda each: each.on_step(event))
        for task, answer in answers.items():
            if answer.ended:
                self.remove(task)
            deliver(task, answer)
        clock.carry()
        return event

    def _see(
        self,
        listeners: tuple[Listener, ...],
        before_launch: Callable[[], None],
        deliver: Callable[[Task, AnswerStep], None],
    ) -> None:
        """Run a slice of the vision tower, if a sequence needs a tile that nobody has."""
        assert self.pictures
        self._seeing = any(sequence.spans for sequence in self._tasks)
        if not self.pictures.supply(self.scheduler.running, self._tasks):
            return

        def fail(task: Task, error: Exception) -> None:
            self.remove(task)
            deliver(task, AnswerStep(task.sequence, task.prompt_length, task.stopwatch, 0, False, 0, [], error=error))

        before_launch()
        with self.clock.picturing():
            ran = self.pictures.advance(any(listener.times_workers for listener in listeners), fail)
            self.pictures.supply(self.scheduler.running, self._tasks)  # the next tile is prepared during this step
        if ran:
            self.listeners.tell(listeners, lambda each: each.on_picture(*ran))

    def _awaits_pictures(self) -> bool:
        return self._seeing and any(sequence.awaits_pictures for sequence in self.scheduler.running)

    def _accept(self, task: Task, chunk: Chunk, outputs: Outputs) -> AnswerStep:
        """Give the task its rows, and tell the scheduler how many of the drafted ones count."""
        sequence, start, first_output, stop = chunk
        drafted, decoding = max(stop - len(sequence.tokens), 0), first_output == start >= task.prompt_length
        answer = AnswerStep(sequence, task.prompt_length, task.stopwatch, stop - start, decoding, drafted, [])
        try:
            for delta in task.take(chunk, outputs):
                answer.deltas.append(delta)
        except Exception as error:
            answer.error = error
        answer.generated = task.generated
        if drafted and not answer.error:
            self.scheduler.confirm(sequence, answer.accepted)
        return answer

    def _conclude(self, answers: dict[Task, AnswerStep], step_ns: int) -> None:
        """A new token may complete or fail its grammar. The next mask tells, so the token's delta waits for that."""
        asked = [task for task, answer in answers.items() if task.matcher and answer.deltas and not answer.ended]
        for task in self._masks.fetch(asked, step_ns):
            try:
                task.conclude(answers[task].deltas[-1])
            except Exception as error:
                answers[task].error = error

    def _wait(self, before_waiting: Callable[[], None]) -> None:
        """Nothing can run. Wait briefly for a picture, a mask or KV pages, if some are on their way."""
        if self.pictures and self._awaits_pictures():
            before_waiting()
            with self.clock.picturing():
                return self.pictures.wait()
        if self._masks.waiting:
            before_waiting()
            self._masks.receive(self._masks.waiting, first_only=True)
            return self.clock.carry()
        self.clock.idle()
        self.listeners.tell(self.listeners.current, lambda each: each.on_idle())
        if self.scheduler.restorer:
            before_waiting()
            self.scheduler.restorer.wait(_DISK_WAIT)
