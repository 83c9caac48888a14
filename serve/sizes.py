"""Sizes in bytes, as flags and messages write them."""

import math
import re

from ..device import RingmillError


def parse_size(size: int | str, name: str = "kv_memory") -> int:
    """Bytes, from a number or text such as 512MiB or 1.5GB. A bare letter, as in 2G, is a power of two."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(ib|i|b)?|b)?", str(size).strip().lower())
    if not match:
        raise RingmillError(f"{name} is {size!r}; write a size such as 512MiB or 2GB (--{name.replace('_', '-')})")
    number, prefix, suffix = match.groups()
    return int(float(number) * (1000 if suffix == "b" else 1024) ** (" kmgt".index(prefix or " ")))


def format_size(nbytes: float, up: bool = False) -> str:
    unit, name = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if nbytes >= pair[0]), (2**10, "KiB"))
    return f"{math.ceil(10 * nbytes / unit) / 10 if up else nbytes / unit:.1f} {name}"
