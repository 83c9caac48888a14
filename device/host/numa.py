"""Places workers, weights and a mesh's members on NUMA nodes."""

import mmap
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..arrays import Array
from .cores import physical_cores
from .procfs import ROOT, read_text

HUGE_PAGE = 2 << 20
_LEAST_FREE = 1 / 8  # of the roomiest node's free memory


@dataclass(frozen=True)
class Place:
    """Where a worker or a mesh's member runs."""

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


class Node(NamedTuple):
    cpus: frozenset[int]  # those that this process may use
    free: int | None  # bytes, file cache included; None if the kernel does not say


def nodes(root: Path = ROOT) -> list[Node]:
    """Empty on a machine with one node. Otherwise, those on which this process may run."""
    allowed, found = frozenset(os.sched_getaffinity(0)), []
    folders = list(root.glob("sys/devices/system/node/node[0-9]*"))
    for folder in folders if len(folders) > 1 else ():
        sizes = re.findall(r"(?:MemFree|ctive\(file\)):\s+(\d+) kB", read_text(folder / "meminfo"))
        cpus = allowed & _cpu_list(read_text(folder / "cpulist"))
        found += [Node(cpus, 1024 * sum(map(int, sizes)) if sizes else None)] if cpus else []
    return sorted(found, key=lambda node: min(node.cpus))


def places(members: int, among: Sequence[Node], root: Path = ROOT) -> list[Place]:
    """Share this process's cores among members, each within one node. Neighbours in the ring share a node.

    Members spread evenly, and the nodes with the most free memory get any that are left over. A node that has almost
    none gets no member.
    """
    allowed, cores = os.sched_getaffinity(0), physical_cores(root)
    if members == 1 or len(among) < 2:
        return [Place(None, max(cores // members, 1))] * members
    roomiest = sorted(among, key=lambda node: -(node.free or 0))
    usable = [node for node in roomiest if (node.free or 0) >= (roomiest[0].free or 0) * _LEAST_FREE]
    homes = sorted((usable[member % len(usable)].cpus for member in range(members)), key=min)
    return [Place(home, max(cores * len(home) // len(allowed) // homes.count(home), 1)) for home in homes]


def worker_places(workers: int, among: Sequence[Node]) -> list[Place]:
    """A node for each worker, in proportion to the nodes' CPUs, or nothing where there is no choice to make.

    Neighbouring workers share a node, since they read neighbouring weights and steal from each other first.
    """
    if workers == 1 or len(among) < 2:
        return []
    homes = [Place(node.cpus, 1) for node in among for _ in node.cpus]
    return [homes[(2 * worker + 1) * len(homes) // (2 * workers)] for worker in range(workers)]


def place_memory(block: Array, workers: Sequence[Place], interleave: bool) -> None:
    """Put each worker's even share of an unwritten block on that worker's node, or else interleave the nodes.

    Linux places a page on the node of the thread that first writes it. Unlike mbind, that is allowed in a container.
    """
    nodes = list(dict.fromkeys(workers))
    starts: dict[Place, list[int]] = {place: [] for place in nodes}
    for start in range(-block.ctypes.data % HUGE_PAGE, len(block), HUGE_PAGE):
        reader = min((start + HUGE_PAGE // 2) * len(workers) // len(block), len(workers) - 1)
        starts[nodes[start // HUGE_PAGE % len(nodes)] if interleave else workers[reader]].append(start)
    for place, own in starts.items():
        with place.pinned():
            for start in own:
                block[start : start + HUGE_PAGE : mmap.PAGESIZE] = 0


def free_per_member(cpus: Sequence[Collection[int] | None], among: Sequence[Node]) -> int | None:
    """The least that any member can take from its own node, given where each is pinned. None if that is not known."""
    shares = []
    for node in among:
        if node.free is not None and (count := sum(own is not None and node.cpus >= set(own) for own in cpus)):
            shares.append(node.free // count)
    return min(shares, default=None)


def _cpu_list(text: str) -> set[int]:
    """From the kernel's form, such as 0-3,8."""
    runs = (run.split("-") for run in text.split(",") if run)
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}
