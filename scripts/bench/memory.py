"""How much memory a process holds."""

import re
from pathlib import Path


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    """VmHWM gives the peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def print_fifths(readings: list[int]) -> None:
    fifths = [readings[len(readings) * i // 5 : len(readings) * (i + 1) // 5 + 1] for i in range(5)]
    for name, pick in {"least": min, "most": max}.items():
        print(f"MB resident in each fifth of the run, at {name}:", *(pick(fifth) // 10**6 for fifth in fifths))
