"""Makes an input's embedding from the hidden states that its steps read back."""

import math
from collections.abc import Iterator

import numpy as np

from ...device.arrays import FLOAT32, Array
from ..decoding.sampling import SamplingParams
from ..errors import EngineError
from ..results import Delta
from ..sequence import Chunk
from ..telemetry.timing import InputStopwatch
from .task import Outputs, Task


class Embed(Task):
    """The embedding goes to `arrays`. It is the mean of all the positions, or else the last one."""

    reads = frozenset(["hidden"])

    def __init__(
        self, index: int, prompt: list[int], sampling: SamplingParams, mean: bool, gain: Array, eps: float
    ) -> None:
        """`gain` and `eps` are the final norm's. The embedding has as many dimensions as `gain`."""
        super().__init__(index, prompt, sampling, 0 if mean else len(prompt) - 1)
        self.stopwatch = InputStopwatch()
        self._gain, self._eps = gain, eps
        self._sum: Array = np.zeros(0)

    def take(self, chunk: Chunk, outputs: Outputs) -> Iterator[Delta]:
        rows = outputs.hidden.astype(np.float64)
        rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self._eps)
        for row in rows:  # one by one, so that the result does not depend on the chunks
            self._sum = self._sum + row if self._sum.size else row.copy()
        if chunk.stop == self.prompt_length:
            vector, self._sum = self._sum[: len(self._gain)] * self._gain, np.zeros(0)
            self.arrays.append(unit_length(vector))
            yield Delta(self.index, cached_tokens=self.sequence.cache_hits or 0, finish_reason="stop")


def unit_length(vector: Array) -> Array:
    length = math.sqrt(np.square(vector, dtype=np.float64).sum())
    if not math.isfinite(length):
        raise EngineError("the hidden states hold NaN: a key or a value overflows fp16, or a weight is NaN")
    return (vector / max(length, 1e-12)).astype(FLOAT32, copy=False)
