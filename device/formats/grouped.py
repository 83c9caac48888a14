"""Formats for weights that a file has already quantised. They hold that file's values exactly.

A weight is a small code. The code stands for a level, and each group of 16 or 32 weights has a scale and perhaps an
offset: weight = scale * level + offset. The formats differ only in their levels, and in how a block of groups stores
its scales. Kernels round each group of activations to 8 bits. The NumPy device leaves activations exact.

A source hands over rows of `record`: a block's header as the file has it, and a whole byte for each code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import FLOAT32, Array
from .base import Format


class Scales(NamedTuple):
    """The functions take a block's fields, as float32, and give a number for each of its groups or one for all."""

    fields: list[tuple[str, str, tuple[int]]]
    scale: Callable[..., Array]
    offset: Callable[..., Array] | None = None


class Grouped(Format):
    record: np.dtype[Any]

    def __init__(
        self, name: str, bits: int, scales: Scales, block: int = 32, group: int = 32, table: Sequence[float] = ()
    ) -> None:
        """Without a table, the levels are the integers of that many bits: unsigned beside an offset, or else signed."""
        self.name, self.block, self._group, self._scales = name, block, group, scales
        self._levels = np.array(table or np.arange(2**bits) - (0 if scales.offset else 2 ** (bits - 1)), FLOAT32)
        self.record = np.dtype([*scales.fields, ("codes", "u1", (block,))])
        self.block_bytes = self.record.itemsize - block + block * bits // 8
        self.multiply = "q8" if np.ptp(self._levels) > 127 else "q4"

    def records(self, **fields: Array) -> Array:
        """Rows of `record`, from arrays [outputs, blocks, ...]."""
        rows = np.empty(fields["codes"].shape[:2], self.record)
        for name, values in fields.items():
            rows[name] = values
        return rows

    def values(self, rows: Array) -> Array:
        header = {name: rows[name].astype(FLOAT32)[..., None] for name, _, _ in self._scales.fields}
        weights = self._levels_of(rows).reshape(*rows.shape, self.block // self._group, self._group)
        with np.errstate(all="ignore"):
            weights *= self._scales.scale(**header)
            weights += self._scales.offset(**header) if self._scales.offset else 0
        return np.asarray(weights.reshape(len(rows), rows.shape[1] * self.block))

    def _levels_of(self, rows: Array) -> Array:
        return np.asarray(self._levels[rows["codes"]])


_D, _M = ("d", "f2", (1,)), ("m", "f2", (1,))
HALF = Scales([_D], lambda d: d)
_HALF_AND_OFFSET = Scales([_D, _M], lambda d, m: d, lambda d, m: m)
# The levels are doubled to make them whole, so the scale is halved. The two smallest, being subnormal, count as 0.
_POWER_OF_TWO = Scales([("exponent", "u1", (1,))], lambda exponent: np.exp2(exponent - 128) * (exponent > 1))
_ZERO_POINT = Scales([("d", "f4", (1,)), ("zero", "u1", (1,))], lambda d, zero: d, lambda d, zero: -d * zero)
_SUB_SCALES_AND_MINS = Scales(
    [_D, _M, ("sixes", "u1", (12,))],
    lambda d, m, sixes: d * _six_bits(sixes[..., :4, :], sixes[..., 8:, :] % 16),
    lambda d, m, sixes: -m * _six_bits(sixes[..., 4:8, :], sixes[..., 8:, :] // 16),
)
_NIBBLES = Scales(
    [_D, _M, ("nibbles", "u1", (16,))],
    lambda d, m, nibbles: d * (nibbles % 16),
    lambda d, m, nibbles: -m * (nibbles // 16),
)


def _six_bits(firsts: Array, nibbles: Array) -> Array:
    """Eight numbers. The last four borrow the top bits of the first four's bytes."""
    return np.concatenate([firsts % 64, nibbles + firsts // 64 * 16], axis=-2)


def _sub_scales(count: int) -> Scales:
    return Scales([_D, ("scales", "u1", (count,))], lambda d, scales: d * (scales - 128))


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

DIRECT = {
    each.name: each
    for each in (
        Grouped("Q4_0", 4, HALF),
        Grouped("Q4_1", 4, _HALF_AND_OFFSET),
        Grouped("Q5_0", 5, HALF),
        Grouped("Q5_1", 5, _HALF_AND_OFFSET),
        Grouped("Q8_0", 8, HALF),
        Grouped("Q2_K", 2, _NIBBLES, 256, 16),
        Grouped("Q3_K", 3, _sub_scales(16), 256, 16),
        Grouped("Q4_K", 4, _SUB_SCALES_AND_MINS, 256),
        Grouped("Q5_K", 5, _SUB_SCALES_AND_MINS, 256),
        Grouped("Q6_K", 6, _sub_scales(16), 256, 16),
        Grouped("IQ4_NL", 4, HALF, table=_NON_LINEAR),
        Grouped("IQ4_XS", 4, _sub_scales(8), 256, table=_NON_LINEAR),
        Grouped("MXFP4", 4, _POWER_OF_TWO, table=FP4),
        Grouped("TQ2_0", 2, HALF, 256, 16),
        *(Grouped(f"int{bits}_{block}", bits, _ZERO_POINT, block) for bits in (4, 8) for block in (32, 128)),
    )
}
