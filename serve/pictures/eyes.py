"""The vision tower, and the threads that get a tile ready for it. Nothing is loaded or started before the first."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ...device import Device
from ...device.arrays import FLOAT32, Array
from ...models.vision.tower import Tower
from ...models.vision.vision import Vision
from ..cache.kv_disk import KvDisk
from ..runner.lane import Lane
from ..runner.picture_inputs import row_width
from ..sequence import Span

_THREADS = 2
KEPT_PICTURES = 4  # whose patches are kept, so that a picture is resized once for all its tiles

# Opens a device for the tower, and loads it there. The stack closes the device.
LoadTower = Callable[[ExitStack], tuple[Device, Tower]]


class Inputs(NamedTuple):
    """A tile that is ready for the tower."""

    bucket: int
    arrays: list[Array]


class Eyes:
    def __init__(self, vision: Vision, load: LoadTower, device: Device, disk: KvDisk | None, trace: bool) -> None:
        """`device` is the decoder's. The tower has its own, so that steps can run while it loads."""
        self._vision, self._load, self._decoders, self._disk, self._trace = vision, load, device, disk, trace
        self._threads = ThreadPoolExecutor(_THREADS, "ringmill-pictures")
        self._loading, self._resources = threading.Lock(), ExitStack()
        self._loaded: tuple[Device, Tower] | None = None
        self._lanes: dict[int, Lane] = {}
        self._patches: OrderedDict[tuple[bytes, bytes], list[Array]] = OrderedDict()
        self._patches_lock = threading.Lock()

    def prepare(self, span: Span, salt: bytes) -> Future[Array | Inputs]:
        """The tile's rows if the disk has them, and otherwise the tower's inputs."""
        return self._threads.submit(self._prepare, span, salt)

    def save(self, span: Span, salt: bytes, rows: Array) -> None:
        if self._disk:
            self._disk.save_tile(salt + span.key, rows)

    def lane_for(self, inputs: Inputs) -> Lane:
        """On the engine's thread, which alone uses the tower's device once that is loaded."""
        assert self._loaded
        device, tower = self._loaded
        if not self._lanes:
            workers: dict[int, Any] = {}
            self._decoders.share_workers(workers)
            device.share_workers(workers)
        if inputs.bucket not in self._lanes:
            tensors = [device.empty(array.shape, array.dtype) for array in inputs.arrays]
            self._lanes[inputs.bucket] = Lane(device, tower, tensors, self._trace)
        return self._lanes[inputs.bucket]

    def time_workers(self, wanted: bool) -> None:
        assert self._loaded
        self._loaded[0].times_workers = wanted

    def forget_patches(self) -> None:
        with self._patches_lock:
            self._patches.clear()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._resources.close()
        self._loaded, self._lanes = None, {}
        self.forget_patches()

    def _prepare(self, span: Span, salt: bytes) -> Array | Inputs:
        if self._disk:
            rows = np.empty((span.tile.tokens, row_width(self._vision)), FLOAT32)
            if self._disk.read_tile(salt + span.key, rows):
                return rows
        tower = self._tower()
        return Inputs(tower.bucket(span.tile), tower.inputs(span.tile, self._patches_of(span, salt)))

    def _tower(self) -> Tower:
        """A load that fails is tried again for the next picture."""
        with self._loading:
            if not self._loaded:
                with ExitStack() as on_failure:
                    self._loaded = self._load(on_failure)
                    self._resources.push(on_failure.pop_all())
            return self._loaded[1]

    def _patches_of(self, span: Span, salt: bytes) -> Array:
        key = salt, span.picture.digest
        patches = self._patches.get(key) or self._vision.processor.patches(span.picture)
        with self._patches_lock:
            self._patches[key] = patches
            self._patches.move_to_end(key)
            if len(self._patches) > KEPT_PICTURES:
                self._patches.popitem(last=False)
        return patches[span.number]
