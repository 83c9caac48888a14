"""The formats of the KV cache. A *head* here is one token's keys, or its values, for one KV head.

q8 rotates a head by a Hadamard matrix, which spreads the keys' few huge channels over all the others, and then rounds
it to signed bytes with one float32 scale. A token's bytes depend on no other token, so chunking cannot change them.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..arrays import FLOAT16, FLOAT32, INT8, Array
from ..errors import RingmillError


@dataclass(frozen=True)
class KvFormat:
    name: str
    dtype: np.dtype[Any]
    scaled: bool  # each head has a scale

    def head_bytes(self, dim: int) -> int:
        return dim * self.dtype.itemsize + self.scaled * FLOAT32.itemsize

    def check(self, dim: int) -> None:
        if self.scaled and dim % 16:
            raise RingmillError(
                f"a {self.name} KV cache needs heads whose width is a multiple of 16, not {dim}; use f16 (--kv-cache)"
            )


KV_F16, KV_Q8 = KvFormat("f16", FLOAT16, False), KvFormat("q8", INT8, True)
KV_FORMATS = {each.name: each for each in (KV_F16, KV_Q8)}


def quantise_heads(heads: Array) -> tuple[Array, Array]:
    """The q8 codes of [..., dim], and their scales [...]. A head that is not finite gets a scale of NaN."""
    rotated = heads @ _rotation(heads.shape[-1])
    scales = np.maximum(abs(rotated).max(axis=-1), 2.0**-40) / 127 + (rotated * 0).sum(axis=-1)
    return np.nan_to_num(rotated / scales[..., None]).round().astype(INT8), scales


def restore_heads(codes: Array, scales: Array) -> Array:
    dim = codes.shape[-1]
    return np.asarray(codes * scales[..., None] @ _rotation(dim) / (dim & -dim))


@cache
def _rotation(dim: int) -> Array:
    """A Hadamard matrix for each block of the head. A block is the largest power of two that divides `dim`."""
    index = np.arange(block := dim & -dim)
    return np.kron(np.eye(dim // block), 1.0 - 2 * (np.bitwise_count(index[:, None] & index) % 2)).astype(FLOAT32)
