"""An input to an encoder: a text to embed, or a query and a document to score."""

from collections.abc import Iterator

from ...models.sources.pooling import Pooling
from ..decoding.sampling import SamplingParams
from ..results import Delta
from ..sequence import Chunk
from ..telemetry.timing import InputStopwatch
from .embed import unit_length
from .rerank import probability
from .task import Outputs, Task


class Encode(Task):
    """It takes all of its hidden states at once, after the final norm. Its vector or its score goes to `arrays`."""

    reads = frozenset(["hidden"])

    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: SamplingParams,
        pooling: Pooling,
        dimensions: int | None = None,
        prompt_tokens: int = 0,  # at its start, which some models do not pool
        second_tokens: int = 0,  # at its end, which have the token type 1
    ) -> None:
        super().__init__(index, prompt, sampling, 0)
        self.stopwatch, self.second_text = InputStopwatch(), len(prompt) - second_tokens
        self._pooling, self._dimensions, self._prompt_tokens = pooling, dimensions, prompt_tokens

    def take(self, chunk: Chunk, outputs: Outputs) -> Iterator[Delta]:
        vector = self._pooling.vector(outputs.hidden, self._prompt_tokens)
        self.arrays.append(
            probability(vector.item()) if self._pooling.scores else unit_length(vector[: self._dimensions])
        )
        yield Delta(self.index, finish_reason="stop")
