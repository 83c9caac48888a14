"""Which format each matrix gets under each --weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ..device import Device
from ..device.arrays import BFLOAT16, FLOAT32, TILE, Array, ceil_div
from ..device.formats import EXACT, Q6, Q8, ROUGH_Q3, ROUGH_Q4, Format
from .bits import FORMATS, Key, share_bits, unit_of, units
from .calibration import Calibration
from .config import Config, WeightSpec
from .joined import Piece, Rounded, joined, split
from .sources.checkpoint import Checkpoint
from .weights import SourceMatrix, WeightSource, weight_specs

# A weight's bits on average, and the same in a narrow model, which has fewer inputs to average an error over.
_BITS = {"q5": (5.65, 6.3), "q4": (4.64, 5.55), "q3": (3.9, 5.0)}
# What each may quantise to.
WEIGHTS: dict[str, tuple[Format, ...]] = {"exact": (), "bf16": (), "q8": (Q8,), **dict.fromkeys(_BITS, FORMATS)}
DECODER_WEIGHTS = [name for name in WEIGHTS if name != "bf16"]


def main_format(weights: str) -> Format:
    """The format of most of a bf16 model's matrices."""
    return next((each for each in WEIGHTS[weights] if each.name == weights), EXACT[BFLOAT16])


@dataclass(frozen=True)
class Precision:
    weights: str
    config: Config
    rough: bool = False  # for the copy that calibrates: it must be no larger, and every matrix has one format
    calibration: Calibration | None = field(default=None, repr=False)  # the cache keeps it under the rest
    _shared: dict[bool, dict[Key, Format]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.config.check_weights(self.weights)

    def calibrates(self, source: WeightSource) -> bool:
        """A file that has quantised its layers itself leaves too little to gain."""
        return self.weights in _BITS and not source.file_formats

    @property
    def checksum(self) -> int:
        return self.calibration.checksum if self.calibration else 0

    def input_scales(self, name: str, layer: int | None, format: Format) -> Array | None:
        return self.calibration.scales.get(unit_of(name, layer)) if self.calibration and format.bits else None

    def pieces(self, source: WeightSource, name: str, layer: int | None) -> list[Piece]:
        """A weight's matrices as the device should read them, each with the format to store it in.

        `mixer_rates` reads the same rows as `mixer_in`, so it comes with that, and in the same matmul if it can.
        """
        if name == "mixer_rates":
            return []
        names = [name, "mixer_rates"] if name == "mixer_in" and ("mixer_rates", layer) in self._specs else [name]
        return joined(piece for each in names for piece in self._pieces(source, each, layer))

    def bytes_for(self, checkpoint: Checkpoint, device: Device) -> int:
        """What the weights will take of the device's `free_memory`."""
        total = checkpoint.vector_bytes
        for name, layer in dict.fromkeys((name, layer) for name, layer, _ in checkpoint.all_matrices()):
            for matrix, format in self.pieces(checkpoint, name, layer):
                held = device.largest_share(matrix.experts if matrix.experts > 1 else ceil_div(matrix.outputs, TILE))
                total += max(matrix.experts, 1) * round(device.packed_bytes(matrix, format) * held)
                total += 0 if (scales := self.input_scales(name, layer, format)) is None else scales.nbytes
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
        """A weight's last rows may need a format of their own."""
        matrices, spec = source.matrices(name, layer), self._specs[name, layer]
        last = spec.outputs[-1] if name == "qkv" and self.calibrates(source) else spec.precise
        left = sum(matrix.outputs for matrix in matrices) - last  # rows still to come before those
        for matrix in matrices:
            for part in split(matrix, left) if 0 < left < matrix.outputs and not matrix.format else [matrix]:
                unit = unit_of(name, layer) if left > 0 else None if spec.precise else ("v", layer)
                yield self._piece(source, part, unit)
                left -= part.outputs

    @cached_property
    def _specs(self) -> dict[Key, WeightSpec]:
        return {(spec.name, spec.layer): spec for spec in weight_specs(self.config)}

    def _piece(self, source: WeightSource, matrix: SourceMatrix, unit: Key | None) -> Piece:
        # Any rounding here can change which expert runs, and some bf16 kernels round activations.
        if unit and unit[0] == "router":
            return matrix.as_float32(), EXACT[FLOAT32]
        if matrix.format:  # quantising again would only add error
            return matrix, matrix.format
        if self.weights == "exact" or not unit:
            return matrix, EXACT[matrix.dtype]
        if self.weights == "bf16":  # it is for a faster matmul, and a table is only looked up
            return (matrix, EXACT[matrix.dtype]) if unit[1] is None else (Rounded(matrix), EXACT[BFLOAT16])
        if not self.calibrates(source):
            return matrix, Q8 if self.weights == "q8" else Q6
        if self.rough:
            return matrix, ROUGH_Q3 if self.weights == "q3" else ROUGH_Q4
        return matrix, self._formats(source.tied)[unit]

    def _formats(self, tied: bool) -> dict[Key, Format]:
        """Before calibration every unit counts as equally harmful, which gives the same size in all."""
        if tied not in self._shared:
            own, narrow = units(self.config, tied), self.config.hidden < 1024
            guesses = {
                key: self.config.layers / 2 if key == ("embedding" if tied else "head", None) else 1 for key in own
            }
            harms = self.calibration.harms if self.calibration else guesses
            self._shared[tied] = share_bits(own, harms, _BITS[self.weights][narrow])
        return self._shared[tied]
