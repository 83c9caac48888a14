"""Which format each matrix gets under each --weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..device import Device
from ..device.arrays import BFLOAT16, FLOAT32, TILE, ceil_div
from ..device.formats import EXACT, Q4, Q5, Q6, Q8, Format
from .config import Config
from .joined import Piece, joined, split
from .sources.checkpoint import Checkpoint
from .weights import SourceMatrix, WeightSource, weight_specs

WEIGHTS: dict[str, tuple[Format, ...]] = {"exact": (), "q8": (Q8,), "q4": (Q4, Q5, Q6, Q8)}  # what each may quantise to


def main_format(weights: str) -> Format:
    """The format of most of a bf16 model's matrices."""
    return next(iter(WEIGHTS[weights]), EXACT[BFLOAT16])


@dataclass(frozen=True)
class Precision:
    weights: str
    config: Config

    def pieces(self, source: WeightSource, name: str, layer: int | None) -> list[Piece]:
        """A weight's matrices as the device should read them, each with the format to store it in.

        `mixer_rates` reads the same rows as `mixer_in`, so it comes with that, and in the same matmul if it can.
        """
        if name == "mixer_rates":
            return []
        names = [name, "mixer_rates"] if name == "mixer_in" and ("mixer_rates", layer) in self._precise else [name]
        return joined(piece for each in names for piece in self._pieces(source, each, layer))

    def bytes_for(self, checkpoint: Checkpoint, device: Device) -> int:
        """What the weights will take of the device's `free_memory`."""
        total = checkpoint.vector_bytes
        for name, layer in dict.fromkeys((name, layer) for name, layer, _ in checkpoint.all_matrices()):
            for matrix, format in self.pieces(checkpoint, name, layer):
                held = device.largest_share(matrix.experts if matrix.experts > 1 else ceil_div(matrix.outputs, TILE))
                total += max(matrix.experts, 1) * round(device.packed_bytes(matrix, format) * held)
        return total

    def expert_bytes(self, checkpoint: Checkpoint, device: Device) -> list[int]:
        """The experts' part of that, for each layer that has any."""
        return [
            sum(
                kind.experts * device.packed_bytes(*self.pieces(checkpoint, name, layer)[0])
                for name in kind.projections()
            )
            for layer in range(self.config.layers)
            if (kind := self.config.layer(layer)).experts and kind.intermediate
        ]

    def _pieces(self, source: WeightSource, name: str, layer: int | None) -> Iterator[Piece]:
        matrices = source.matrices(name, layer)
        rough = sum(matrix.outputs for matrix in matrices) - self._precise.get((name, layer), 0)  # rows still to come
        for matrix in matrices:
            cut = 0 < rough < matrix.outputs and not matrix.format
            for part in split(matrix, rough) if cut else [matrix]:
                yield self._piece(part, name, layer, precise=rough <= 0)
                rough -= part.outputs

    @cached_property
    def _precise(self) -> dict[tuple[str, int | None], int]:
        return {(spec.name, spec.layer): spec.precise for spec in weight_specs(self.config) if spec.precise}

    def _piece(self, matrix: SourceMatrix, name: str, layer: int | None, precise: bool) -> Piece:
        if name == "router":  # any rounding here can change which expert runs, and some bf16 kernels round activations
            return matrix.as_float32(), EXACT[FLOAT32]
        if matrix.format:  # quantising again would only add error
            return matrix, matrix.format
        if self.weights == "exact" or precise:
            return matrix, EXACT[matrix.dtype]
        return matrix, self._q4_mix(name, layer) if self.weights == "q4" else Q8

    def _q4_mix(self, name: str, layer: int | None) -> Format:
        """Each further bit cuts a matrix's share of the KL to about a quarter, so the extra bits go to the matrices
        that add the most KL per weight. docs/weights.md has the measurements."""
        if layer is None:  # the embedding and the head
            return Q6
        config = self.config
        first, last = 8 * layer < config.layers, 8 * layer >= 7 * config.layers  # eighths of the model
        narrow = config.hidden < 1024  # a narrow model has fewer inputs to average an error over
        rich_attention = narrow or config.layer(layer).experts > 0  # beside experts, attention's bits cost little
        if name in ("qkv", "qk", "q", "qkv_a", "q_b", "k_b", "v_b"):
            return Q6 if first or rich_attention else Q5
        if name == "out":
            return Q5 if rich_attention else Q4
        if name in ("mixer_in", "mixer_out", "shared_gate", "shared_up"):  # what a state or every token goes through
            return Q6 if narrow else Q5
        if name in ("shared_down", "per_layer_gate", "per_layer_out"):
            return Q6
        if name == "down" and (first or last):  # these layers write and cancel the residual stream's huge values
            return Q8 if first and narrow else Q6
        return Q5 if narrow else Q4
