"""Host arrays, the number types that a device holds, and arithmetic on sizes."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

TILE = 32  # columns; shards and packed weights come in whole tiles
FLOAT32, FLOAT16, BFLOAT16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)  # only files hold it
INT32, INT8 = np.dtype(np.int32), np.dtype(np.int8)
FLOATS = (FLOAT32, FLOAT16, BFLOAT16)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def dense_strides(shape: Shape, dtype: np.dtype[Any]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
