"""What several kernels need: their clock readings, their live rows, and a way to finish each other's sums."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ...formats.hadamard import BLOCK
from .intrinsics import Block, Pointer, Scalar, now

BLOCK_K = tl.constexpr(BLOCK)  # inputs that a matmul multiplies at a time, and that share a scale in q8
BLOCK_N = tl.constexpr(64)  # outputs in a matmul's tile
ROW_BLOCKS = tl.constexpr(16)  # of BLOCK_K, that one program takes of a row

_READ_SINGLY = ["span", "live", "ids", "index", "positions", "users", "slots", "gather", "offsets"]


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Like triton.jit, but it does not specialise on the `varying` arguments, so that all buckets share a binary."""
    return lambda body: triton.jit(body, do_not_specialize=varying, do_not_specialize_on_alignment=_READ_SINGLY)


@triton.jit
def begin(span: Pointer, live: Pointer, capacity: Scalar, opens: tl.constexpr = True) -> Scalar:
    """Returns the number of live rows. The first program of an op's first kernel records the op's start time.

    The last program records an end time even if it has no work. Otherwise idle programs would count as dispatch.
    """
    place = tl.program_id(0) + tl.program_id(1) + tl.program_id(2)
    if place == 0:
        moment = now()
        if opens:
            tl.store(span, moment)
        tl.atomic_max(span + 1, moment, sem="relaxed")
    if place == tl.num_programs(0) + tl.num_programs(1) + tl.num_programs(2) - 3:
        finish(span)
    rows = capacity
    if live is not None:
        rows = tl.minimum(tl.load(live), capacity)
    return rows


@triton.jit
def finish(span: Pointer) -> None:
    """Record the op's end time as a maximum. The clock only rises, so an earlier run's value need not be cleared."""
    tl.atomic_max(span + 1, now(), sem="relaxed")


@triton.jit
def arrives_last(counter: Pointer, expected: Scalar) -> Scalar:
    """True in the last of the programs that share the counter. That one can read what all of them have stored."""
    tl.debug_barrier()  # one thread counts for the program, once all have stored
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.debug_barrier()
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def clamp(x: Block, least: Scalar, most: Scalar) -> Block:
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def nearest_whole(x: Block) -> Block:
    """Ties to even, for sizes below 2^22: adding this leaves no bits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def hadamard(blocks: Block) -> Block:
    """The Hadamard transform of each row of [rows, 64], as six rounds of the same butterfly."""
    rows: tl.constexpr = blocks.shape[0]
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(blocks, (rows, 32, 2)))
        blocks = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (rows, 64))
    return blocks
