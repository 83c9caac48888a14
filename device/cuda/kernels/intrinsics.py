"""The few things that a GPU and Triton's interpreter do differently.

The interpreter also cannot combine a scalar condition with a block's, so kernels turn such a condition into a bound.
"""

import time
from typing import Any, TypeAlias

import triton
import triton.language as tl
from triton.language.extra import libdevice

# To Triton these are all one type, and only the annotation tl.constexpr means anything.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

if triton.knobs.runtime.interpret:

    def now() -> Scalar:
        return tl.full([], time.time_ns(), tl.int64)  # another origin than the host's, as on a GPU

    def exp(x: Block) -> Block:
        return tl.exp(x)

    def dot(a: Block, b: Block, sums: Block, precision: Any) -> Block:
        """Its bf16 products are wrong, and BLAS sums by the tile's shape. In float64 that order no longer shows."""
        a, b = (widen(operand).to(tl.float64) for operand in (a, b))
        return (tl.dot(a, b, out_dtype=tl.float64) + sums).to(tl.float32)

else:

    @triton.jit
    def now() -> Scalar:
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def exp(x: Block) -> Block:
        return libdevice.exp(x)  # tl.exp loses a bit for each doubling of x

    @triton.jit
    def dot(a: Block, b: Block, sums: Block, precision: tl.constexpr) -> Block:
        return tl.dot(a, b, sums, input_precision=precision)


# The interpreter's own conversions to and from bf16 are wrong too, so both work on the bits.
@triton.jit
def widen(x: Block) -> Block:
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def rounded(x: Block, dropped: tl.constexpr) -> Block:
    """float32 without its lowest bits, to nearest and ties to even."""
    bits = x.to(tl.uint32, bitcast=True)
    bits = tl.where(x != x, bits | 0x400000, bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1))
    return (bits >> dropped << dropped).to(tl.float32, bitcast=True)


@triton.jit
def narrow(x: Block, dtype: tl.constexpr) -> Block:
    """float16 saturates."""
    if dtype == tl.bfloat16:
        small = (rounded(x, 16).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.float16:
        small = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x)).to(tl.float16)
    else:
        small = x
    return small


@triton.jit
def nan_beyond_half(x: Block) -> Block:
    return tl.where(tl.abs(x) > 65504.0, float("nan"), x)
