"""Describes the machine, for profiles."""

import platform
from pathlib import Path

from .cores import physical_cores
from .procfs import ROOT, read_numbers, read_text


def describe_hardware(root: Path = ROOT) -> dict[str, str | int]:
    lines = read_text(root / "proc/cpuinfo").splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": physical_cores(root),
        "memory_bytes": read_numbers(root / "proc/meminfo")["MemTotal:"] * 1024,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
