"""What every vision tower offers: a tile's patches in, and rows for the decoder out."""

from abc import ABC, abstractmethod

import numpy as np

from ...device import Tensor
from ...device.arrays import INT32, Array
from .config import TowerConfig
from .processing import Tile


class Tower(ABC):
    """`tower(*tensors)` is the wiring, and `tower.inputs(tile, patches)` gives those tensors' values.

    Tiles whose inputs have the same shapes share a trace, and the counts of live rows are among the inputs.
    """

    config: TowerConfig

    @abstractmethod
    def inputs(self, tile: Tile, patches: Array) -> list[Array]:
        """Their shapes depend only on `bucket(tile)`."""

    @abstractmethod
    def __call__(self, *tensors: Tensor) -> Tensor:
        """[tokens, (1 + deep_layers) * the decoder's hidden]. Only the first `tile.tokens` rows mean anything."""

    def bucket(self, tile: Tile) -> int:
        """The rows of patches in the trace that serves the tile: those of 64, 128, 256... tokens."""
        return max(64, 1 << (tile.tokens - 1).bit_length()) * self.config.merge**2


def token_order(tile: Tile, merge: int) -> Array:
    """The patches' numbers, reordered so that each token's square of them lies together, itself row by row."""
    numbers = np.arange(tile.rows * tile.columns, dtype=INT32)
    return numbers.reshape(-1, merge, tile.columns // merge, merge).swapaxes(1, 2).ravel()


def padded(values: Array, rows: int) -> Array:
    return np.pad(values, [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1))


def bounds(count: int, rows: int) -> list[Array]:
    """Attention's starts and ends, where the first `count` rows all see each other."""
    return [np.zeros(rows, INT32), padded(np.full(count, count, INT32), rows)]
