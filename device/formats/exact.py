"""Formats that keep a checkpoint's floating-point values."""

from typing import Any

import numpy as np

from ..arrays import BFLOAT16, FLOAT16, FLOAT32, Array
from .base import Format


class Float(Format):
    block, multiply = 1, "float32"

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.name, self.block_bytes = dtype.name, dtype.itemsize

    def values(self, rows: Array) -> Array:
        return rows


class Bfloat16(Float):
    """The cpu device compresses these to 12 bits without loss: see cpu/native/kernels/coded.h."""

    multiply = "bfloat16"

    def expected_bytes(self, inputs: int, outputs: int) -> int:
        return inputs * outputs * 12 // 8


EXACT: dict[np.dtype[Any], Format] = {FLOAT32: Float(FLOAT32), FLOAT16: Float(FLOAT16), BFLOAT16: Bfloat16(BFLOAT16)}
