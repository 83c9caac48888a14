"""Reads a GGUF file's header. The gguf package's reader takes a minute over a large vocabulary."""

import mmap
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ....device import RingmillError
from ....device.arrays import round_up
from ...fields import Fields
from ..files import damaged, open_file

_TEXT, _LIST = 8, 9  # types of values
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # the others, for `struct`
MOST_BYTES = 1 << 28  # far more than any vocabulary takes, so that a damaged length cannot make us read the weights


class Place(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    type: int


def read_header(path: Path) -> tuple[Fields, dict[str, Place]]:
    """The metadata, and where each tensor lies."""
    with open_file(path) as file:
        start, size = file.read(8), min(os.fstat(file.fileno()).st_size, MOST_BYTES)
        if len(start) == 8 and start[:4] != b"GGUF":
            raise RingmillError(
                f"{path} is not a GGUF file; give one, or the folder that holds config.json and the weights"
            )
        if len(start) == 8 and (version := int.from_bytes(start[4:], "little")) not in (2, 3):
            raise RingmillError(f"{path} is GGUF version {version}, or big-endian; versions 2 and 3 are supported")
        try:
            with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as data:
                return _parse(path, _Cursor(data))
        except (ValueError, LookupError, OverflowError, struct.error):
            raise damaged(path, "its header cannot be read") from None


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + struct.calcsize(f"<{codes}")
        return struct.unpack_from(f"<{codes}", self._data, start)

    def texts(self, count: int, errors: str = "strict") -> list[str]:
        data, at, size, texts = self._data, self.at, len(self._data), []
        for _ in range(count):
            start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
            if at > size:
                raise ValueError
            texts.append(data[start:at].decode("utf-8", errors))
        self.at = at
        return texts

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind != _LIST:
            return (self.texts(1) if kind == _TEXT else self.numbers(_NUMBERS[kind]))[0]
        kind, count = self.numbers("IQ")
        return self.texts(count, "replace") if kind == _TEXT else list(self.numbers(f"{count}{_NUMBERS[kind]}"))


def _parse(path: Path, cursor: _Cursor) -> tuple[Fields, dict[str, Place]]:
    tensor_count, key_count = cursor.numbers("8xQQ")
    values = {cursor.texts(1)[0]: cursor.value() for _ in range(key_count)}
    places = {}
    for _ in range(tensor_count):
        [name], [axes] = cursor.texts(1), cursor.numbers("I")
        *sizes, kind, offset = cursor.numbers(f"{axes}QIQ")
        places[name] = Place(path, offset, tuple(reversed(sizes)), kind)
    alignment = values.get("general.alignment", 32)
    if len(values) < key_count or type(alignment) is not int or alignment < 1 or alignment.bit_count() > 1:
        raise ValueError
    start = round_up(cursor.at, alignment)  # of the tensors
    return Fields(values, str(path)), {name: each._replace(offset=start + each.offset) for name, each in places.items()}
