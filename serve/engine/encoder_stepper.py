"""One step of an encoder: pack some inputs and run them, or go on with a pack that is too much for one step."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from ...device import Device
from ...device.arrays import Array
from ..runner.encoder_runner import EncoderRunner
from ..runner.lane import Lane
from ..sequence import Chunk
from ..tasks.encode import Encode
from ..tasks.task import Outputs, Task
from ..telemetry.events import AnswerStep, Listeners, Load, StepEvent
from ..telemetry.timing import StepClock
from .packing import Packer

_UNREAD = np.zeros(0)


class EncoderStepper:
    """The loop drives it as it does a decoder's `Stepper`."""

    waits = False

    def __init__(self, device: Device, runner: EncoderRunner, scheduler: Packer, step_ms: int) -> None:
        self.device, self.runner, self.scheduler = device, runner, scheduler
        self.clock, self.listeners = StepClock(), Listeners()
        self._step_ns = step_ms * 1e6 or math.inf
        self._under_way: deque[tuple[Lane, list[Encode]]] = deque()  # in the order of their turns
        self._just_began = False

    def add(self, task: Task) -> None:
        assert isinstance(task, Encode)
        self.scheduler.add(task)

    def remove(self, task: Task) -> None:
        assert isinstance(task, Encode)
        self.scheduler.remove(task)

    def load(self) -> Load:
        return Load(len(self.scheduler.running), self.scheduler.waiting, 0)

    def close(self) -> None:
        self.device.close()
        self.__dict__.pop("runner", None)  # frees the weights
        self._under_way.clear()

    def step(self, before_launch: Callable[[], None], deliver: Callable[[Task, AnswerStep], None]) -> StepEvent | None:
        clock, listeners = self.clock, self.listeners.current
        clock.begin()
        if not (turn := self._next_turn()):
            clock.idle()
            self.listeners.tell(listeners, lambda each: each.on_idle())
            return None

        lane, pack = turn
        self.device.times_workers = any(listener.times_workers for listener in listeners)
        before_launch()
        workload, timeline = lane.advance(self._step_ns)
        clock.replay_returned()
        hidden = self.runner.read(lane, pack) if lane.finished else [None] * len(pack)
        clock.results_read()
        if not lane.finished:
            self._under_way.append(turn)

        wanted = self.scheduler.running  # some may have been cancelled since the pack began
        answers = {task: _accept(task, rows) for task, rows in zip(pack, hidden, strict=True) if task in wanted}
        event = StepEvent(clock.tokens_made(workload, timeline), workload, timeline, [*answers.values()], 0)
        event.bill()
        self.listeners.tell(listeners, lambda each: each.on_step(event))
        for task, answer in answers.items():
            if answer.ended:
                self.scheduler.remove(task)
                deliver(task, answer)
        clock.carry()
        return event

    def _next_turn(self) -> tuple[Lane, list[Encode]] | None:
        """New packs and those under way take every other step, so a query waits for a slice of a long input only."""
        self._under_way = deque(each for each in self._under_way if not self.scheduler.running.isdisjoint(each[1]))
        if not (self._just_began and self._under_way):
            busy = [lane for lane, _ in self._under_way]
            if pack := self.scheduler.pack(lambda rows: self.runner.lane_for(rows) not in busy):
                self._just_began = True
                return self.runner.begin(pack), pack
        self._just_began = False
        return self._under_way.popleft() if self._under_way else None


def _accept(task: Encode, hidden: Array | None) -> AnswerStep:
    """An input's rows count in the step that finishes them."""
    length = task.prompt_length
    answer = AnswerStep(task.sequence, length, task.stopwatch, 0 if hidden is None else length, False, 0, [])
    if hidden is not None:
        try:
            answer.deltas += task.take(Chunk(task.sequence, 0, 0, length), Outputs([], [], _UNREAD, hidden))
        except Exception as error:
            answer.error = error
    return answer
