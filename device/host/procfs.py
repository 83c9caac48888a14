"""Reads the kernel's small text files under /proc and /sys. A file that is missing reads as empty."""

from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, read_text(path).splitlines())}
