"""A model's sight, as serving needs it. Nothing of the tower's weights is read until it is loaded."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ...device import Device, RingmillError
from ...device.arrays import BFLOAT16
from ...device.store.digests import Digests
from ...device.store.weights import PackedModel
from ..loader import Loader
from ..precision import Precision
from ..sources.checkpoint import Checkpoint
from .config import TowerConfig
from .family import TowerFamily
from .processing import Processor
from .tower import Tower


@dataclass(frozen=True)
class Found:
    """A tower, and the means to open its weights."""

    family: TowerFamily
    config: TowerConfig
    processor: Processor
    token: int
    files: list[Path]
    open: Callable[[], Checkpoint]

    def __post_init__(self) -> None:
        with self.open():  # checks every tensor's name and shape
            pass


class Vision:
    """If there is a `problem`, pictures are refused with it, and what needs the tower raises it. Text is unaffected."""

    def __init__(self, found: Found | str) -> None:
        self.problem = found if isinstance(found, str) else None
        self._found = None if isinstance(found, str) else found
        self._stamps = _stamps(self._found.files if self._found else ())

    @property
    def config(self) -> TowerConfig:
        return self._tower.config

    @property
    def processor(self) -> Processor:
        return self._tower.processor

    @property
    def token(self) -> int:
        """The id that holds the place of each of a picture's tokens."""
        return self._tower.token

    @property
    def deep_layers(self) -> int:
        return self.config.deep_layers

    @property
    def axes(self) -> tuple[int, ...] | None:
        return self.config.axes

    def two_way(self, layer: int) -> bool:
        return layer in self.config.two_way_layers

    def precision(self, weights: str) -> Precision:
        """For a decoder's --weights. Fewer than 8 bits would need calibration on pictures."""
        return Precision(weights if weights in ("exact", "bf16") else "q8", self.config)

    def weight_bytes(self, device: Device, weights: str) -> int:
        if self.problem:
            return 0
        with self._open() as checkpoint:
            return self._precision(checkpoint, weights).bytes_for(checkpoint, device)

    def identity(self, digests: Digests) -> tuple[object, ...]:
        """Of the weights and the preprocessing. It reads whole any file that `digests` has not seen."""
        with self._open() as checkpoint:
            return repr(self.processor), *checkpoint.origin.identity(digests)

    def load(self, device: Device, weights: str, cache: PackedModel | None = None) -> Tower:
        for feature in self.config.features():
            device.require(feature)
        with self._open() as checkpoint:
            loader = Loader(device, checkpoint, self._precision(checkpoint, weights), cache=cache)
            tower = self._tower.family.tower(self.config, loader)
        self._check_unchanged()
        return tower

    @property
    def _tower(self) -> Found:
        if not self._found:
            raise RingmillError(self.problem)
        return self._found

    def _precision(self, checkpoint: Checkpoint, weights: str) -> Precision:
        return self.precision("bf16" if weights == "exact" and _was_bf16(checkpoint) else weights)

    def _open(self) -> Checkpoint:
        self._check_unchanged()
        return self._tower.open()

    def _check_unchanged(self) -> None:
        for path, stamp in _stamps(self._stamps).items():
            if stamp != self._stamps[path]:
                raise RingmillError(
                    f"{path} has changed since the model was loaded, so its vision tower may not fit; load it again"
                )


def _was_bf16(checkpoint: Checkpoint) -> bool:
    """Most mmproj files hold bf16 weights as fp16. Going back loses nothing, and its matmuls are twice as fast."""
    samples = (
        matrix.read(0, 0, min(matrix.outputs, 8))
        for _, layer, matrix in checkpoint.all_matrices()
        if layer is not None and not matrix.format and matrix.dtype != BFLOAT16
    )
    return all((rows.astype(BFLOAT16).astype(rows.dtype) == rows).all() for rows in samples)


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, ...] | None]:
    def stamp(path: Path) -> tuple[int, ...] | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    return {path: stamp(path) for path in paths}
