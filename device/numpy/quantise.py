"""What quantisation does to a weight's value.

Each block of an output's weights is turned by a Hadamard matrix, which makes it nearly Gaussian, and then rounded to a
scale times one of a few levels. Native kernels also turn the activations and round them; here they stay exact.
"""

import numpy as np

from ..quantisation import BLOCK
from ..tensor import BFLOAT16, FLOAT32, Array

_INDEX = np.arange(BLOCK)
HADAMARD = (1.0 - 2 * (np.bitwise_count(_INDEX[:, None] & _INDEX) % 2)).astype(FLOAT32)
_FOUR_BIT_LEVELS = np.array([-32, -25, -19, -15, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26], FLOAT32)


def quantised(rows: Array, bits: int) -> Array:
    """The float32 values that rows [outputs, inputs] have once they are stored in `bits`."""
    padded = np.pad(rows.astype(FLOAT32), [(0, 0), (0, -rows.shape[1] % BLOCK)])
    blocks = padded.reshape(-1, BLOCK) @ HADAMARD / BLOCK
    with np.errstate(all="ignore"):
        scales = _search(blocks, bits).astype(BFLOAT16).astype(FLOAT32)
        rounded = _nearest(np.nan_to_num(blocks / scales), bits) * scales
    return np.asarray(rounded @ HADAMARD).reshape(padded.shape)[:, : rows.shape[1]]


def _nearest(x: Array, bits: int) -> Array:
    if bits == 4:
        return _FOUR_BIT_LEVELS[np.searchsorted((_FOUR_BIT_LEVELS[:-1] + _FOUR_BIT_LEVELS[1:]) / 2, x)]
    return np.asarray(np.clip(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1).round())


def _search(blocks: Array, bits: int) -> Array:
    """Put a block's largest value near either end of the levels, fit a scale by least squares, and keep the best."""
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)
    first, last = (0.88, 1.18) if bits == 4 else (1 - 1.2 / 2**bits, 1 + 2.4 / 2**bits)
    tops = np.outer(_nearest(np.array([-np.inf, np.inf]), bits), np.linspace(first, last, 2 if bits == 8 else 6))
    best, least = extreme * 0, np.full_like(extreme, np.inf)
    for top in tops.ravel().tolist():
        levels = _nearest(blocks / extreme * top, bits)
        scale = (blocks * levels).sum(axis=1, keepdims=True) / (levels * levels).sum(axis=1, keepdims=True)
        error = ((blocks - scale * levels) ** 2).sum(axis=1, keepdims=True)
        best, least = np.where(error < least, scale, best), np.fmin(error, least)
    return np.asarray(best)
