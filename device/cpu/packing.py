"""How packed weights lie in memory. native/formats/ has each format's details.

Weights [experts, K, N] are cut into panels of TILE columns. A panel is contiguous, so a worker reads one stream.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, TILE, Array, Shape, ceil_div, round_up
from ..base import ALIGNMENT
from ..formats import EXACT, Format
from . import _kernels

_TYPES = {name: number for number, name in enumerate(_kernels.type_names())}
NATIVE_TYPES = {dtype: _TYPES[dtype.name] for dtype in (FLOAT32, FLOAT16, BFLOAT16, INT32, INT8)}
_BF16_PAIR = _TYPES["bfloat16_pairs"]


@dataclass(frozen=True)
class Layout:
    """A native type, and the shape and strides of [experts, panels, steps]."""

    kind: int
    shape: Shape
    strides: Shape
    tries: int  # of the format

    @classmethod
    def of(cls, shape: Shape, format: Format) -> "Layout":
        experts, inputs, outputs = shape
        kind, steps, step_bytes = _TYPES[format.name], ceil_div(inputs, format.block), TILE * format.block_bytes
        if format is EXACT[BFLOAT16]:  # a step is two inputs; leave room for a header and for uncompressed weights
            kind, steps, step_bytes = _BF16_PAIR, round_up(ceil_div(inputs, 2), 4) + 1, 2 * step_bytes
        panels, panel_bytes = ceil_div(outputs, TILE), steps * step_bytes + TILE * format.output_bytes
        strides = (panels * panel_bytes, panel_bytes, step_bytes)
        return cls(kind, (experts, panels, steps), strides, format.tries)

    @property
    def table_bytes(self) -> int:
        """bf16 panels differ in size, so an int64 offset for each, and one for the end, comes before them."""
        return round_up(8 * (self.shape[0] * self.shape[1] + 1), ALIGNMENT) if self.kind == _BF16_PAIR else 0

    @property
    def most_bytes(self) -> int:
        return self.table_bytes + self.shape[0] * self.strides[0]


def compressed_bytes_per_weight(panel: Array) -> float:
    """For one panel's bf16 weights. native/kernels/coded.h has the layout, and pack.h the rule for compressing."""
    counts = np.bincount((panel.view(np.uint16) >> 8).ravel(), minlength=256)
    escapes = int(np.sort(counts)[:-16].sum())
    return (1.5 + (8 * escapes + 2 * ALIGNMENT) / panel.size) if 256 * escapes <= panel.size else 2.0
