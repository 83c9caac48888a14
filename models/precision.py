"""Which format each matrix gets under each --weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..device.arrays import BFLOAT16, TILE, ceil_div
from ..device.formats import EXACT, Q4, Q5, Q6, Q8, Format
from .config import Config
from .sources.checkpoint import Checkpoint

WEIGHTS: dict[str, tuple[Format, ...]] = {"exact": (), "q8": (Q8,), "q4": (Q4, Q5, Q6, Q8)}  # what each may quantise to


def main_format(weights: str) -> Format:
    """The format of most of a bf16 model's matrices."""
    return next(iter(WEIGHTS[weights]), EXACT[BFLOAT16])


@dataclass(frozen=True)
class Precision:
    weights: str
    config: Config

    def format(self, name: str, layer: int | None, dtype: np.dtype[Any]) -> Format:
        """The router keeps its values, because an error there can change which expert runs."""
        if self.weights == "exact" or name == "router":
            return EXACT[dtype]
        return self._q4_mix(name, layer) if self.weights == "q4" else Q8

    def bytes_for(self, checkpoint: Checkpoint, share: Callable[[int], float] = lambda count: 1.0) -> int:
        """The most that the weights will take. `share` is the device's share of that many experts or tiles."""
        total = checkpoint.nbytes
        for (name, layer), matrix in checkpoint.matrices().items():
            stored = matrix.inputs * matrix.outputs * matrix.dtype.itemsize
            packed = self.format(name, layer, matrix.dtype).nbytes(matrix.inputs, matrix.outputs)
            held = share(matrix.experts if matrix.experts > 1 else ceil_div(matrix.outputs, TILE))
            total += max(matrix.experts, 1) * (round(packed * held) - stored)
        return total

    def _q4_mix(self, name: str, layer: int | None) -> Format:
        """Each further bit cuts a matrix's share of the KL to about a quarter, so the extra bits go to the matrices
        that add the most KL per weight. docs/weights.md has the measurements."""
        if layer is None:  # the embedding and the head
            return Q6
        config = self.config
        first, last = 8 * layer < config.layers, 8 * layer >= 7 * config.layers  # eighths of the model
        narrow = config.hidden < 1024  # a narrow model has fewer inputs to average an error over
        rich_attention = narrow or config.layer(layer).experts > 0  # beside experts, attention's bits cost little
        if name == "qkv":
            return Q6 if first or rich_attention else Q5
        if name == "out":
            return Q5 if rich_attention else Q4
        if name == "down" and (first or last):  # these layers write and cancel the residual stream's huge values
            return Q8 if first and narrow else Q6
        return Q5 if narrow else Q4
