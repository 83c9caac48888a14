"""What every weight format says about itself."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..arrays import Array, ceil_div


class Format(ABC):
    """A matrix is stored as blocks. Each holds `block` consecutive inputs of one output, in `block_bytes`."""

    name: str  # as profiles and the native kernels know it
    block: int
    block_bytes: int
    output_bytes = 0  # what each output has beside its blocks
    bits: int | None = None  # per weight, if it quantises floats as they load
    tries = 0  # the scales that it then tries for a block, at each end of its levels
    record: np.dtype[Any] | None = None  # one block in its source's rows, if they come quantised
    multiply: str  # which of the machine's multiply rates its matmul runs at; perf/limits.py measures them

    @property
    def quantised(self) -> bool:
        return self.bits is not None or self.record is not None

    @property
    def rounds_inputs(self) -> bool:
        """Whether its matmul may round activations to bf16, or to fewer bits."""
        return self.multiply != "float32"

    @abstractmethod
    def values(self, rows: Array) -> Array:
        """The definition: the values that rows [outputs, inputs] have once they are stored in this format."""

    def nbytes(self, inputs: int, outputs: int) -> int:
        """The most that a matrix takes."""
        return outputs * (ceil_div(inputs, self.block) * self.block_bytes + self.output_bytes)

    def expected_bytes(self, inputs: int, outputs: int) -> int:
        """What a trained matrix takes on the cpu device."""
        return self.nbytes(inputs, outputs)

    def __repr__(self) -> str:
        return self.name
