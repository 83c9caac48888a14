"""The cores and memory that this process may really use. In a container those are less than the host's."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")


def physical_cores(root: Path = ROOT) -> int:
    """Cores in the affinity mask, within the cgroup's quota. Hyperthreads share their multipliers, so count once."""
    cpus = root / "sys/devices/system/cpu"
    cores = {_text(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
    limits = [len(cores)]
    for group in _cgroups(root, "cpu"):
        quota = _text(group / "cpu.max").split() or [
            _text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if quota[0].isdigit():
            # Rounded down: threads that overdraw a quota are all frozen until its next period.
            limits.append(max(math.floor(int(quota[0]) / int(quota[1])), 1))
    return min(limits)


@dataclass(frozen=True)
class Place:
    """Where a mesh's member runs."""

    cpus: frozenset[int] | None  # those of one NUMA node; None where there is no choice to make
    cores: int  # its share of them

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep the calling thread there. Threads that it starts meanwhile stay for good."""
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
    nodes = sorted(filter(None, (allowed & _cpu_list(_text(path)) for path in lists)), key=min)
    if members == 1 or len(nodes) < 2:
        return [Place(None, max(cores // members, 1))] * members
    homes = [nodes[member * len(nodes) // members] for member in range(members)]
    return [Place(home, max(cores * len(home) // len(allowed) // homes.count(home), 1)) for home in homes]


def describe(root: Path = ROOT) -> dict[str, str | int]:
    lines = _text(root / "proc/cpuinfo").splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": physical_cores(root),
        "memory_bytes": _fields(root / "proc/meminfo")["MemTotal:"] * 1024,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }


def free_memory(root: Path = ROOT) -> int:
    """Bytes that can be allocated without swapping or being killed. File cache counts as free."""
    limits = [_fields(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for group in _cgroups(root, "memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(_text(group / "memory.current") or _text(group / "memory.usage_in_bytes") or 0)
            stat = _fields(group / "memory.stat")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            limits.append(max(int(limit) - used + cache, 0))
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, whose limits all apply, in cgroup v1 and v2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _cpu_list(text: str) -> set[int]:
    """From the kernel's form, such as 0-3,8."""
    runs = (run.split("-") for run in text.split(",") if run)
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}
