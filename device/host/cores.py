"""The cores that this process may really use. In a container they are fewer than the host's."""

import math
import os
from pathlib import Path

from .cgroups import cgroups
from .procfs import ROOT, read_text


def physical_cores(root: Path = ROOT) -> int:
    """Cores in the affinity mask, within the cgroup's quota. Hyperthreads share their multipliers, so count once."""
    cpus = root / "sys/devices/system/cpu"
    cores = {read_text(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
    limits = [len(cores)]
    for group in cgroups(root, "cpu"):
        quota = read_text(group / "cpu.max").split() or [
            read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if quota[0].isdigit():
            # Rounded down: threads that overdraw a quota are all frozen until its next period.
            limits.append(max(math.floor(int(quota[0]) / int(quota[1])), 1))
    return min(limits)
