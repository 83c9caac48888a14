"""The cache's folder: where it is, which of its files are ours, and what to say when it lets us down."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from .entry import ENTRY_NAME, TEMPORARY_NAME, Damaged, Part, file_bytes, open_private, write_entry

log = logging.getLogger("ringmill")

OUR_NAMES = f"{ENTRY_NAME}|{TEMPORARY_NAME}"
_RESERVE = 1 << 30  # of the disk is left to others, or a twentieth of a small one


def cache_folder(given: str | os.PathLike[str] | None) -> Path | None:
    """For a value of --cache. None is off."""
    given = given or os.environ.get("RINGMILL_CACHE")
    if given:
        return None if given == "off" else Path(os.path.expanduser(given)).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "ringmill").absolute()


class Store:
    """Nothing here raises: trouble with the disk is logged, once for each kind."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._warned: set[str] = set()

    def folder(self, *names: str) -> Path | None:
        """Make a folder in the cache. Others must not be able to write to it, since its files decide the answers."""
        path = self.root
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            for name in names:
                (path := path / name).mkdir(0o700, exist_ok=True)
            is_open = (status := path.stat()).st_mode & 0o077
            if status.st_uid != os.geteuid() or (is_open and len(os.listdir(path)) > len(named(path, OUR_NAMES))):
                self.cannot_write(f"{path} is another user's, or is shared and holds other files")
                return None
            if is_open:
                path.chmod(0o700)
        except OSError as error:
            self.cannot_write(f"{path} is not a folder" if isinstance(error, FileExistsError) else error.strerror)
            return None
        return path

    def write(self, folder: Path, key: bytes, parts: Sequence[Part]) -> bool:
        try:
            if not has_room(folder, file_bytes([*map(len, parts)])):
                self.cannot_write("the disk is nearly full")
                return False
            write_entry(folder, key, parts)
        except OSError as error:
            self.cannot_write(error.strerror)
            return False
        return True

    def cannot_write(self, reason: str | None) -> None:
        self._warn("write", f"cannot write to the cache in {self.root} ({reason}); that costs only speed (--cache)")

    def cannot_read(self, path: Path, error: OSError) -> None:
        """An entry that is simply absent is no news. A damaged one is deleted, but not one that may be read later."""
        if not isinstance(error, FileNotFoundError):
            self._warn("read", f"{path} cannot be used ({error.strerror or error}); such entries are computed again")
        if isinstance(error, Damaged):
            delete(path)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)


def has_room(folder: Path, nbytes: int) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.free - nbytes >= min(_RESERVE, disk.total // 20)


def named(folder: Path, pattern: str = ENTRY_NAME) -> list[str]:
    """Only names of our own making are ever counted or deleted."""
    try:
        return list(filter(re.compile(pattern).fullmatch, os.listdir(folder)))
    except OSError:
        return []


def statuses(folder: Path, names: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        with contextlib.suppress(OSError):  # another process has just deleted it
            yield name, os.lstat(folder / name)


def delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def sweep(folder: Path) -> None:
    """Delete what a killed process left half written."""
    for name in named(folder, TEMPORARY_NAME):
        with contextlib.suppress(OSError), open(folder / name, "rb", opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:  # an empty one may be about to be locked
                delete(folder / name)
