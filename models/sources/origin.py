"""Tells one saving of a checkpoint from every other, without reading it through."""

import io
import os
from collections.abc import Iterable

from ...device import RingmillError
from ...device.store.entry import checksum
from .stored import FileTensor, Stored

_SAMPLES, _SAMPLE_BYTES = 32, 4096


class Origin:
    def __init__(self, tensors: Iterable[Stored], settings: object = None) -> None:
        """`settings` is whatever else says how the files' bytes are to be read."""
        self._files = list(dict.fromkeys(tensor.file for tensor in tensors if isinstance(tensor, FileTensor)))
        self._statuses, self._settings = [os.fstat(file.fileno()) for file in self._files], settings

    def identity(self) -> tuple[object, ...]:
        """A program can put a file's mtime back, but not its ctime. The samples are for coarse or wrong clocks."""
        files = zip(self._files, self._statuses, strict=True)
        return self._settings, [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, _sample(f, s)) for f, s in files]

    def check(self) -> None:
        for file, before in zip(self._files, self._statuses, strict=True):
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise RingmillError(f"{file.name} has changed since the model was loaded; load it again")


def _sample(file: io.FileIO, status: os.stat_result) -> int:
    last = max(status.st_size - _SAMPLE_BYTES, 0)
    places = (last * sample // (_SAMPLES - 1) for sample in range(_SAMPLES))
    return checksum(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places))
