"""Runs a recorded workload whole, or a few ops at a time. It knows nothing of what the rows stand for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ...device import Device, Tensor
from ...device.arrays import Array
from ...device.workload import Timeline, Workload

_FEW_ROWS = 64


class Lane:
    """A workload, and the one pass through it that may be under way.

    Its temporaries lie in memory of its own, so other workloads can run between two slices of a pass.
    """

    def __init__(
        self, device: Device, forward: Callable[..., Iterable[Tensor] | Tensor], inputs: Sequence[Tensor], trace: bool
    ) -> None:
        self._device, self._trace = device, trace
        self.workload = device.capture(forward, *inputs)
        self._slices: dict[tuple[int, int], tuple[Workload, Callable[[], Timeline]]] = {}
        self._slice(0, len(self.workload.ops))
        self._rows = self._done = self._spent_ns = 0  # of this pass, or else of the last one
        self._op_ns = float("inf")  # what an op of this pass is expected to take

    @property
    def finished(self) -> bool:
        """Whether the workload's outputs can be read."""
        return self._done == len(self.workload.ops)

    def begin(self, rows: int, *arrays: Array) -> None:
        """Write the workload's inputs. `rows` says how much work they are, beside those of other passes."""
        self.workload.load(arrays)
        if self._done:  # at worst the time grows as attention's does, with the square
            growth = rows / self._rows
            self._op_ns = self._spent_ns / self._done * growth * max(growth, 1)
        elif rows <= _FEW_ROWS:  # finding its pace takes a few steps, each of which may wait for another model's
            self._op_ns = 0
        self._rows, self._done, self._spent_ns = rows, 0, 0

    def advance(self, most_ns: float) -> tuple[Workload, Timeline]:
        """Run the next ops: as many as should take that long, and at least one.

        A slice's length is a power of two that divides its start, so few different ones are ever compiled.
        """
        start, total = self._done, len(self.workload.ops)
        count = start & -start or 1 << total.bit_length()
        while count > 1 and min(count, total - start) * self._op_ns > most_ns:
            count //= 2
        workload, run = self._slice(start, stop := min(start + count, total))
        timeline = run()
        self._done, self._spent_ns = stop, self._spent_ns + timeline.device_ns
        self._op_ns = self._spent_ns / stop
        return workload, timeline

    def _slice(self, start: int, stop: int) -> tuple[Workload, Callable[[], Timeline]]:
        if (start, stop) not in self._slices:
            workload = Workload(self.workload.ops[start:stop])
            run = self._device.compile(workload).launch if self._trace else partial(self._device.run, workload)
            self._slices[start, stop] = workload, run
        return self._slices[start, stop]
