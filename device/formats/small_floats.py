"""Grouped formats made of e4m3 numbers: bytes with a sign, 4 bits of exponent and 3 of mantissa."""

import numpy as np

from ..arrays import E4M3, FLOAT32
from .grouped import FP4, Grouped, Scales

_E4M3 = np.arange(256, dtype=np.uint8).view(E4M3).astype(FLOAT32)
_D = ("d", "f4", (1,))


class Fp8(Grouped):
    """A weight is an e4m3 times its block's scale. They are multiplied as floats: see cpu/native/formats/fp8.h."""

    def __init__(self, block: int) -> None:
        super().__init__(f"FP8_{block}", 8, Scales([_D], lambda d: d), block, block, _E4M3.tolist())
        self.multiply = "bfloat16"


class Nvfp4(Grouped):
    """A weight is a 4-bit float, times an e4m3 for its group of 16, times a second scale for its whole output.

    Each of an output's records ends with that scale, as `d`. A packed matrix holds it once.
    """

    output_bytes = 4

    def __init__(self) -> None:
        # The scales are halved, because the levels are doubled. As in GGUF, they have no sign and no NaN.
        halves, groups = np.r_[_E4M3[:127], 0, _E4M3[:127], 480].astype(FLOAT32) / 2, ("scales", "u1", (4,))
        super().__init__(
            "NVFP4", 4, Scales([groups, _D], lambda scales, d: halves[scales.astype(int)] * d), 64, 16, FP4
        )
        self.record = np.dtype([groups, ("codes", "u1", (self.block,)), _D])
        self.block_bytes -= self.output_bytes


FP8 = tuple(map(Fp8, (128, 64, 32)))  # the longest block first
NVFP4 = Nvfp4()
