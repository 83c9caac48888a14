"""How packed weights lie in memory. native/kernels/ has each format's details.

Weights [experts, K, N] are cut into panels of TILE columns. A panel is contiguous, so a worker reads one stream.
"""

from dataclasses import dataclass

from ..arrays import BFLOAT16, FLOAT16, FLOAT32, INT32, TILE, Shape, ceil_div, round_up
from ..base import ALIGNMENT
from ..formats import EXACT, Format

# enum Type in native/call.h
NATIVE_TYPES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2, INT32: 3}
_BF16_PAIR = 4
_PACKED_TYPES = {"float32": 0, "float16": 1, "bfloat16": _BF16_PAIR, "q4": 5, "q5": 6, "q6": 7, "q8": 8}


@dataclass(frozen=True)
class Layout:
    """A native type, and the shape and strides of [experts, panels, steps]."""

    kind: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, shape: Shape, format: Format) -> "Layout":
        experts, inputs, outputs = shape
        steps, step_bytes = ceil_div(inputs, format.block), TILE * format.block_bytes
        if format is EXACT[BFLOAT16]:  # a step is two inputs; leave room for a header and for uncompressed weights
            steps, step_bytes = round_up(ceil_div(inputs, 2), 4) + 1, 2 * step_bytes
        panels = ceil_div(outputs, TILE)
        strides = (panels * steps * step_bytes, steps * step_bytes, step_bytes)
        return cls(_PACKED_TYPES[format.name], (experts, panels, steps), strides)

    @property
    def table_bytes(self) -> int:
        """bf16 panels differ in size, so an int64 offset for each, and one for the end, comes before them."""
        return round_up(8 * (self.shape[0] * self.shape[1] + 1), ALIGNMENT) if self.kind == _BF16_PAIR else 0

    @property
    def most_bytes(self) -> int:
        return self.table_bytes + self.shape[0] * self.strides[0]
