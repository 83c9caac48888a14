"""How much memory a process holds."""

import re
from pathlib import Path


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    """VmHWM gives the peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
