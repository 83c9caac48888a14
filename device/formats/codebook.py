"""Grouped formats whose codes are indices into a codebook: GGUF's IQ1, IQ2, IQ3 and TQ1_0.

An entry holds the levels of 4 or 8 consecutive weights. Some formats add a sign for each weight. A `record` has a
block's header, then any signs as bits, and then 16 bits for each index.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from ..arrays import FLOAT32, Array
from .grouped import HALF, Grouped, Scales

_BLOCK = 256


class Indexed(Grouped):
    def __init__(
        self, name: str, bits: int, width: int, signed: bool, scales: Scales, group: int, entries: Callable[[], Array]
    ) -> None:
        """An index has `bits` bits. `entries` gives whole numbers [2**bits, width], and is called on first use."""
        self.name, self.block, self.multiply, self._group, self._scales = name, _BLOCK, "q8", group, scales
        self._signed, self._load_entries = signed, entries
        header = np.dtype([*scales.fields, *[("signs", "u1", (_BLOCK // 8,))] * signed])
        self.record = np.dtype([*header.descr, ("codes", "u2", (_BLOCK // width,))])
        self.block_bytes = header.itemsize + _BLOCK // width * bits // 8

    @cached_property
    def codebook(self) -> Array:
        """The bytes that cpu/native/formats/codebook.h reads: 16 levels, and then each entry in 16 bits."""
        shifted = len(self._entries) == 2**12  # IQ1's second half repeats its first, two lower
        entries = self._entries[: 2**11] if shifted else self._entries
        levels, codes = np.unique(entries, return_inverse=True)
        half = np.concatenate([np.resize(levels, 4), np.resize(levels, 4) - 2]) if shifted else np.resize(levels, 8)
        shifts = np.array([0, 8, 4, 12, 2, 10, 6, 14])[: entries.shape[1]]
        words = (codes.reshape(entries.shape) << shifts).sum(axis=1).astype(np.uint16)
        return np.concatenate([half, -half, words.view(np.int8)])

    @cached_property
    def _entries(self) -> Array:
        return self._load_entries().astype(np.int8)

    def _levels_of(self, rows: Array) -> Array:
        levels: Array = self._entries[rows["codes"]].reshape(*rows.shape, _BLOCK).astype(FLOAT32)
        if not self._signed:
            return levels
        return np.where(np.unpackbits(rows["signs"], axis=-1, bitorder="little"), -levels, levels)


def _grid(name: str) -> Array:
    from gguf import quants  # only a GGUF file needs it

    kind = getattr(quants, name)
    kind.init_grid()
    return np.asarray(kind.grid).reshape(kind.grid_shape)


def _shifted_grid() -> Array:
    """IQ1 moves an entry up by an eighth, or down if the index's top bit is set. These levels are in eighths."""
    grid = 8 * _grid("IQ1_S")
    return np.concatenate([grid + 1, grid - 1])


def _trits() -> Array:
    """An index is a number of eight digits in base 3, with the first weight lowest."""
    return np.asarray(np.arange(2**13)[:, None] // 3 ** np.arange(8) % 3 - 1)


def _odd_scales(group: int, divisor: int) -> Scales:
    """Two groups share a byte. A nibble n stands for the sub-scale (2n + 1) / divisor."""

    def scale(d: Array, nibbles: Array) -> Array:
        each = np.concatenate([nibbles % 16, nibbles // 16], axis=-1).reshape(*d.shape[:2], _BLOCK // group, 1)
        return np.asarray(d * (2 * each + 1) / divisor)

    return Scales([*HALF.fields, ("nibbles", "u1", (_BLOCK // group // 2,))], scale)


def _signed(name: str, bits: int, width: int, group: int, divisor: int) -> Indexed:
    return Indexed(name, bits, width, True, _odd_scales(group, divisor), group, partial(_grid, name))


INDEXED = {
    each.name: each
    for each in (
        Indexed("TQ1_0", 13, 8, False, HALF, 32, _trits),
        Indexed("IQ1_S", 12, 8, False, _odd_scales(32, 8), 32, _shifted_grid),
        Indexed("IQ1_M", 12, 8, False, _odd_scales(16, 8), 16, _shifted_grid),
        _signed("IQ2_XXS", bits=8, width=8, group=32, divisor=8),
        _signed("IQ2_XS", bits=9, width=8, group=16, divisor=8),
        _signed("IQ2_S", bits=10, width=8, group=16, divisor=8),
        _signed("IQ3_XXS", bits=8, width=4, group=32, divisor=4),
        _signed("IQ3_S", bits=9, width=4, group=32, divisor=1),
    )
}
