"""Keeps each step's clock readings for a profile. All slow work waits until the dump is written."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ....device import Tensor
from ....device.arrays import INT32, Array
from ....device.host.contention import Contention, Lost
from ....device.tensor import Storage
from ....device.workload import ExpertCounts, Timeline, Workload
from ..events import Listener, StepEvent
from ..timing import StepTime

_CONTENTION_SECONDS = 0.1  # a reading takes some tenths of a millisecond


@dataclass(frozen=True)
class Recorded:
    case: str
    phase: str  # decode, prefill, mixed, or picture for a slice of a vision tower
    tokens: float  # what its time is spread over: new tokens per user in decode, and rows otherwise
    time: StepTime
    e2e_ns: int
    workload: Workload
    timeline: Timeline
    integers: dict[Storage, Array]  # device data that says how much work the ops had
    fixed_integers: dict[Storage, Array]  # the same, shared by all the workload's steps
    drafted: int  # tokens
    accepted: int
    experts: ExpertCounts

    def values(self, tensor: Tensor) -> Array:
        """What one of those tensors held in this step."""
        whole = (self.integers if tensor.storage in self.integers else self.fixed_integers)[tensor.storage]
        return np.ndarray(tensor.shape, INT32, whole.data, tensor.offset, tensor.strides)


class Recorder(Listener):
    times_workers = True

    def __init__(self, most_kernels: int, threads: int) -> None:
        self.steps: list[Recorded] = []
        self.lost: list[Lost] = []  # for each step, but for the last few
        self._contention = Contention(threads)
        self.case: str | None = None  # by default, steps are grouped by how many users they served
        self.truncated = False
        self._room = most_kernels
        self._watched: dict[int, tuple[list[Tensor], dict[Storage, Array]]] = {}  # by workload
        self._waiting_since: int | None = None

    def on_step(self, step: StepEvent) -> None:
        time, workload, timeline, answers, _, experts = step
        if not self._has_room(workload):
            return
        decoding = {answer.decoding for answer in answers}
        phase = "mixed" if len(decoding) == 2 else "decode" if True in decoding else "prefill"
        tokens = step.deltas / len(answers) if phase == "decode" else step.rows
        case = self.case or (_users(len(answers)) if phase == "decode" else "all users")
        if self._waiting_since is None:  # the engine was idle, so host time from the last step delayed nobody
            time = time.since_it_began()
            if self._contention.seconds > 2e-9 * (time.ended - time.began):  # and idle time would dilute the reading
                self._contention.take()
        e2e = time.ended - (self._waiting_since or time.began)
        integers = self._integers(workload)
        drafts = sum(answer.drafted for answer in answers), sum(answer.accepted for answer in answers)
        self.steps.append(
            Recorded(
                case, phase, tokens or 1, time, e2e, workload, timeline, *integers, *drafts, experts or ExpertCounts()
            )
        )
        self._waiting_since = time.ended
        if self._contention.seconds >= _CONTENTION_SECONDS:
            self._note_lost()

    def on_picture(self, workload: Workload, timeline: Timeline) -> None:
        """A slice counts as one token, since it makes none."""
        if self._has_room(workload):
            began, ended = timeline.submitted, timeline.finished
            time = StepTime(began, ended, timeline.device_ns, timeline.dispatch_ns, 0, 0, returned=ended)
            ran = workload, timeline, *self._integers(workload)
            self.steps.append(
                Recorded(self.case or "all users", "picture", 1, time, ended - began, *ran, 0, 0, ExpertCounts())
            )

    def on_idle(self) -> None:
        """Nobody is waiting, so the time until the next step is no loss."""
        self._waiting_since = None
        self._note_lost()

    def _has_room(self, workload: Workload) -> bool:
        self._room -= len(workload.ops)
        self.truncated = self._room < 0
        return not self.truncated

    def _integers(self, workload: Workload) -> tuple[dict[Storage, Array], dict[Storage, Array]]:
        if id(workload) not in self._watched:
            constants = (tensor for op in workload.ops for tensor in op.named(op.kind.fixed_sizes))
            self._watched[id(workload)] = _whole(workload.sizes()), _read(_whole(constants))
        changing, fixed = self._watched[id(workload)]
        return _read(changing), fixed

    def _note_lost(self) -> None:
        """The steps since the last reading share it."""
        if count := len(self.steps) - len(self.lost):
            self.lost += [self._contention.take()] * count


def _whole(views: Iterable[Tensor]) -> list[Tensor]:
    """The storages of these int32 tensors. Many are views of one, which is then read only once."""
    found = {t.storage: t for t in views}
    size = INT32.itemsize
    return [Tensor(t.device, t.storage, (t.storage.nbytes // size,), INT32, (size,)) for t in found.values()]


def _read(tensors: list[Tensor]) -> dict[Storage, Array]:
    return {tensor.storage: tensor.numpy() for tensor in tensors}


def _users(count: int) -> str:
    most = 1 << (count - 1).bit_length()
    return "1 user" if count == 1 else "2 users" if count == 2 else f"{most // 2 + 1} to {most} users"
