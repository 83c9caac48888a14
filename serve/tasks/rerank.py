"""Scores a document by how much likelier a language model is to call it relevant than not."""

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


class Judge(Task):
    """The score goes to `arrays`. The prompt asks a question, whose answer is the token `yes` or the token `no`."""

    reads = frozenset(["tokens", "logits"])

    def __init__(self, index: int, prompt: list[int], sampling: SamplingParams, yes: int, no: int) -> None:
        super().__init__(index, prompt, sampling, len(prompt) - 1)
        self.stopwatch, self._yes, self._no = InputStopwatch(), yes, no

    def take(self, chunk: Chunk, outputs: Outputs) -> Iterator[Delta]:
        for logits in outputs.logits:  # only the prompt's last chunk has a row
            self.arrays.append(probability(float(logits[self._yes]) - float(logits[self._no])))
            yield Delta(self.index, cached_tokens=self.sequence.cache_hits or 0, finish_reason="stop")


def probability(log_odds: float) -> Array:
    if not math.isfinite(log_odds):
        raise EngineError("a score is NaN: a weight is NaN, or a value has overflowed")
    return np.array(math.exp(min(log_odds, 0)) / (1 + math.exp(-abs(log_odds))), FLOAT32)
