"""Which format each matrix gets under each --weights."""

from dataclasses import dataclass

from ..device import Device
from ..device.arrays import BFLOAT16, FLOAT32, TILE, ceil_div
from ..device.formats import EXACT, Q4, Q5, Q6, Q8, Format
from .config import Config
from .sources.checkpoint import Checkpoint
from .weights import SourceMatrix

WEIGHTS: dict[str, tuple[Format, ...]] = {"exact": (), "q8": (Q8,), "q4": (Q4, Q5, Q6, Q8)}  # what each may quantise to
EXPERT_MATRICES = ("gate", "up", "down")


def main_format(weights: str) -> Format:
    """The format of most of a bf16 model's matrices."""
    return next(iter(WEIGHTS[weights]), EXACT[BFLOAT16])


@dataclass(frozen=True)
class Precision:
    weights: str
    config: Config

    def source(self, matrix: SourceMatrix, name: str, layer: int | None) -> tuple[SourceMatrix, Format]:
        """The matrix as the device should read it, and the format to store it in."""
        if name == "router":  # any rounding here can change which expert runs, and some bf16 kernels round activations
            return matrix.as_float32(), EXACT[FLOAT32]
        if matrix.format:  # quantising again would only add error
            return matrix, matrix.format
        if self.weights == "exact":
            return matrix, EXACT[matrix.dtype]
        return matrix, self._q4_mix(name, layer) if self.weights == "q4" else Q8

    def bytes_for(self, checkpoint: Checkpoint, device: Device) -> int:
        """What the weights will take of the device's `free_memory`."""
        total = checkpoint.vector_bytes
        for name, layer, matrix in checkpoint.all_matrices():
            packed = device.packed_bytes(*self.source(matrix, name, layer))
            held = device.largest_share(matrix.experts if matrix.experts > 1 else ceil_div(matrix.outputs, TILE))
            total += max(matrix.experts, 1) * round(packed * held)
        return total

    def expert_bytes(self, checkpoint: Checkpoint, device: Device) -> list[int]:
        """The experts' part of that, for each layer that has any."""
        return [
            sum(
                experts * device.packed_bytes(*self.source(checkpoint.matrices(name, layer)[0], name, layer))
                for name in EXPERT_MATRICES
            )
            for layer in range(self.config.layers)
            if (experts := self.config.layer(layer).experts)
        ]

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
