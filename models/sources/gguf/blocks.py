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
    return {"d": _half(blocks, 0), "m": _half(blocks, 2), "sixes": blocks[..., 4:16]}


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


def _indices(low: Array, high: Array) -> Array:
    return np.asarray(low | high.astype(np.uint16) << 8)


def _nibbles(values: Array) -> Array:
    return np.asarray(values[..., ::2] | values[..., 1::2] << 4)


def _fields(words: Array, bits: int) -> Array:
    """The four lowest fields of each word."""
    shifts = np.arange(0, 4 * bits, bits, dtype=words.dtype)
    return np.asarray(words[..., None] >> shifts & (1 << bits) - 1).reshape(*words.shape[:-1], -1)


def _eight_signs(seven: Array) -> Array:
    """The file leaves out the eighth, which makes the count of minus signs even."""
    return np.asarray(seven | np.bitwise_count(seven) << 7)


def _xxs(b: Array, codes: Array, words: Array) -> Fields:
    """A group's word has four times seven signs, and then its sub-scale."""
    return {
        "d": _half(b, 0),
        "nibbles": _nibbles(words >> 28),
        "signs": _eight_signs(_fields(words, 7)),
        "codes": codes,
    }


def _iq2_xxs(b: Array) -> Fields:
    words = b[..., 2:].view(np.uint32)
    return _xxs(b, words[..., ::2].copy().view(np.uint8), words[..., 1::2])


def _iq2_xs(b: Array) -> Fields:
    words = b[..., 2:66].view(np.uint16)
    return {"d": _half(b, 0), "nibbles": b[..., 66:], "signs": _eight_signs(words >> 9), "codes": words & 511}


def _iq2_s(b: Array) -> Fields:
    codes = _indices(b[..., 2:34], _codes(b[..., 66:74], 2, 1))
    return {"d": _half(b, 0), "nibbles": b[..., 74:], "signs": b[..., 34:66], "codes": codes}


def _iq3_s(b: Array) -> Fields:
    codes = _indices(b[..., 2:66], np.unpackbits(b[..., 66:74], axis=-1, bitorder="little"))
    return {"d": _half(b, 0), "nibbles": b[..., 106:], "signs": b[..., 74:106], "codes": codes}


def _iq1_s(b: Array) -> Fields:
    words = b[..., 34:].view(np.uint16)
    high = _fields(words, 3) | (words >> 15 << 3).repeat(4, axis=-1)
    return {"d": _half(b, 0), "nibbles": _nibbles(words >> 12 & 7), "codes": _indices(b[..., 2:34], high)}


def _iq1_m(b: Array) -> Fields:
    """The block's scale lies in the top nibbles of four words, above the sub-scales."""
    words = b[..., 48:].view(np.uint16)
    d = _nibbles((words >> 12).astype(np.uint8)).view(np.float16)
    return {"d": d, "nibbles": _nibbles(_fields(words, 3)), "codes": _indices(b[..., :32], _codes(b[..., 32:48], 4, 1))}


def _tq1_0(b: Array) -> Fields:
    """A byte is a fraction of 256, whose first digits in base 3 are weights that lie a run of bytes apart."""
    runs = ((b[..., :32], 5), (b[..., 32:48], 5), (b[..., 48:52], 4))
    fractions = np.concatenate([run * 3**digit for run, digits in runs for digit in range(digits)], axis=-1)
    trits = (fractions.astype(np.uint16) * 3 >> 8).reshape(*b.shape[:2], 32, 8)
    return {"d": _half(b, 52), "codes": trits @ 3 ** np.arange(8, dtype=np.uint16)}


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
    "NVFP4": lambda b: {"scales": b[..., :4], "codes": _codes(b[..., 4:], 4, 8), "d": np.ones(1)},
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": lambda b: _xxs(b, b[..., 2:66], b[..., 66:].view(np.uint32)),
    "IQ3_S": _iq3_s,
    "TQ1_0": _tq1_0,
    # The file's levels are -1 to 2, and those of two signed bits are -2 to 1. So both scale and level are negated.
    "TQ2_0": lambda b: {"d": -_half(b, 64), "codes": 3 - _codes(b[..., :64], 2, 32)},
}
