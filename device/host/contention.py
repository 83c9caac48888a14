"""CPU time that this process's workers wanted and did not get. A kernel's clock readings include that time."""

import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from .cgroups import cgroups
from .procfs import ROOT, read_numbers, read_text

_NOTICEABLE, _LEAST_SECONDS = 0.05, 0.05  # steal is counted in ticks of 10 ms, so less than this may be nothing


class Lost(NamedTuple):
    """Shares of the workers' time."""

    run_queue: float = 0.0  # ready to run, while another thread had the core
    steal: float = 0.0  # the hypervisor ran another machine
    throttled: float = 0.0  # the cgroup had used up its quota

    @property
    def total(self) -> float:
        """A throttled thread also counts as waiting in the run queue."""
        return min(max(self.run_queue, self.throttled) + self.steal, 1.0)

    def warning(self, seconds: float) -> str:
        """A sentence, if enough of these seconds was lost to matter."""
        if self.total < _NOTICEABLE or self.total * seconds < _LEAST_SECONDS:
            return ""
        causes = {"waiting for a core": self.run_queue, "stolen by the hypervisor": self.steal}
        causes["throttled by a CPU quota"] = self.throttled
        named = ", ".join(f"{share:.0%} {cause}" for cause, share in causes.items() if share >= 0.005)
        return (
            f"The workers were not running for {self.total:.0%} of the time ({named}), so kernels look slower than "
            "they are. Measure again on an idle machine, with no more threads than cores."
        )


class _Reading(NamedTuple):
    clock: int  # all in nanoseconds
    waits: dict[str, int]  # by thread
    busy: int  # of the cores that this process may use
    steal: int
    throttled: int


class Contention:
    """Call `take` on the thread that launches the steps."""

    def __init__(self, workers: int, root: Path = ROOT) -> None:
        self._workers, self._root = workers, root
        self._groups = list(cgroups(root, "cpu"))
        self._last = self._read()

    @property
    def seconds(self) -> float:
        """Since the last `take`."""
        return (time.monotonic_ns() - self._last.clock) / 1e9

    def take(self) -> Lost:
        """What was lost since the last call."""
        before, now = self._last, self._read()
        self._last, wanted = now, max(now.clock - before.clock, 1) * self._workers
        # Python's other threads, such as the web server's, wait behind the workers and hold up no kernel.
        others = {str(each.native_id) for each in threading.enumerate() if each is not threading.current_thread()}
        waited = sum(ns - before.waits.get(id, ns) for id, ns in now.waits.items() if id not in others)
        stolen = now.steal - before.steal
        shares = (
            waited / wanted,
            stolen / max(now.busy - before.busy + stolen, wanted),
            (now.throttled - before.throttled) / wanted,
        )
        return Lost(*(min(max(share, 0.0), 1.0) for share in shares))

    def _read(self) -> _Reading:
        tasks = self._root / "proc/self/task"
        stats = {id: read_text(tasks / id / "schedstat").split() for id in os.listdir(tasks)}
        ours, tick = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}, 10**9 // os.sysconf("SC_CLK_TCK")
        rows = (line.split() for line in read_text(self._root / "proc/stat").splitlines() if line.startswith("cpu"))
        cores = [[tick * int(count) for count in row[1:]] for row in rows if row[0] in ours]
        quotas = [read_numbers(group / "cpu.stat") for group in self._groups]
        return _Reading(
            time.monotonic_ns(),
            {id: int(fields[1]) for id, fields in stats.items() if fields},
            sum(sum(core[:3]) for core in cores),
            sum(core[7] for core in cores),
            sum(stat.get("throttled_time", 1000 * stat.get("throttled_usec", 0)) for stat in quotas),
        )
