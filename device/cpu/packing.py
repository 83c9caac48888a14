"""How packed weights lie in memory. native/kernels/ has each format's details.

Weights [experts, K, N] are cut into panels of TILE columns. A panel is contiguous, so a worker reads one stream.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base import ALIGNMENT
from ..quantisation import BLOCK, packed_bytes
from ..tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, TILE, Shape, ceil_div, round_up

# enum Type in native/call.h
NATIVE_TYPES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2, INT32: 3}
_BF16_PAIR = 4
_QUANTISED = {4: 5, 5: 6, 6: 7, 8: 8}


@dataclass(frozen=True)
class Layout:
    """A native type, and the shape and strides of [experts, panels, steps]."""

    kind: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, shape: Shape, dtype: np.dtype[Any], bits: int | None) -> "Layout":
        experts, inputs, outputs = shape
        if bits:
            kind, steps, step_bytes = _QUANTISED[bits], ceil_div(inputs, BLOCK), packed_bytes(BLOCK, TILE, bits)
        elif dtype == BFLOAT16:  # at their largest: plain, and with a step's room for the header
            kind, steps, step_bytes = _BF16_PAIR, round_up(ceil_div(inputs, 2), 4) + 1, 4 * TILE
        else:
            kind, steps, step_bytes = NATIVE_TYPES[dtype], inputs, dtype.itemsize * TILE
        panels = ceil_div(outputs, TILE)
        return cls(kind, (experts, panels, steps), (panels * steps * step_bytes, steps * step_bytes, step_bytes))

    @property
    def table_bytes(self) -> int:
        """bf16 panels differ in size, so an int64 offset for each, and one for the end, comes before them."""
        return round_up(8 * (self.shape[0] * self.shape[1] + 1), ALIGNMENT) if self.kind == _BF16_PAIR else 0

    @property
    def most_bytes(self) -> int:
        return self.table_bytes + self.shape[0] * self.strides[0]
