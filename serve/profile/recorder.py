"""Keeps what each step measured anyway. Everything that takes time is left for when the dump is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...device.tensor import INT32, Array, Storage, Tensor
from ...device.workload import Timeline, Workload
from ..choice import Choice
from ..scheduler import Chunk
from ..timing import StepTime

_DECIDING = ("live", "offsets", "positions", "users")  # device data that says how much work an op had


@dataclass(frozen=True)
class Recorded:
    case: str
    phase: str  # decode, prefill or mixed
    tokens: float  # what its time is spread over: new tokens per user in decode, and rows otherwise
    time: StepTime
    e2e_ns: int
    workload: Workload
    timeline: Timeline
    integers: dict[Storage, Array]

    def values(self, tensor: Tensor) -> Array:
        """What one of the deciding tensors held in this step."""
        return self.integers[tensor.storage][tensor.offset // INT32.itemsize :][: tensor.shape[0]]


class Recorder:
    def __init__(self, most_kernels: int) -> None:
        self.steps: list[Recorded] = []
        self.case: str | None = None  # by default, steps are grouped by how many users they served
        self.truncated = False
        self._room = most_kernels
        self._watched: dict[int, list[Tensor]] = {}
        self._waiting_since: int | None = None

    def record(
        self,
        chunks: Sequence[Chunk[Choice]],
        made: int,
        time: StepTime,
        workload: Workload,
        timeline: Timeline,
        more: bool,
    ) -> None:
        """`made` counts the new tokens, and `more` says that someone is waiting for the next step."""
        self._room -= len(workload.ops)
        self.truncated = self._room < 0
        if self.truncated:
            return
        decoding = {chunk.start >= chunk.sequence.prompt_length for chunk in chunks}
        phase = "mixed" if len(decoding) == 2 else "decode" if True in decoding else "prefill"
        tokens = made / len(chunks) if phase == "decode" else sum(chunk.stop - chunk.start for chunk in chunks)
        case = self.case or (_users(len(chunks)) if phase == "decode" else "all users")
        if self._waiting_since is None:  # nobody waited for what the host did after the step before
            time = time._replace(host=time.ended - time.began - time.device - time.dispatch - time.readback)
        e2e = time.ended - (self._waiting_since or time.began)
        integers = {tensor.storage: tensor.numpy() for tensor in self._watch(workload)}
        self.steps.append(Recorded(case, phase, tokens or 1, time, e2e, workload, timeline, integers))
        self._waiting_since = time.ended if more else None

    def idle(self) -> None:
        """Whoever was waiting has left."""
        self._waiting_since = None

    def _watch(self, workload: Workload) -> list[Tensor]:
        if id(workload) not in self._watched:
            found = {t.storage: t for op in workload.ops for name, t in op.tensors.items() if name in _DECIDING}
            size = INT32.itemsize
            whole = [Tensor(t.device, t.storage, (t.storage.nbytes // size,), INT32, (size,)) for t in found.values()]
            self._watched[id(workload)] = whole
        return self._watched[id(workload)]


def _users(count: int) -> str:
    most = 1 << (count - 1).bit_length()
    return "1 user" if count == 1 else "2 users" if count == 2 else f"{most // 2 + 1} to {most} users"
