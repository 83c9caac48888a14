"""Decides what a model keeps on disk, and under which keys: packed weights and KV pages."""

import os
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ... import device as device_package
from ... import models, ops
from ...device import Device, RingmillError
from ...device.store.digests import Digests
from ...device.store.entry import checksum, file_bytes, key_of
from ...device.store.folder import Store, cache_folder
from ...device.store.pages import PageFiles
from ...device.store.weights import PackedModel
from ...models.vision.vision import Vision
from .. import calibration
from ..cache.kv_disk import KvDisk
from ..sizes import format_size
from .opened import Opened
from .settings import Settings

_WORTH_CACHING = 500 << 20  # packed bytes; a smaller model is packed in a second or two
_TILE_SHARE = 4  # a picture's tile is kept only if it takes at most one in this many of --kv-disk's bytes


class Disk:
    """Making it refuses what the device or the settings rule out, before anything is loaded."""

    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._device = settings, device
        folder = cache_folder(settings.cache)
        self._store = Store(folder) if folder else None
        self._digests = Digests(self._store)
        if settings.size("kv_disk"):
            if not (folder and settings.prefix_cache):
                raise RingmillError("--kv-disk keeps the prefix cache in the folder of --cache, so both must be on")
            if not device.in_host_memory:
                raise RingmillError(f"{device.name} cannot keep KV pages on disk; use cpu or a mesh (--kv-disk)")

    def weights(self, model: Opened, for_experts: bool = False) -> PackedModel | None:
        """A folder that the user has named takes every model. The default one takes those that are slow to pack or
        to calibrate, and those that leave much of themselves on disk."""
        chosen = self._settings.cache or os.environ.get("RINGMILL_CACHE")
        gained = model.table_bytes if model.weights == "exact" else model.packed_bytes
        worth = chosen or for_experts or model.precision.calibrates(model.checkpoint) or gained >= _WORTH_CACHING
        if not (self._store and self._device.reporter.caches_weights and worth):
            return None
        about = {"model": str(model.name), "weights": model.weights, "device": self._device.name}
        key, bound = key_of(*self._identity(model)), self._settings.size("cache_size")
        packed = PackedModel(self._store, key, model.checkpoint.origin.check, about, model.packed_bytes, bound)
        return model.files.enter_context(packed)

    def mapped_bytes(self, model: Opened) -> int:
        """What its tables take, if they will be read from the cache's files and not held in memory."""
        packed = self.weights(model) if model.table_bytes else None
        return model.table_bytes if packed and packed.will_hold(model.table_bytes) else 0

    def kv_pages(self, model: Opened, pool: Sequence[ops.Pages], state_pages: int) -> KvDisk | None:
        if not (self._store and (bound := self._settings.size("kv_disk"))):
            return None
        tensors = [tensor for pages in pool for tensor in vars(pages).values() if tensor]
        arrays = [array for tensor in tensors for array in self._device.host_arrays(tensor)]
        if bound < (least := (2 + state_pages) * file_bytes([sum(array[0].nbytes for array in arrays)])):
            what = "two pages and a state" if state_pages else "two pages"
            raise RingmillError(
                f"--kv-disk is {self._settings.kv_disk}; give at least {format_size(least, up=True)}, for {what}"
            )
        factors = [
            [(name, [checksum(each.tobytes()) for each in pair]) for name, pair in adapter.factors.items()]
            for adapter in model.adapters.values()
        ]
        computed_by = model.config, model.precision.checksum, factors, self._settings.kv_cache
        namespace = key_of(*self._identity(model), *computed_by)
        return KvDisk(PageFiles(self._store, bound), namespace, arrays, bound // _TILE_SHARE)

    def tower_identity(self, vision: Vision) -> bytes:
        """What the KV pages' namespace leaves out, so that text never waits for it. Only the disk needs it."""
        if not self._settings.size("kv_disk"):
            return b""
        return key_of(vision.identity(self._digests), vision.processor, vision.config, version("pillow"))

    def _identity(self, model: Opened) -> tuple[object, ...]:
        """All that decides the packed weights. It is the same for every copy of the model, under any name."""
        content = model.checkpoint.origin.identity(self._digests)
        return content, model.precision, self._device.name, self._device.reporter.build, _code()


@cache
def _code() -> tuple[object, ...]:
    """The release, and the code that computes, so that an edited checkout never meets its former results."""
    folders = (Path(package.__file__ or "").parent for package in (device_package, ops, models, calibration))
    paths = [
        Path(__file__).with_name("calibrate.py"),
        *(path for each in folders for path in sorted(each.rglob("*.py"))),
    ]
    sources = b"".join(path.read_bytes() for path in paths)
    return version("ringmill"), np.__version__, checksum(sources)
