"""The memory that this process may really use. In a container it is less than the host's."""

from pathlib import Path

from .cgroups import cgroups
from .procfs import ROOT, read_numbers, read_text


def free_memory(root: Path = ROOT) -> int:
    """Bytes that can be allocated without swapping or being killed. File cache counts as free."""
    limits = [read_numbers(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for group in cgroups(root, "memory"):
        limit = read_text(group / "memory.max") or read_text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes") or 0)
            stat = read_numbers(group / "memory.stat")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            limits.append(max(int(limit) - used + cache, 0))
    return min(limits)
