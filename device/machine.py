"""The cores and memory that this process may really use. In a container those are less than the host's."""

import math
import os
import platform
from collections.abc import Iterator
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


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}
