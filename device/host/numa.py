"""Places a mesh's members on NUMA nodes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .cores import physical_cores
from .procfs import ROOT, read_text


@dataclass(frozen=True)
class Place:
    """Where a mesh's member runs."""

    cpus: frozenset[int] | None  # those of one NUMA node; None where there is no choice to make
    cores: int  # its share of them

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Pin the calling thread to these CPUs for a while. Threads that it starts meanwhile stay pinned."""
        if self.cpus is None:
            yield
            return
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


def places(members: int, root: Path = ROOT) -> list[Place]:
    """Share this process's cores among members, each within one NUMA node. Neighbours in the ring share a node."""
    allowed, cores = frozenset(os.sched_getaffinity(0)), physical_cores(root)
    lists = root.glob("sys/devices/system/node/node*/cpulist")
    nodes = sorted(filter(None, (allowed & _cpu_list(read_text(path)) for path in lists)), key=min)
    if members == 1 or len(nodes) < 2:
        return [Place(None, max(cores // members, 1))] * members
    homes = [nodes[member * len(nodes) // members] for member in range(members)]
    return [Place(home, max(cores * len(home) // len(allowed) // homes.count(home), 1)) for home in homes]


def _cpu_list(text: str) -> set[int]:
    """From the kernel's form, such as 0-3,8."""
    runs = (run.split("-") for run in text.split(",") if run)
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}
