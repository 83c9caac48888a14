"""One file of the cache.

    header   one disk page: the magic, the version, the key, and the place and checksum of the index
    parts    each starts on a disk page, so that it can be read past the page cache
    index    JSON: for each part, its size and a checksum for each of its blocks

A file gets its name only once it is whole. It is not synced: after a power cut, its checksums fail.
"""

import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import secrets
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import xxhash

from ..arrays import Array, round_up

VERSION = 1
DISK_PAGE = 4096
BLOCK = 4 << 20  # the unit of reading and checking; smaller reads get less of a disk's rate
ENTRY_NAME, TEMPORARY_NAME = r"[0-9a-f]{32}\.ringmill", r"[0-9a-f]{32}\.ringmill-part"

_MAGIC = b"ringmill"
_HEADER = struct.Struct("<8sI16sQQQ")


class Damaged(OSError):
    """The file is not the entry that its name promises."""


class Block(NamedTuple):
    offset: int  # in the file
    start: int  # in its part
    size: int
    checksum: int


@dataclass(frozen=True)
class Streamed:
    """A part that is too large to hold in memory. Its pieces are made as they are written, in any order."""

    expected_bytes: int
    pieces: Iterable[tuple[int, Array]]  # each with its start in the part

    def __len__(self) -> int:
        return self.expected_bytes


Part = Array | Streamed


def key_of(*things: object) -> bytes:
    """Names something by all that decides its bytes. Each thing's repr must say all about it."""
    return hashlib.blake2b(repr((VERSION, *things)).encode(), digest_size=16).digest()


def checksum(data: Array | bytes) -> int:
    state = xxhash.xxh3_64()
    state.update(data if isinstance(data, bytes) else data.data)  # unlike the one-call form, it frees the GIL
    return state.intdigest()


def path_of(folder: Path, key: bytes) -> Path:
    return folder / f"{key.hex()}.ringmill"


def file_bytes(sizes: Sequence[int]) -> int:
    """About what an entry with parts of these sizes takes."""
    return 2 * DISK_PAGE + sum(round_up(size, DISK_PAGE) for size in sizes)


def open_private(path: str | Path, flags: int) -> int:
    """An opener that follows no link, waits for no pipe, and makes files for their owner alone."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def write_entry(folder: Path, key: bytes, parts: Sequence[Part]) -> None:
    """Parts are bytes."""
    temporary = folder / f"{secrets.token_hex(16)}.ringmill-part"
    try:
        with open(temporary, "xb+", opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # tells other processes that it is not left over from a crash
            index, end = [], DISK_PAGE
            for part in parts:
                size, checksums = _write_part(file, end, part)
                index.append((size, checksums))
                end += round_up(size, DISK_PAGE)
            file.seek(end)
            file.write(text := json.dumps(index).encode())
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, VERSION, key, end, len(text), checksum(text)))
            file.flush()
            os.replace(temporary, path_of(folder, key))
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _write_part(file: BinaryIO, offset: int, part: Part) -> tuple[int, list[int]]:
    """Returns its size, and its blocks' checksums."""
    size = 0
    for start, piece in part.pieces if isinstance(part, Streamed) else [(0, part)]:
        file.seek(offset + start)
        file.write(piece.data)
        size = max(size, start + len(piece))
    starts = range(0, size, BLOCK)
    if not isinstance(part, Streamed):
        return size, [checksum(part[at : at + BLOCK]) for at in starts]
    file.seek(offset)
    return size, [checksum(file.read(min(BLOCK, size - at))) for at in starts]


class EntryReader:
    """Any thread may read. The file stays readable if it is deleted meanwhile."""

    def __init__(self, folder: Path, key: bytes) -> None:
        self.path, self._direct = path_of(folder, key), False
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(open(self.path, "rb", buffering=0, opener=open_private))
            index = self._read_index(key)
            on_failure.pop_all()
        self.sizes: list[int] = [size for size, _ in index]
        self.blocks: list[list[Block]] = []  # of each part
        offset = DISK_PAGE
        for size, checksums in index:
            starts = zip(range(0, size, BLOCK), checksums, strict=True)
            self.blocks.append([Block(offset + at, at, min(BLOCK, size - at), check) for at, check in starts])
            offset += round_up(size, DISK_PAGE)

    def bypass_page_cache(self) -> None:
        """Where the file system allows it. From now on, a part's memory must be whole, aligned disk pages."""
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
            self._direct = True

    def read_block(self, block: Block, part: Array) -> None:
        into = part[block.start :][: round_up(block.size, DISK_PAGE) if self._direct else block.size]
        count = os.preadv(self._file.fileno(), [into.data], block.offset)
        if count < block.size or checksum(into[: block.size]) != block.checksum:
            raise Damaged("its checksum is wrong")

    def read(self, number: int, part: Array) -> Array:
        if self.sizes[number] != len(part):
            raise Damaged("it has another size")
        for block in self.blocks[number]:
            self.read_block(block, part)
        return part

    def mapped(self) -> Array:
        """The first part, checked a block at a time and then mapped read-only. It outlives the reader and the name.

        The index lies behind it, so a kernel may read a little past its end.
        """
        buffer = np.empty(BLOCK, np.uint8)
        for block in self.blocks[0]:
            self.read_block(block._replace(start=0), buffer)
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, np.uint8, self.sizes[0], DISK_PAGE)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_index(self, key: bytes) -> list[tuple[int, list[int]]]:
        descriptor = self._file.fileno()
        *names, offset, size, expected = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size))
        if names != [_MAGIC, VERSION, key]:
            raise Damaged("it is some other file")
        if offset + size != os.fstat(descriptor).st_size:
            raise Damaged("it has another length")
        if checksum(text := os.pread(descriptor, size, offset)) != expected:
            raise Damaged("its checksum is wrong")
        index: list[tuple[int, list[int]]] = json.loads(text)
        return index
