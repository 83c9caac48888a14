"""Checks a GGUF model on the hub before it is downloaded.

Each of its files gets a stand-in: a sparse file of the same size, which holds only the header and the few vectors that
the config is made from. The stand-ins are then opened like any other model, so the same things are refused.
"""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ....device import RingmillError
from .. import checkpoint
from ..files import Damaged
from ..snapshot import Snapshot
from .container import WAY_OUT
from .header import MOST_BYTES, read_header
from .source import GgufSource
from .tensors import ROPE_TENSORS

_FIRST_BYTES = 1 << 18  # a header does not say how long it is, so four times as much is read until it is whole
_VECTOR_BYTES = 1 << 13  # more than any head's rope factors take


def check_on_hub(snapshot: Snapshot, parts: Sequence[str]) -> None:
    """If the hub serves no ranges, or the stand-ins cannot be written, the check is left until after the download."""
    with suppress(OSError), TemporaryDirectory(prefix="ringmill-") as folder:
        paths = [Path(folder, Path(name).name) for name in parts]
        try:
            for name, path in zip(parts, paths, strict=True):
                stand_in(path, partial(snapshot.read_range, name))
            _open(paths[0])
        except RingmillError as error:
            message = f"{error.problem}; {WAY_OUT}" if isinstance(error, Damaged) else str(error)
            on_hub = f"{snapshot.repo}:{parts[0].removesuffix(paths[0].name)}"
            raise RingmillError(message.replace(f"{folder}/", on_hub)) from None


def stand_in(path: Path, read_range: Callable[[int, int], tuple[bytes, int]]) -> None:
    with path.open("wb", buffering=0) as file:
        places, stop = None, _FIRST_BYTES
        while places is None:
            data, size = read_range(file.tell(), stop)
            if file.write(data) < len(data):
                raise OSError("the disk is full")
            if whole := stop >= min(size, MOST_BYTES):
                file.truncate(size)
            try:
                places = read_header(path)[1]
            except Damaged:
                if whole:
                    raise
                stop *= 4
        file.truncate(size)
        for name in places.keys() & ROPE_TENSORS:
            if (start := places[name].offset) < size:
                os.pwrite(file.fileno(), read_range(start, start + _VECTOR_BYTES)[0], start)


def _open(path: Path) -> None:
    def is_about_another(record: logging.LogRecord) -> bool:  # the real file will give its warnings itself
        return str(path) not in record.getMessage()

    source, log = GgufSource(path), logging.getLogger(checkpoint.__name__)
    log.addFilter(is_about_another)
    try:
        with source.checkpoint(source.config()):
            source.tokenizer()
            source.document("generation_config.json")
    finally:
        log.removeFilter(is_about_another)
