"""What the loop needs of a step. A decoder has a `Stepper`, and an encoder an `EncoderStepper`."""

from collections.abc import Callable
from typing import Protocol

from ...device import Device
from ..tasks.task import Task
from ..telemetry.events import AnswerStep, Listeners, Load, StepEvent
from ..telemetry.timing import StepClock


class Steps(Protocol):
    device: Device
    clock: StepClock
    listeners: Listeners

    @property
    def waits(self) -> bool: ...
    def add(self, task: Task) -> None: ...
    def remove(self, task: Task) -> None: ...
    def load(self) -> Load: ...
    def close(self) -> None: ...
    def step(
        self, before_launch: Callable[[], None], deliver: Callable[[Task, AnswerStep], None]
    ) -> StepEvent | None: ...
