"""What calibration has measured of a model, and a matrix as it is quantised with that."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..device.arrays import FLOAT32, Array
from ..device.matrix import Matrix
from ..device.store.entry import checksum
from .bits import Key


@dataclass(frozen=True, eq=False)
class Calibration:
    scales: dict[Key, Array]  # [1 or experts, inputs]: what a matmul multiplies its inputs by. A table has none
    harms: dict[Key, float]

    @cached_property
    def checksum(self) -> int:
        """Another processor may measure a little differently, so whatever is stored of the weights is named by this."""
        return checksum(b"".join(np.asarray(each).tobytes() for each in (*self.scales.values(), *self.harms.values())))

    def to_bytes(self) -> bytes:
        arrays: dict[str, Array] = {
            f"{kind} {name} {layer}": np.asarray(value)
            for kind, values in vars(self).items()
            for (name, layer), value in values.items()
        }
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        made = cls({}, {})
        for title, value in np.load(io.BytesIO(stored)).items():
            kind, name, layer = title.split()
            vars(made)[kind][name, int(layer) if layer.isdigit() else None] = value[()]
        return made


class ScaledMatrix:
    """Each input's weights are divided by what the matmul will multiply that input by."""

    def __init__(self, whole: Matrix, scales: Array) -> None:
        self.whole, self._factors = whole, 1 / scales
        self.experts, self.outputs, self.inputs, self.dtype = whole.experts, whole.outputs, whole.inputs, FLOAT32

    def read(self, expert: int, start: int, stop: int) -> Array:
        rows = self.whole.read(expert, start, stop).astype(FLOAT32)
        rows *= self._factors[expert % len(self._factors)]
        return rows
