"""Packed weights on disk. Each model has a folder, with an entry for each matrix, and is evicted as a whole."""

import contextlib
import fcntl
import json
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ..arrays import Array
from ..matrix import Matrix
from .entry import EntryReader, Part, file_bytes, key_of, path_of
from .folder import OUR_NAMES, Store, delete, has_room, named, statuses, sweep

_ABOUT = key_of("about")  # the entry that says which model a folder holds


class PackedModel:
    """One model's folder. While it is open, no process evicts it."""

    def __init__(
        self, store: Store, key: bytes, check: Callable[[], None], about: dict[str, str], nbytes: int, bound: int | None
    ) -> None:
        """`check` raises if the checkpoint no longer holds what the key names.

        `nbytes` is about what the model will take. All models together take `bound`, or a quarter of the disk.
        """
        self.store, self.check, self._key, self._room, self._fits = store, check, key, 0, False
        self._bound: int | None = None
        self.temporary = False  # set it, and the folder is deleted on closing
        self._nbytes = nbytes
        self._opened, self._lock = contextlib.ExitStack(), threading.Lock()  # a mesh's members load side by side
        self._folder = store.folder("weights", key.hex())
        if not self._folder:
            return
        with contextlib.suppress(OSError):
            self._opened.callback(os.close, descriptor := os.open(self._folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            self._bound = shutil.disk_usage(self._folder).total // 4 if bound is None else bound
            sweep(self._folder)
            self._fits = nbytes <= self._bound  # a part of it is not worth evicting others for
            self._make_room(nbytes - _bytes_in(self._folder) if self._fits else 0)
            os.utime(self._folder)  # last, since a read-only disk refuses it
        if not _about(self._folder) and self._take_room(file_bytes([1])):
            store.write(self._folder, _ABOUT, [np.frombuffer(json.dumps(about).encode(), np.uint8)])

    def will_hold(self, nbytes: int) -> bool:
        """Whether a large matrix of the model is on disk, or can be written there along with all else that is not."""
        if not self._folder:
            return False
        if (missing := self._nbytes - _bytes_in(self._folder)) < nbytes // 2:  # both are estimates
            return True
        fits = self._fits and missing <= self._room
        return fits and os.access(self._folder, os.W_OK) and has_room(self._folder, missing)

    def open(self, *name: object) -> EntryReader | None:
        if not self._folder:
            return None
        key = key_of(self._key, *name)
        try:
            return EntryReader(self._folder, key)
        except OSError as error:
            self.store.cannot_read(path_of(self._folder, key), error)
            return None

    def write(self, parts: Sequence[Part], *name: object) -> None:
        self.check()
        if self._folder and self._take_room(file_bytes([*map(len, parts)])):
            self.store.write(self._folder, key_of(self._key, *name), parts)

    def remembered(self, compute: Callable[[], bytes], *name: object) -> bytes:
        """Something small that takes long to work out."""
        if reader := self.open(*name):
            with reader:
                try:
                    return reader.read(0, np.empty(reader.sizes[0], np.uint8)).tobytes()
                except OSError as error:
                    self.store.cannot_read(reader.path, error)
        self.write([np.frombuffer(result := compute(), np.uint8)], *name)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.temporary and self._folder:
            self._opened.close()
            StoredModel(self._folder, 0, 0).delete()
        if not self._fits:  # what an earlier, larger bound let it keep goes too
            self._opened.close()
        self._make_room(0)  # another process may have written at the same time
        self._opened.close()

    def _take_room(self, nbytes: int) -> bool:
        with self._lock:
            if self._fits and nbytes > self._room:
                self._make_room(nbytes)
            if not self._fits or nbytes > self._room:
                self.store.cannot_write("this model does not fit in --cache-size")
                return False
            self._room -= nbytes
            return True

    def _make_room(self, nbytes: int) -> None:
        if self._bound is None:
            return
        models = stored_models(self.store.root)
        self._room = self._bound - sum(model.nbytes for model in models)
        for model in models:
            if self._room < max(nbytes, 0) and model.delete():
                self._room += model.nbytes


class CachedMatrix:
    """A matrix whose packed form may be on disk. A device that can read it from there does."""

    def __init__(self, whole: Matrix, model: PackedModel, name: tuple[object, ...]) -> None:
        self.whole, self.model, self.name = whole, model, name
        self.experts, self.outputs, self.inputs, self.dtype = whole.experts, whole.outputs, whole.inputs, whole.dtype

    def read(self, expert: int, start: int, stop: int) -> Array:
        return self.whole.read(expert, start, stop)

    def shard(self, part: Matrix, number: int) -> "CachedMatrix":
        return CachedMatrix(part, self.model, (*self.name, number))


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    nbytes: int
    used: float  # when, in seconds since 1970

    @property
    def about(self) -> dict[str, str]:
        return _about(self.folder)

    def delete(self) -> bool:
        """Unless a process has it open."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sweep(self.folder)
            for name in named(self.folder):
                delete(self.folder / name)
            with contextlib.suppress(OSError):  # it stays if it holds someone else's file
                self.folder.rmdir()
            return not named(self.folder)
        return False


def stored_models(root: Path) -> list[StoredModel]:
    """The least recently used first."""
    parent = root / "weights"
    found = [
        StoredModel(parent / name, nbytes, status.st_mtime)
        for name, status in statuses(parent, named(parent, "[0-9a-f]{32}"))
        if not (parent / name).is_symlink() and (nbytes := _bytes_in(parent / name))
    ]
    return sorted(found, key=lambda model: model.used)


def _bytes_in(folder: Path) -> int:
    return sum(status.st_size for _, status in statuses(folder, named(folder, OUR_NAMES)))


def _about(folder: Path) -> dict[str, str]:
    try:
        with EntryReader(folder, _ABOUT) as reader:
            return dict(json.loads(reader.read(0, np.empty(reader.sizes[0], np.uint8)).tobytes()))
    except OSError:
        return {}
