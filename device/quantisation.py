"""What every device's quantised weights have in common. numpy/quantise.py defines their values."""

from .tensor import ceil_div

BLOCK = 64  # weights of one output that share a bf16 scale
BITS = (4, 5, 6, 8)


def packed_bytes(inputs: int, outputs: int, bits: int) -> int:
    return outputs * ceil_div(inputs, BLOCK) * (BLOCK * bits // 8 + 2)
