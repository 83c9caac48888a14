"""The quantised formats q3, q4, q5, q6 and q8.

Each block of 64 weights is rotated by a Hadamard matrix, which spreads any outlier over the block and makes the values
nearly Gaussian. Each value is then rounded to a bf16 scale times one of a few levels. Kernels rotate the activations
too, which leaves the product unchanged, and round them to 8 bits. The NumPy device leaves activations exact.
"""

import numpy as np

from ..arrays import BFLOAT16, FLOAT32, Array
from .base import Format

BLOCK = 64
_INDEX = np.arange(BLOCK)
HADAMARD = (1.0 - 2 * (np.bitwise_count(_INDEX[:, None] & _INDEX) % 2)).astype(FLOAT32)


class Hadamard(Format):
    """The levels are the signed integers of `bits` bits."""

    block = BLOCK

    def __init__(self, bits: int, multiply: str, tries: int = 6) -> None:
        self.name, self.bits, self.multiply, self.tries = f"q{bits}", bits, multiply, tries
        self.block_bytes = BLOCK * bits // 8 + BFLOAT16.itemsize
        self._count = 2**bits  # of levels
        # Where the search for a scale tries a block's largest value, as multiples of the outermost level.
        self._stretches = np.linspace(1 - 1.2 / self._count, 1 + 2.4 / self._count, tries)

    def values(self, rows: Array) -> Array:
        padded = np.pad(rows.astype(FLOAT32), [(0, 0), (0, -rows.shape[1] % BLOCK)])
        blocks = padded.reshape(-1, BLOCK) @ HADAMARD / BLOCK
        with np.errstate(all="ignore"):
            scales = self._best_scales(blocks).astype(BFLOAT16).astype(FLOAT32)
            rounded = self._nearest_level(np.nan_to_num(blocks / scales)) * scales
        return np.asarray(rounded @ HADAMARD).reshape(padded.shape)[:, : rows.shape[1]]

    def _nearest_level(self, x: Array) -> Array:
        return np.asarray(np.clip(x, -(self._count // 2), self._count // 2 - 1).round())

    def _best_scales(self, blocks: Array) -> Array:
        """Put a block's largest value near either end of the levels, fit a scale by least squares, keep the best."""
        extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)
        best, least = extreme * 0, np.full_like(extreme, np.inf)
        for top in np.outer(self._nearest_level(np.array([-np.inf, np.inf])), self._stretches).ravel().tolist():
            levels = self._nearest_level(blocks / extreme * top)
            scale = (blocks * levels).sum(axis=1, keepdims=True) / (levels * levels).sum(axis=1, keepdims=True)
            error = ((blocks - scale * levels) ** 2).sum(axis=1, keepdims=True)
            best, least = np.where(error < least, scale, best), np.fmin(error, least)
        return np.asarray(best)


class HadamardTable(Hadamard):
    """Levels fitted to a Gaussian. With 4 bits their error is 0.082 of a weight's RMS, against 0.090 for even ones."""

    def __init__(self, levels: tuple[int, ...], tries: int = 6) -> None:
        super().__init__(len(levels).bit_length() - 1, "q4", tries)
        self._levels, self._stretches = (
            np.array(levels, FLOAT32),
            np.linspace(0.88, 1.18, tries) if tries > 1 else np.ones(1),
        )

    def _nearest_level(self, x: Array) -> Array:
        return self._levels[np.searchsorted((self._levels[:-1] + self._levels[1:]) / 2, x)]


_FITTED = (-32, -20, -12, -5, 1, 7, 14, 24), (-32, -25, -19, -15, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26)
Q3, Q4 = map(HadamardTable, _FITTED)
ROUGH_Q3, ROUGH_Q4 = (HadamardTable(each, tries=1) for each in _FITTED)  # the same layouts, packed sooner
Q5, Q6, Q8 = Hadamard(5, "q4"), Hadamard(6, "q4"), Hadamard(8, "q8", tries=2)
