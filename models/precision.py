"""How many bits each matrix gets under each --weights."""

from collections.abc import Callable
from dataclasses import dataclass

from ..device.quantisation import packed_bytes
from ..device.tensor import TILE, ceil_div
from .checkpoint import Checkpoint
from .config import Config

WEIGHTS = {"exact": (), "q8": (8,), "q4": (4, 5, 6, 8)}  # and the bits that each may use


@dataclass(frozen=True)
class Precision:
    weights: str
    config: Config

    def bits(self, name: str, layer: int | None) -> int | None:
        """None keeps the checkpoint's values. An error in the router can change which expert runs, so it keeps them."""
        if self.weights == "exact" or name == "router":
            return None
        return 8 if self.weights == "q8" else self._q4_bits(name, layer)

    def bytes_for(self, checkpoint: Checkpoint, share: Callable[[int], float] = lambda count: 1.0) -> int:
        """What the weights will take, given the device's share of some experts or tiles.

        A device may keep exact ones in less, but that is known only afterwards.
        """
        total = checkpoint.nbytes
        for (name, layer), matrix in checkpoint.matrices().items():
            stored, bits = matrix.inputs * matrix.outputs * matrix.dtype.itemsize, self.bits(name, layer)
            packed = packed_bytes(matrix.inputs, matrix.outputs, bits) if bits else stored
            held = share(matrix.experts if matrix.experts > 1 else ceil_div(matrix.outputs, TILE))
            total += max(matrix.experts, 1) * (round(packed * held) - stored)
        return total

    def _q4_bits(self, name: str, layer: int | None) -> int:
        """A further bit cuts a matrix's share of the KL to about a quarter, so bits go where that share is largest per
        weight. docs/weights.md has the measurements."""
        if layer is None:
            return 6
        config = self.config
        first, last = 8 * layer < config.layers, 8 * layer >= 7 * config.layers  # eighths of the model
        narrow = config.hidden < 1024  # fewer inputs to average an error over
        rich_attention = narrow or config.experts > 0  # beside experts, attention is few of the weights
        if name == "qkv":
            return 6 if first or rich_attention else 5
        if name == "out":
            return 5 if rich_attention else 4
        if name == "down" and (first or last):  # where the residual stream's huge values are made and taken out
            return 8 if first and narrow else 6
        return 5 if narrow else 4
