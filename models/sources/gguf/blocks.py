"""Unpacks GGUF's quantised blocks into the fields of the grouped formats. No value changes.

Each function takes bytes [outputs, blocks, a block's bytes].
"""

from collections.abc import Callable

import numpy as np

from ....device.arrays import Array

Fields = dict[str, Array]


def _half(blocks: Array, at: int) -> Array:
    return blocks[..., at : at + 2].view(np.float16)


def _codes(packed: Array, bits: int, run: int) -> Array:
    """Each run of bytes holds as many codes in its lowest `bits` bits, then the next as many, and so on."""
    runs = np.ascontiguousarray(packed).view(f"V{run}")  # NumPy is slow on short rows, unless each is one item
    flat = runs.view(np.uint8)
    fields = [(flat >> shift & (1 << bits) - 1).view(runs.dtype) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(*packed.shape[:-1], -1)


def _five_bits(blocks: Array, at: int) -> Array:
    fifth = np.unpackbits(blocks[..., at : at + 4].ravel(), bitorder="little").reshape(*blocks.shape[:2], 32)
    return np.asarray(_codes(blocks[..., at + 4 :], 4, 16) | fifth << 4)


def _scales_and_mins(blocks: Array) -> Fields:
    """Eight of each, of 6 bits. The last four borrow the top bits of the first four's bytes."""
    firsts, nibbles = blocks[..., 4:12], _codes(blocks[..., 12:16], 4, 4)
    low, high = firsts & 63, nibbles | firsts >> 6 << 4
    scales, mins = (np.concatenate([low[..., at : at + 4], high[..., at : at + 4]], axis=-1) for at in (0, 4))
    return {"d": _half(blocks, 0), "m": _half(blocks, 2), "scales": scales, "mins": mins}


def _q3_k(b: Array) -> Fields:
    scales = _codes(b[..., 96:104], 4, 8) | _codes(b[..., 104:108], 2, 4) << 4
    codes = _codes(b[..., 32:96], 2, 32) | _codes(b[..., :32], 1, 32) << 2
    return {"d": _half(b, 108), "scales": scales + (128 - 32), "codes": codes}


def _q6_k(b: Array) -> Fields:
    codes = _codes(b[..., :128], 4, 64) | _codes(b[..., 128:192], 2, 32) << 4
    return {"d": _half(b, 208), "scales": b[..., 192:208] ^ 128, "codes": codes}


def _iq4_xs(b: Array) -> Fields:
    scales = _codes(b[..., 4:8], 4, 1) | _codes(b[..., 2:4], 2, 1) << 4
    return {"d": _half(b, 0), "scales": scales + (128 - 32), "codes": _codes(b[..., 8:], 4, 16)}


UNPACK: dict[str, Callable[[Array], Fields]] = {
    "Q4_0": lambda b: {"d": _half(b, 0), "codes": _codes(b[..., 2:], 4, 16)},
    "Q4_1": lambda b: {"d": _half(b, 0), "m": _half(b, 2), "codes": _codes(b[..., 4:], 4, 16)},
    "Q5_0": lambda b: {"d": _half(b, 0), "codes": _five_bits(b, 2)},
    "Q5_1": lambda b: {"d": _half(b, 0), "m": _half(b, 2), "codes": _five_bits(b, 4)},
    "Q8_0": lambda b: {"d": _half(b, 0), "codes": b[..., 2:] ^ 128},
    "Q2_K": lambda b: {
        "d": _half(b, 80),
        "m": _half(b, 82),
        "nibbles": b[..., :16],
        "codes": _codes(b[..., 16:80], 2, 32),
    },
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _scales_and_mins(b) | {"codes": _codes(b[..., 16:], 4, 32)},
    "Q5_K": lambda b: _scales_and_mins(b) | {"codes": _codes(b[..., 48:], 4, 32) | _codes(b[..., 16:48], 1, 32) << 4},
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: {"d": _half(b, 0), "codes": _codes(b[..., 2:], 4, 16)},
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda b: {"exponent": b[..., :1], "codes": _codes(b[..., 1:], 4, 16)},
}
